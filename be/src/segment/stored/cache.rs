//! Bounds the heap and the file mappings that loaded segments use.
//!
//! It evicts by the clock algorithm, so reading a loaded segment takes no lock that other segments
//! share. Segments that are being read cannot be evicted, and may take the cache past its bounds.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::StoredSegment;
use super::mapping::{FileMapping, MAPPINGS_MAX};
use crate::resources::{MemoryQuotas, MemoryUsage};

/// The cache keeps at most half of the mappings, and leaves the rest to running reads.
const CACHED_MAPPINGS_MAX: usize = MAPPINGS_MAX / 2;
/// How many segments each load considers for eviction.
const STEPS_PER_LOAD: usize = 64;

pub struct SegmentCache {
    quotas: MemoryQuotas,
    usage: Arc<MemoryUsage>,
    /// The loaded segments, and some that have been dropped since.
    clock: Mutex<VecDeque<Weak<StoredSegment>>>,
}

impl SegmentCache {
    pub fn new(quotas: MemoryQuotas) -> Self {
        Self {
            quotas,
            usage: Arc::default(),
            clock: Mutex::default(),
        }
    }

    pub fn usage(&self) -> &Arc<MemoryUsage> {
        &self.usage
    }

    /// Adds a segment that has just been loaded, and evicts others if the cache is full.
    pub fn admit(&self, segment: &Arc<StoredSegment>) {
        self.clock.lock().push_back(Arc::downgrade(segment));
        self.evict(STEPS_PER_LOAD);
    }

    /// Evicts the segments that could not be evicted earlier because they were being read.
    pub fn trim(&self) {
        let mut clock = self.clock.lock();
        clock.retain(|segment| segment.strong_count() > 0);
        let one_pass = clock.len();
        drop(clock);
        self.evict(one_pass);
    }

    fn evict(&self, steps: usize) {
        for _ in (0..steps).take_while(|_| self.is_full()) {
            let Some(next) = self.clock.lock().pop_front() else {
                return;
            };
            if next.upgrade().is_some_and(|segment| !segment.try_unload()) {
                self.clock.lock().push_back(next);
            }
        }
    }

    fn is_full(&self) -> bool {
        self.usage.bytes() > self.quotas.loaded_segments()
            || FileMapping::count() > CACHED_MAPPINGS_MAX
    }
}
