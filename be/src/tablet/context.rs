//! What a tablet needs from its node to apply commits.

use std::sync::atomic::AtomicU64;

use arrow::array::RecordBatch;
use freshet_types::{Result, Tso};

use crate::segment::{Segment, SegmentStore, batch_bytes};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub segments: &'a SegmentStore,
    pub memtable_bytes: usize,
    /// Set while the memtables are past their quota: the footprint from which one is spilled.
    pub footprint_max: Option<usize>,
    /// No reader has a snapshot older than this.
    pub horizon: Tso,
    /// Counts the attempts to apply a commit that failed.
    pub failures: &'a AtomicU64,
}

impl<'a> Context<'a> {
    /// Makes segments of one commit's batches: in memory until they fill a memtable, then in files.
    pub fn keeper(self) -> impl FnMut(RecordBatch) -> Result<Segment> + use<'a> {
        let mut bytes = 0;
        move |batch| {
            bytes += batch_bytes(&batch);
            match bytes < self.memtable_bytes {
                true => Ok(Segment::in_memory(batch)),
                false => self.segments.write(&batch),
            }
        }
    }

    /// Whether a memtable must make room for the others.
    pub fn is_crowded_by(self, footprint: impl FnOnce() -> usize) -> bool {
        (self.footprint_max).is_some_and(|bytes| footprint() >= bytes)
    }
}
