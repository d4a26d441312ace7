//! Counts the bytes that the process has on its heap.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

/// A thread reports its allocations once they add up to this much, since an atomic operation costs
/// about as much as a small allocation.
const UNREPORTED_BYTES_MAX: usize = 32 << 10;

static ALLOCATED: AtomicIsize = AtomicIsize::new(0);

/// The bytes allocated on the heap. It is zero unless [`CountingAllocator`] is the global
/// allocator.
pub fn heap_bytes() -> usize {
    ALLOCATED.load(Relaxed).max(0) as usize
}

/// Wraps an allocator, and counts its allocations for [`heap_bytes`].
pub struct CountingAllocator<A>(pub A);

struct UnreportedBytes(Cell<isize>);

impl Drop for UnreportedBytes {
    fn drop(&mut self) {
        ALLOCATED.fetch_add(self.0.get(), Relaxed);
    }
}

#[inline]
fn count(bytes: isize) {
    thread_local! {
        static UNREPORTED: UnreportedBytes = const { UnreportedBytes(Cell::new(0)) };
    }
    let due = UNREPORTED.try_with(|UnreportedBytes(unreported)| {
        unreported.set(unreported.get() + bytes);
        (unreported.get().unsigned_abs() > UNREPORTED_BYTES_MAX).then(|| unreported.take())
    });
    // A thread that is ending reports at once.
    if let Some(bytes) = due.unwrap_or(Some(bytes)) {
        ALLOCATED.fetch_add(bytes, Relaxed);
    }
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
