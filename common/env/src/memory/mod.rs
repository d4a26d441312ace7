//! Keeps the process's heap within `mem_limit`.
//!
//! The allocator cannot refuse an allocation without ending the process. So any work that grows
//! with its input asks here first: with [`can_allocate`] if it can spill or wait, and with
//! [`check`] or a [`Reservation`] if it cannot. Before such a request fails, a larger [`Execution`]
//! is stopped in its place, if there is one. Segment files are memory-mapped, and do not count.

mod allocator;
mod batch_size;
mod reservation;

use std::cmp::Reverse;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use freshet_types::{Error, Result, error};

use crate::execution::Execution;
pub use allocator::{CountingAllocator, heap_bytes};
pub use batch_size::{batch_bytes, overhead_bytes, split_batch};
pub use reservation::{AdvanceReservation, Reservation};

/// Work that holds no more than this may go a little past the limit, so that small statements are
/// served while a large one is being stopped.
pub const SMALL_WORK_BYTES_MAX: usize = 16 << 20;
/// Work that needs no more than this may allocate without asking.
pub const UNCHECKED_BYTES_MAX: usize = 256 << 10;
/// The heap may exceed the limit by `limit / OVERDRAFT_DIVISOR`, for small work or while stopped
/// work frees its memory.
const OVERDRAFT_DIVISOR: usize = 4;

static RESERVED_IN_ADVANCE: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// The value of `mem_limit`, or `None` until it has been set.
pub fn limit() -> Option<usize> {
    Some(LIMIT.load(Relaxed)).filter(|bytes| *bytes != usize::MAX)
}

/// Returns `bytes`, or `mem_limit / divisor` if that is less. It scales a buffer down on a small
/// node.
pub fn capped_by_limit(bytes: usize, divisor: usize) -> usize {
    limit().map_or(bytes, |limit| bytes.min(limit / divisor))
}

/// Whether memory is short, so that buffers which can spill should do so early and leave the memory
/// to work that cannot.
pub fn is_tight() -> bool {
    used_bytes() > LIMIT.load(Relaxed) / 4 * 3
}

/// Whether work that holds `held` bytes may take `more`. It stops no other execution, so it suits
/// work that can spill or wait.
pub fn can_allocate(held: usize, more: usize) -> bool {
    shortfall(held, more) == 0
}

/// Fails unless work that holds `held` bytes may take `more`. It may stop larger executions to free
/// the memory.
pub fn check(held: usize, more: usize) -> Result<()> {
    check_part(held, more, held)
}

/// Like [`check`], for one part of an execution that holds `total` bytes in all. Only executions
/// that are larger than the whole may be stopped.
pub fn check_part(held: usize, more: usize, total: usize) -> Result<()> {
    let shortfall = shortfall(held, more);
    if shortfall == 0 {
        return Ok(());
    }
    // Stopped work takes a moment to free its memory, and the overdraft covers that moment.
    let is_within_overdraft =
        shortfall <= LIMIT.load(Relaxed) / OVERDRAFT_DIVISOR || more <= UNCHECKED_BYTES_MAX;
    // Executions count only their main buffers, so their sizes may not add up to the shortfall. For
    // small work it is enough that any larger execution is stopped.
    let wanted = if held.saturating_add(more) <= SMALL_WORK_BYTES_MAX {
        1
    } else {
        shortfall
    };
    match is_within_overdraft && stop_larger_executions(total.saturating_add(more), wanted) {
        true => Ok(()),
        false => Err(out_of_memory_error()),
    }
}

/// Stops the largest executions that each hold more than `than` bytes, until together they free
/// `wanted` bytes. If they cannot free that much, it stops none and returns false. Executions that
/// are already stopping are counted first.
pub fn stop_larger_executions(than: usize, wanted: usize) -> bool {
    let mut larger: Vec<_> = (Execution::all().into_iter())
        .map(|it| (it.cause().is_some(), it.bytes(), it))
        .filter(|(_, bytes, _)| *bytes > than)
        .collect();
    larger.sort_by_key(|(is_stopping, bytes, _)| Reverse((*is_stopping, *bytes)));
    let mut freed = 0;
    let Some(last) = larger.iter().position(|(_, bytes, _)| {
        freed += bytes;
        freed >= wanted
    }) else {
        return false;
    };
    for (_, bytes, execution) in &larger[..=last] {
        execution.stop(error!(
            OutOfMemory,
            "The statement was stopped because the node reached mem_limit, and it held the most: {} MiB",
            bytes >> 20
        ));
    }
    true
}

/// The number of bytes by which taking `more` would exceed the limit.
fn shortfall(held: usize, more: usize) -> usize {
    let mut limit = LIMIT.load(Relaxed);
    if held.saturating_add(more) <= SMALL_WORK_BYTES_MAX {
        limit = limit.saturating_add(limit / OVERDRAFT_DIVISOR);
    }
    used_bytes().saturating_add(more).saturating_sub(limit)
}

pub fn out_of_memory_error() -> Error {
    error!(
        OutOfMemory,
        "The statement needs more memory than mem_limit leaves free"
    )
}

fn used_bytes() -> usize {
    heap_bytes() + RESERVED_IN_ADVANCE.load(Relaxed)
}
