//! Moves undecided writes from memory into files, so that open transactions cannot exhaust memory.

use std::sync::Arc;

use freshet_types::Result;

use super::{LoggedWrite, StagedRows, StagingArea, WalRecord, WriteStatus};
use crate::segment::{Segment, SegmentStore};

/// A cap that applies however high `mem_limit` is, because each checkpoint logs these writes again.
const UNDECIDED_BYTES_MAX: usize = 256 << 20;

impl StagingArea {
    /// The memory that spilling would free.
    pub fn undecided_bytes(&self) -> usize {
        self.undecided_usage.bytes()
    }

    /// Whether undecided writes hold more memory than they may.
    pub fn needs_spill(&self) -> bool {
        self.undecided_bytes() > UNDECIDED_BYTES_MAX.min(self.quotas.undecided_writes())
    }

    /// Spills every undecided write, unless another caller has just done so. It blocks.
    pub fn spill_all(&self, segments: &SegmentStore) -> Result<()> {
        let _spilling = self.spilling.lock();
        match self.needs_spill() {
            true => self.spill(segments, |entry, _| entry.charge.bytes() > 0),
            false => Ok(()),
        }
    }

    /// Spills the writes that were logged below an index and whose fragments average more than
    /// `run_bytes` in memory.
    pub(super) fn spill_large(
        &self,
        segments: &SegmentStore,
        below: u64,
        run_bytes: usize,
    ) -> Result<()> {
        let _spilling = self.spilling.lock();
        self.spill(segments, |entry, write| {
            let bytes: usize = write.all_runs().map(Segment::heap_bytes).sum();
            entry.index < below && bytes > run_bytes * write.fragments.len()
        })
    }

    /// Moves the chosen writes into files, and logs them again. Nobody waits for the new records to
    /// be synced, because the old ones stay in the log until a later checkpoint.
    fn spill(
        &self,
        segments: &SegmentStore,
        is_chosen: impl Fn(&LoggedWrite, &StagedRows) -> bool,
    ) -> Result<()> {
        let chosen = |entry: &LoggedWrite| match &entry.status {
            WriteStatus::Undecided(write) if is_chosen(entry, write) => Some(Arc::clone(write)),
            _ => None,
        };
        let chosen = Vec::from_iter(self.inner.lock().writes.values().filter_map(chosen));
        if chosen.is_empty() {
            return Ok(());
        }
        let mut spilled = Vec::new();
        for old in chosen {
            let new = old.spilled(segments)?;
            spilled.push((old, WalRecord::encode_staged(&new)?, new));
        }
        segments.sync()?;
        for (old, record, new) in spilled {
            let mut inner = self.inner.lock();
            // The write may have been decided meanwhile, or have been given another fragment.
            if (inner.undecided(old.id)).is_some_and(|own| Arc::ptr_eq(own, &old)) {
                self.log_write(&mut inner, record, new);
            }
        }
        Ok(())
    }
}
