//! The rows of a staged write that one backend holds.

use std::collections::BTreeMap;

use freshet_api::backend::WriteKind;
use freshet_types::{Result, TabletId, Tso, WriteId};

use crate::segment::{Segment, SegmentStore};

/// One backend's fragments of a staged write.
#[derive(Clone)]
pub struct StagedRows {
    pub id: WriteId,
    pub deadline: Tso,
    pub kind: WriteKind,
    /// Each fragment is one or more staged runs, sorted by key and then LSN. A later run has higher
    /// LSNs.
    pub fragments: BTreeMap<TabletId, Vec<Segment>>,
}

impl StagedRows {
    pub fn runs(&self, tablet: TabletId) -> &[Segment] {
        self.fragments.get(&tablet).map_or(&[], Vec::as_slice)
    }

    /// Whether the write has rows for a tablet. A backend can hold a write without the fragment for
    /// one of its replicas, if the writer did not know of that replica.
    pub fn has_fragment(&self, tablet: TabletId) -> bool {
        self.fragments.contains_key(&tablet)
    }

    pub fn all_runs(&self) -> impl Iterator<Item = &Segment> {
        self.fragments.values().flatten()
    }

    /// Returns the write without the fragments that are wholly in memory.
    pub fn stored_fragments(&self) -> Self {
        let stored = self
            .fragments
            .iter()
            .filter(|(_, runs)| runs.iter().any(Segment::is_file));
        Self {
            kind: self.kind.clone(),
            fragments: stored.map(|(id, runs)| (*id, runs.clone())).collect(),
            ..*self
        }
    }

    /// Returns the write with every staged run moved into a file.
    pub fn spilled(&self, segments: &SegmentStore) -> Result<Self> {
        let mut spilled = self.clone();
        for run in spilled.fragments.values_mut().flatten() {
            *run = segments.spill(run)?;
        }
        Ok(spilled)
    }
}
