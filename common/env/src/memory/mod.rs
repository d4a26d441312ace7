//! The process's heap, and `mem_limit`.
//!
//! An allocation cannot be refused without ending the process, so whatever grows with its input asks
//! here first, and spills or fails if there is no room. Segment files are mapped, and do not count.
//! Before anything fails, a larger [`Execution`] is stopped in its place.

mod allocator;
mod batch_size;
mod reservation;

use std::cmp::Reverse;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use freshet_types::{Error, Result, error};

use crate::execution::Execution;
pub use allocator::{Counted, heap_bytes};
pub use batch_size::{batch_bytes, overhead_bytes, split};
pub use reservation::{Promise, Reservation};

/// Work that holds no more than this may go a little past the limit, so that small statements are
/// served while a large one is being stopped.
pub const SMALL_BYTES: usize = 16 << 20;
/// Work that needs no more than this need not ask.
pub const SLIGHT_BYTES: usize = 256 << 10;
/// How far past, as a divisor of the limit.
const OVERDRAFT_DIVISOR: usize = 4;

static PROMISED: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// `None` until it has been set.
pub fn limit() -> Option<usize> {
    Some(LIMIT.load(Relaxed)).filter(|bytes| *bytes != usize::MAX)
}

/// `bytes`, or one part in `divisor` of `mem_limit` if that is less.
pub fn within_limit(bytes: usize, divisor: usize) -> usize {
    limit().map_or(bytes, |limit| bytes.min(limit / divisor))
}

/// Whether buffers that can go to disk should do so early, to leave room for what cannot.
pub fn is_tight() -> bool {
    used_bytes() > LIMIT.load(Relaxed) / 4 * 3
}

/// Whether work that holds `held` bytes may take `more`. It is for work that can spill or wait.
pub fn has_room(held: usize, more: usize) -> bool {
    shortfall(held, more) == 0
}

/// Fails unless work that holds `held` bytes may take `more`, if need be in place of larger work.
pub fn check(held: usize, more: usize) -> Result<()> {
    require(held, more, held)
}

/// [`check`] for a part of some work that holds `total` in all.
pub fn require(held: usize, more: usize, total: usize) -> Result<()> {
    let shortfall = shortfall(held, more);
    if shortfall == 0 {
        return Ok(());
    }
    // The memory of stopped work takes a moment to come free, so this much more is lent meanwhile.
    let is_bearable = shortfall <= LIMIT.load(Relaxed) / OVERDRAFT_DIVISOR || more <= SLIGHT_BYTES;
    // Executions count only their main buffers, so small work does not ask them to add up.
    let wanted = if held.saturating_add(more) <= SMALL_BYTES {
        1
    } else {
        shortfall
    };
    match is_bearable && stop_larger(total.saturating_add(more), wanted) {
        true => Ok(()),
        false => Err(exhausted()),
    }
}

/// Stops the largest executions that hold more than `than`, until they come to `wanted`. If they
/// cannot, it stops none. Those that are stopping already count first.
pub fn stop_larger(than: usize, wanted: usize) -> bool {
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

fn shortfall(held: usize, more: usize) -> usize {
    let mut limit = LIMIT.load(Relaxed);
    if held.saturating_add(more) <= SMALL_BYTES {
        limit = limit.saturating_add(limit / OVERDRAFT_DIVISOR);
    }
    used_bytes().saturating_add(more).saturating_sub(limit)
}

pub fn exhausted() -> Error {
    error!(
        OutOfMemory,
        "The statement needs more memory than mem_limit leaves free"
    )
}

fn used_bytes() -> usize {
    heap_bytes() + PROMISED.load(Relaxed)
}
