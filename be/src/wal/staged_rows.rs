//! The rows of a staged write that one backend holds. Inline rows take the same form once they
//! are decoded, so that apply, scans and checks treat both kinds of write alike.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use freshet_api::backend::{InlineRows, WriteKind};
use freshet_types::{Result, TabletId, Tso, WriteId};

use crate::segment::{KeyColumns, Segment, SegmentStore, with_tsos};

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
    /// Decodes one tablet's inline rows.
    pub fn from_inline(tablet: TabletId, rows: &InlineRows) -> Result<Self> {
        Self::of_batch(tablet, rows, InlineRows::decode(&[rows])?)
    }

    /// Decodes the inline rows of several commits into one run, in which each row has its TSO. They
    /// must have the same layout, and be in the order of their TSOs.
    pub fn from_commits(tablet: TabletId, commits: &[(Tso, &InlineRows)]) -> Result<Self> {
        let all = Vec::from_iter(commits.iter().map(|(_, rows)| *rows));
        let tsos = commits.iter();
        let tsos = tsos.flat_map(|(tso, rows)| repeat_n(tso.0, rows.row_count()));
        let batch = with_tsos(&InlineRows::decode(&all)?, tsos.collect())?;
        Self::of_batch(tablet, all[0], batch)
    }

    /// These rows never enter the staging area, so their id and deadline mean nothing.
    fn of_batch(tablet: TabletId, layout: &InlineRows, batch: RecordBatch) -> Result<Self> {
        let run = Segment::in_memory(sort_by_key(batch, layout.key_count())?);
        Ok(Self {
            id: WriteId(0),
            deadline: Tso::MAX,
            kind: layout.kind().clone(),
            fragments: [(tablet, vec![run])].into(),
        })
    }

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

/// Sorts rows by key. The sort is stable, so the rows of one key keep their order.
pub(super) fn sort_by_key(batch: RecordBatch, key_count: usize) -> Result<RecordBatch> {
    let keys = KeyColumns::new(&batch.columns()[..key_count])?;
    Ok(match keys.sort_order(batch.num_rows() as u32) {
        Some(order) => take_record_batch(&batch, &UInt32Array::from(order))?,
        None => batch,
    })
}
