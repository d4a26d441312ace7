//! Counts the bytes that the process has on its heap.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};

/// The count is sharded, so that threads update different cache lines.
const SHARDS: usize = 32;

#[repr(align(128))]
struct CounterShard(AtomicIsize);

static ALLOCATED: [CounterShard; SHARDS] = [const { CounterShard(AtomicIsize::new(0)) }; SHARDS];

/// The bytes allocated on the heap. It is zero unless [`CountingAllocator`] is the global
/// allocator.
pub fn heap_bytes() -> usize {
    let shards = ALLOCATED.iter().map(|shard| shard.0.load(Relaxed));
    shards.sum::<isize>().max(0) as usize
}

/// Wraps an allocator, and counts its allocations for [`heap_bytes`].
pub struct CountingAllocator<A>(pub A);

#[inline]
fn count(bytes: isize) {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        // This thread-local needs no destructor, so using it never allocates.
        static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS;
    }
    SHARD.with(|shard| ALLOCATED[*shard].0.fetch_add(bytes, Relaxed));
}

// SAFETY: every call goes to the inner allocator unchanged.
#[allow(unsafe_code)]
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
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
