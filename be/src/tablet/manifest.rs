//! The file that says which segments a tablet owns.

use std::path::Path;
use std::sync::Arc;

use freshet_env::durable::{self, Format};
use freshet_types::schema::TableSchema;
use freshet_types::{Error, Result, Tso};
use serde::{Deserialize, Serialize};

use super::{Part, RecordRun, State, schemas};
use crate::segment::{Segment, SegmentName, SegmentStore};

const MANIFEST: Format = Format {
    name: "tablet manifest",
    tag: *b"FTAB",
    version: 2,
};

/// A [`State`] with something else in place of each segment: on disk its name.
#[derive(Serialize, Deserialize)]
pub struct Manifest<S> {
    version: Tso,
    schema: Option<Arc<TableSchema>>,
    altered: Tso,
    tombstones_expired: Tso,
    cleaned: Tso,
    cleanings: imbl::Vector<(Tso, Tso)>,
    floor: Tso,
    claimed: Tso,
    dropped: Option<Tso>,
    parts: Vec<Part<S>>,
    records: Vec<RecordRun<S>>,
    new_records: Vec<RecordRun<S>>,
}

impl<S> Manifest<S> {
    pub fn of(state: &State, mut name: impl FnMut(&Segment) -> S) -> Self {
        let mut runs = |runs: &[RecordRun]| runs.iter().map(|run| run.map(&mut name)).collect();
        Self {
            version: state.version,
            schema: state.schema.clone(),
            altered: state.altered,
            tombstones_expired: state.tombstones_expired,
            cleaned: state.cleaned,
            cleanings: state.cleanings.clone(),
            floor: state.floor,
            claimed: state.claimed,
            dropped: state.dropped,
            records: runs(&state.old_records),
            new_records: runs(&state.new_records),
            parts: state.parts.iter().map(|part| part.map(&mut name)).collect(),
        }
    }

    pub fn into_state(self, open: impl Fn(&S) -> Segment) -> State {
        let runs = |runs: &[RecordRun<S>]| runs.iter().map(|run| run.map(&open)).collect();
        State {
            version: self.version,
            schema: self.schema.as_ref().map(schemas::intern),
            altered: self.altered,
            tombstones_expired: self.tombstones_expired,
            cleaned: self.cleaned,
            cleanings: self.cleanings,
            floor: self.floor,
            claimed: self.claimed,
            dropped: self.dropped,
            parts: self.parts.iter().map(|part| part.map(&open)).collect(),
            old_records: Arc::new(runs(&self.records)),
            new_records: runs(&self.new_records),
        }
    }
}

/// The state must have been spilled. The caller syncs the directory.
pub fn replace(path: &Path, state: &State) -> Result<()> {
    let name = |segment: &Segment| segment.name().expect("a saved state is spilled");
    durable::rename_into_place(path, &MANIFEST.encode(&Manifest::of(state, name)))
}

pub fn load(path: &Path, segments: &SegmentStore) -> Result<State> {
    let manifest: Option<Manifest<SegmentName>> = MANIFEST.load(path)?;
    let manifest = manifest.ok_or_else(|| Error::io(path.display(), "the file has vanished"))?;
    Ok(manifest.into_state(|name| segments.named(*name)))
}
