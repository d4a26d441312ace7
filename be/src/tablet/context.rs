//! The node-wide resources and limits that a tablet uses while it applies commits.

use std::sync::atomic::AtomicU64;

use arrow::array::RecordBatch;
use freshet_env::memory::batch_bytes;
use freshet_types::{Result, Tso};

use crate::segment::{Segment, SegmentStore};

#[derive(Clone, Copy)]
pub struct ApplyContext<'a> {
    pub segments: &'a SegmentStore,
    pub memtable_bytes: usize,
    /// Set while the memtables together are over their quota. A memtable this large is then
    /// spilled.
    pub footprint_max: Option<usize>,
    /// Segments of the memtable are not merged if together they are larger than this.
    pub merged_bytes_max: usize,
    /// No reader has a snapshot older than this TSO.
    pub oldest_snapshot: Tso,
    /// Counts the failed attempts to apply a commit.
    pub failures: &'a AtomicU64,
}

impl<'a> ApplyContext<'a> {
    /// Returns a function that turns one commit's batches into segments. They stay in memory until
    /// they would fill a memtable, and go to files after that.
    pub fn segment_writer(self) -> impl FnMut(RecordBatch) -> Result<Segment> + use<'a> {
        let mut bytes = 0;
        move |batch| {
            bytes += batch_bytes(&batch);
            match bytes < self.memtable_bytes {
                true => Ok(Segment::in_memory(batch)),
                false => self.segments.write(&batch),
            }
        }
    }

    /// Whether a memtable with this footprint must be spilled to free memory for the others.
    pub fn must_spill(self, footprint: impl FnOnce() -> usize) -> bool {
        (self.footprint_max).is_some_and(|bytes| footprint() >= bytes)
    }
}
