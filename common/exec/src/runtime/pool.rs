//! The pool from which DataFusion's sorts, joins and aggregates reserve memory.

use std::fmt;
use std::sync::Arc;

use datafusion::common::resources_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use freshet_env::execution::Execution;
use freshet_env::memory;
use freshet_env::memory::SMALL_WORK_BYTES_MAX;

use crate::QueryRuntime;

/// The consumer name under which a join reserves memory.
pub(crate) const JOIN_CONSUMER: &str = "SpillingJoin";
/// The consumer name under which a scan reserves memory to remember the rows that it has delivered.
pub(crate) const FAILOVER_CONSUMER: &str = "ScanFailover";

/// One execution's view of the shared pool. It counts each reservation as that execution's memory.
pub(crate) struct ExecutionPool {
    pub shared: Arc<FairSpillPool>,
    pub execution: Execution,
    pub runtime: QueryRuntime,
}

impl ExecutionPool {
    /// Reserves the bytes if they can be had. A large request from an operator that can spill is
    /// simply refused when the pool is full. Any other may exceed the pool, if it is small or if a
    /// larger execution is stopped to free memory.
    fn take(&self, reservation: &MemoryReservation, bytes: usize) -> bool {
        let (held, consumer) = (reservation.size(), reservation.consumer());
        let is_small = held + bytes <= SMALL_WORK_BYTES_MAX;
        // A join spills too, but it does not register for a fair share, because memory helps it
        // only if its whole build side fits. A scan can do without its memory altogether.
        let can_yield = matches!(consumer.name(), JOIN_CONSUMER | FAILOVER_CONSUMER);
        if !is_small && (consumer.can_spill() || can_yield) {
            return memory::can_allocate(held, bytes)
                && self.shared.try_grow(reservation, bytes).is_ok();
        }
        let total = self.execution.bytes();
        if memory::check_part(held, bytes, total).is_err() {
            return false;
        }
        if !is_small && self.shared.try_grow(reservation, bytes).is_ok() {
            return true;
        }
        let may_exceed = is_small || memory::stop_larger_executions(total + bytes, bytes);
        if may_exceed {
            self.shared.grow(reservation, bytes);
        }
        may_exceed
    }
}

impl MemoryPool for ExecutionPool {
    fn name(&self) -> &str {
        "mem_limit"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.shared.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.shared.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.shared.grow(reservation, bytes);
        self.execution.grow(bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.shared.shrink(reservation, bytes);
        self.execution.shrink(bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        if self.take(reservation, bytes) {
            self.execution.grow(bytes);
            return Ok(());
        }
        // Operators spill only on this kind of error, so update the disk limit before they do.
        self.runtime.limit_spills();
        Err(resources_datafusion_err!(
            "{}",
            memory::out_of_memory_error()
        ))
    }

    fn reserved(&self) -> usize {
        self.shared.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.shared.memory_limit()
    }
}

impl fmt::Debug for ExecutionPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl fmt::Display for ExecutionPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
