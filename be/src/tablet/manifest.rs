//! The file that says which segments a tablet owns.

use std::path::Path;
use std::sync::Arc;

use freshet_common::durable::Format;
use freshet_common::schema::TableSchema;
use freshet_common::{Error, Result, Tso};
use serde::{Deserialize, Serialize};

use super::{Part, RecordRun, State};
use crate::segment::{Segment, SegmentName, SegmentStore};

const MANIFEST: Format = Format {
    name: "tablet manifest",
    tag: *b"FTAB",
    version: 1,
};

/// A [`State`] that has nothing in memory.
#[derive(Serialize, Deserialize)]
struct Manifest {
    version: Tso,
    schema: Option<Arc<TableSchema>>,
    floor: Tso,
    dropped: Option<Tso>,
    parts: Vec<Part<SegmentName>>,
    records: Vec<RecordRun<SegmentName>>,
}

/// The state must have been spilled.
pub fn save(path: &Path, state: &State) -> Result<()> {
    assert!(state.new_records.is_empty(), "a saved state is spilled");
    let name = |segment: &Segment| segment.name().expect("a saved state is spilled");
    let manifest = Manifest {
        version: state.version,
        schema: state.schema.clone(),
        floor: state.floor,
        dropped: state.dropped,
        parts: state.parts.iter().map(|part| part.map(name)).collect(),
        records: state.old_records.iter().map(|run| run.map(name)).collect(),
    };
    MANIFEST.save(path, &manifest)
}

pub fn load(path: &Path, segments: &SegmentStore) -> Result<State> {
    let manifest: Option<Manifest> = MANIFEST.load(path)?;
    let manifest = manifest.ok_or_else(|| Error::io(path.display(), "the file has vanished"))?;
    let open = |name: &SegmentName| segments.named(*name);
    Ok(State {
        version: manifest.version,
        schema: manifest.schema,
        floor: manifest.floor,
        dropped: manifest.dropped,
        parts: manifest.parts.iter().map(|part| part.map(open)).collect(),
        old_records: Arc::new(manifest.records.iter().map(|run| run.map(open)).collect()),
        new_records: Vec::new(),
    })
}
