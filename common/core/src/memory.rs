//! The process's heap, and `mem_limit`.
//!
//! An allocation cannot be refused without ending the process, so whatever grows with its input asks
//! here first, and spills or fails if there is no room. Segment files are mapped, and do not count.
//! Before anything fails, a larger [`Execution`] is stopped in its place.

use std::alloc::{GlobalAlloc, Layout};
use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};

use arrow::array::{Array, RecordBatch};

use crate::execution::{Execution, Reservation};
use crate::{Error, Result, error};

/// Work that holds no more than this may go a little past the limit, so that small statements are
/// served while a large one is being stopped.
pub const SMALL_BYTES: usize = 16 << 20;
/// Work that needs no more than this need not ask.
pub const SLIGHT_BYTES: usize = 256 << 10;
/// How far past, as a divisor of the limit.
const OVERDRAFT_DIVISOR: usize = 4;
/// Threads count in different cache lines.
const SHARDS: usize = 32;

#[repr(align(128))]
struct Shard(AtomicIsize);

static ALLOCATED: [Shard; SHARDS] = [const { Shard(AtomicIsize::new(0)) }; SHARDS];
static PROMISED: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// `None` until it has been set.
pub fn limit() -> Option<usize> {
    Some(LIMIT.load(Relaxed)).filter(|bytes| *bytes != usize::MAX)
}

/// Zero unless [`Counted`] is the global allocator.
pub fn heap_bytes() -> usize {
    let shards = ALLOCATED.iter().map(|shard| shard.0.load(Relaxed));
    shards.sum::<isize>().max(0) as usize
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

/// The size of a batch's own rows, leaving out the rest of any buffers that it is a slice of.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let sizes = batch.columns().iter().map(|column| {
        // The general way allocates, which shows in a commit of one row.
        if let (Some(width), None) = (column.data_type().primitive_width(), column.nulls()) {
            return width * column.len();
        }
        let size = column.to_data().get_slice_memory_size();
        size.unwrap_or_else(|_| column.get_buffer_memory_size())
    });
    sizes.sum()
}

fn used_bytes() -> usize {
    heap_bytes() + PROMISED.load(Relaxed)
}

/// Room that is kept for work which will take it with no chance to ask again.
pub struct Promise(Reservation);

impl Promise {
    pub fn new(execution: &Execution) -> Self {
        Self(execution.reserve())
    }

    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.0.grow(bytes)?;
        PROMISED.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0.bytes(), Relaxed);
    }
}

/// An allocator that keeps [`heap_bytes`] true.
pub struct Counted<A>(pub A);

#[inline]
fn count(bytes: isize) {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        // It needs no destructor, so using it never allocates.
        static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS;
    }
    SHARD.with(|shard| ALLOCATED[*shard].0.fetch_add(bytes, Relaxed));
}

// SAFETY: every call goes to the inner allocator unchanged.
#[allow(unsafe_code)]
unsafe impl<A: GlobalAlloc> GlobalAlloc for Counted<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { self.0.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        unsafe { self.0.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        unsafe { self.0.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        unsafe { self.0.dealloc(block, layout) }
    }
}
