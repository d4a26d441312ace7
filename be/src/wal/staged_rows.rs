//! The rows of a staged write that one backend holds.

use std::collections::BTreeMap;

use freshet_api::backend::WriteKind;
use freshet_types::{Result, TabletId, Tso, WriteId};

use crate::segment::{Segment, SegmentStore};

/// One backend's shares of a write.
#[derive(Clone)]
pub struct StagedWrite {
    pub id: WriteId,
    pub deadline: Tso,
    pub kind: WriteKind,
    /// Each share is one or more runs, sorted by key and then LSN. A later run has higher LSNs.
    pub shares: BTreeMap<TabletId, Vec<Segment>>,
}

impl StagedWrite {
    pub fn runs(&self, tablet: TabletId) -> &[Segment] {
        self.shares.get(&tablet).map_or(&[], Vec::as_slice)
    }

    /// A backend may hold a write without this share: the writer did not know of its replica.
    pub fn has_share(&self, tablet: TabletId) -> bool {
        self.shares.contains_key(&tablet)
    }

    pub fn all_runs(&self) -> impl Iterator<Item = &Segment> {
        self.shares.values().flatten()
    }

    /// The same write without the shares that are wholly in memory.
    pub fn stored_shares(&self) -> Self {
        let stored = self
            .shares
            .iter()
            .filter(|(_, runs)| runs.iter().any(Segment::is_file));
        Self {
            kind: self.kind.clone(),
            shares: stored.map(|(id, runs)| (*id, runs.clone())).collect(),
            ..*self
        }
    }

    /// The same write with every run in a file.
    pub fn spilled(&self, segments: &SegmentStore) -> Result<Self> {
        let mut spilled = self.clone();
        for run in spilled.shares.values_mut().flatten() {
            *run = segments.spill(run)?;
        }
        Ok(spilled)
    }
}
