//! Memory-mapped files whose read errors do not kill the process.
//!
//! Reading a mapped page raises SIGBUS if the file has been truncated, or if the disk cannot read
//! the page. The handler here replaces that whole mapping with zeros, and the read goes on. So
//! whoever reads a mapping must check afterwards that it is still intact, before trusting what was
//! read.
//!
//! The handler finds the mapping in a table of fixed size. That size also keeps the process well
//! below the 65,530 mappings that Linux allows by default.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem, ptr};

use libc::{c_int, c_void, siginfo_t};
use memmap2::{Mmap, MmapOptions};
use parking_lot::Mutex;

pub const MAPPINGS_MAX: usize = 32_768;

static SLOTS: [AddressSlot; MAPPINGS_MAX] = [const { AddressSlot::empty() }; MAPPINGS_MAX];
static FREE_SLOTS: LazyLock<Mutex<Vec<usize>>> = LazyLock::new(|| {
    install_handler();
    Mutex::new((0..MAPPINGS_MAX).rev().collect())
});

/// A mapped file. It holds no file descriptor, and stays readable after the file is deleted.
pub struct FileMapping {
    map: Mmap,
    slot: usize,
}

impl FileMapping {
    /// Maps the first `length` bytes of a file, some of which may not be written yet. Returns
    /// `None` if the process already has [`MAPPINGS_MAX`] mappings.
    pub fn new(file: &File, length: usize) -> io::Result<Option<Self>> {
        let Some(slot) = FREE_SLOTS.lock().pop() else {
            return Ok(None);
        };
        // SAFETY: the data directory is locked, and bytes that are read are never written again.
        let map = unsafe { MmapOptions::new().len(length).map(file) };
        let map = map.inspect_err(|_| FREE_SLOTS.lock().push(slot))?;
        let start = map.as_ptr().addr();
        SLOTS[slot].end.store(start + length, SeqCst);
        SLOTS[slot].start.store(start, SeqCst);
        Ok(Some(Self { map, slot }))
    }

    /// The number of mappings in the process.
    pub fn count() -> usize {
        MAPPINGS_MAX - FREE_SLOTS.lock().len()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        SLOTS[self.slot].start.store(0, SeqCst);
        FREE_SLOTS.lock().push(self.slot);
    }
}

/// Reads a byte from memory again, ordered after all earlier reads.
pub fn read_again(byte: &u8) -> u8 {
    std::sync::atomic::fence(SeqCst);
    // SAFETY: the pointer comes from a reference, so it is valid.
    unsafe { ptr::read_volatile(byte) }
}

/// The address range of one mapping. The slot is empty while `start` is zero.
struct AddressSlot {
    start: AtomicUsize,
    end: AtomicUsize,
}

impl AddressSlot {
    const fn empty() -> Self {
        Self {
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
        }
    }

    fn addresses(&self) -> Option<Range<usize>> {
        let (start, end) = (self.start.load(SeqCst), self.end.load(SeqCst));
        // The slot may have passed to another mapping between the two loads.
        (start != 0 && start == self.start.load(SeqCst)).then_some(start..end)
    }
}

fn install_handler() {
    let handler: extern "C" fn(c_int, *mut siginfo_t, *mut c_void) = handle_bus_error;
    // SAFETY: zeros are a valid `sigaction`, and the handler has the type that SA_SIGINFO asks for.
    let status = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut())
    };
    assert_eq!(status, 0, "SIGBUS can be handled");
}

/// The SIGBUS handler. It must not lock or allocate. When it returns, the failed read is repeated.
extern "C" fn handle_bus_error(_: c_int, details: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the details of the signal.
    let address = unsafe { (*details).si_addr() }.addr();
    let mut mappings = SLOTS.iter().filter_map(AddressSlot::addresses);
    let mapping = mappings.find(|mapping| mapping.contains(&address));
    let is_replaced = mapping.is_some_and(|mapping| {
        let start = ptr::without_provenance_mut(mapping.start);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the interrupted thread is reading the mapping, so nothing else has its addresses.
        unsafe { libc::mmap(start, mapping.len(), libc::PROT_READ, flags, -1, 0) == start }
    });
    if !is_replaced {
        // SAFETY: the call takes no pointer. The repeated read then ends the process, as if there
        // were no handler.
        unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
    }
}
