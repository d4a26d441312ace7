//! The memory that DataFusion's sorts, joins and aggregates ask for.

use std::fmt;

use datafusion::common::resources_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use freshet_common::memory::{self, SMALL_BYTES};

/// Shares half of `mem_limit` fairly, as long as the process has room. The other half is for what
/// operators take before they ask, as when a hash table doubles, and for everything else.
#[derive(Debug)]
pub struct Pool(FairSpillPool);

impl Pool {
    pub fn new(limit_bytes: usize) -> Self {
        Self(FairSpillPool::new(limit_bytes / 2))
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "mem_limit"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.0.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.0.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        // Operators spill on this kind of error alone.
        memory::check(reservation.size(), bytes)
            .map_err(|cause| resources_datafusion_err!("{cause}"))?;
        if reservation.size() + bytes > SMALL_BYTES {
            return self.0.try_grow(reservation, bytes);
        }
        self.0.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.0.memory_limit()
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
