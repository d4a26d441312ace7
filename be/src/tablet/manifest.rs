//! The manifest: the file that says which segments a tablet owns, and which of their rows count.

use std::path::Path;
use std::sync::Arc;

use freshet_env::durable::{self, StoredFormat};
use freshet_types::schema::TableSchema;
use freshet_types::{Error, Result, Tso};
use serde::{Deserialize, Serialize};

use super::{BinlogRun, DataPart, TabletIndexes, TabletState, schemas};
use crate::segment::{Segment, SegmentName, SegmentStore};

const MANIFEST: StoredFormat = StoredFormat {
    name: "tablet manifest",
    tag: *b"FTAB",
    version: 2,
};

/// A [`TabletState`] with an `S` in place of each segment: its name on disk, or its number in a
/// tablet transfer. The state documents the fields.
#[derive(Serialize, Deserialize)]
pub struct TabletManifest<S> {
    version: Tso,
    schema: Option<Arc<TableSchema>>,
    altered: Tso,
    tombstones_expired: Tso,
    #[serde(rename = "cleaned")]
    purged_through: Tso,
    #[serde(rename = "cleanings")]
    pending_purges: imbl::Vector<(Tso, Tso)>,
    #[serde(rename = "floor")]
    oldest_version: Tso,
    #[serde(rename = "claimed")]
    assigned_at: Tso,
    dropped: Option<Tso>,
    #[serde(default, skip_serializing_if = "TabletIndexes::is_unset")]
    indexes: TabletIndexes,
    parts: Vec<DataPart<S>>,
    records: Vec<BinlogRun<S>>,
    new_records: Vec<BinlogRun<S>>,
}

impl<S> TabletManifest<S> {
    pub fn of(state: &TabletState, mut name: impl FnMut(&Segment) -> S) -> Self {
        let mut runs = |runs: &[BinlogRun]| runs.iter().map(|run| run.map(&mut name)).collect();
        Self {
            version: state.version,
            schema: state.schema.clone(),
            altered: state.altered,
            tombstones_expired: state.tombstones_expired,
            purged_through: state.purged_through,
            pending_purges: state.pending_purges.clone(),
            oldest_version: state.oldest_version,
            assigned_at: state.assigned_at,
            dropped: state.dropped,
            indexes: state.indexes.clone(),
            records: runs(&state.stored_runs),
            new_records: runs(&state.recent_runs),
            parts: state.parts.iter().map(|part| part.map(&mut name)).collect(),
        }
    }

    pub fn into_state(self, open: impl Fn(&S) -> Segment) -> TabletState {
        let runs = |runs: &[BinlogRun<S>]| runs.iter().map(|run| run.map(&open)).collect();
        TabletState {
            version: self.version,
            schema: self.schema.as_ref().map(schemas::intern),
            altered: self.altered,
            tombstones_expired: self.tombstones_expired,
            purged_through: self.purged_through,
            pending_purges: self.pending_purges,
            oldest_version: self.oldest_version,
            assigned_at: self.assigned_at,
            dropped: self.dropped,
            indexes: self.indexes,
            parts: self.parts.iter().map(|part| part.map(&open)).collect(),
            stored_runs: Arc::new(runs(&self.records)),
            recent_runs: runs(&self.new_records),
        }
    }
}

/// Atomically replaces a manifest. The state must have been spilled, and the caller must sync the
/// directory afterwards.
pub fn replace(path: &Path, state: &TabletState) -> Result<()> {
    let name = |segment: &Segment| segment.name().expect("a saved state is spilled");
    durable::rename_into_place(path, &MANIFEST.encode(&TabletManifest::of(state, name)))
}

pub fn load(path: &Path, segments: &SegmentStore) -> Result<TabletState> {
    let manifest: Option<TabletManifest<SegmentName>> = MANIFEST.load(path)?;
    let manifest = manifest.ok_or_else(|| Error::io(path.display(), "the file has vanished"))?;
    Ok(manifest.into_state(|name| segments.named(*name)))
}
