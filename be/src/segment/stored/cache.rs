//! Bounds the segments that stay loaded, in memory and in mapped files.
//!
//! It evicts by the clock algorithm, so reading a loaded segment takes no lock that others share.
//! Segments that are being read stay, and may take it past its bounds.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::StoredSegment;
use super::mapping::{MAPPINGS_MAX, Mapping};
use crate::resources::{Quotas, Usage};

/// The other mappings are left to reads.
const CACHED_MAPPINGS_MAX: usize = MAPPINGS_MAX / 2;
/// How many segments each load looks at, to make room.
const STEPS_PER_LOAD: usize = 64;

pub struct Cache {
    quotas: Quotas,
    usage: Arc<Usage>,
    /// The loaded segments, and some that have been dropped since.
    clock: Mutex<VecDeque<Weak<StoredSegment>>>,
}

impl Cache {
    pub fn new(quotas: Quotas) -> Self {
        Self {
            quotas,
            usage: Arc::default(),
            clock: Mutex::default(),
        }
    }

    pub fn usage(&self) -> &Arc<Usage> {
        &self.usage
    }

    /// Takes note of a segment that has just been loaded.
    pub fn admit(&self, segment: &Arc<StoredSegment>) {
        self.clock.lock().push_back(Arc::downgrade(segment));
        self.evict(STEPS_PER_LOAD);
    }

    /// Evicts what had to stay while it was being read.
    pub fn trim(&self) {
        let mut clock = self.clock.lock();
        clock.retain(|segment| segment.strong_count() > 0);
        let one_turn = clock.len();
        drop(clock);
        self.evict(one_turn);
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
        self.usage.bytes() > self.quotas.loaded_segments() || Mapping::count() > CACHED_MAPPINGS_MAX
    }
}
