//! A segment file. It holds one large segment, or many small ones that were written at about the
//! same time.
//!
//! Its segments share one memory mapping, which lasts while any of them is loaded.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use freshet_types::{Error, Result, error};
use parking_lot::Mutex;

use super::mapping::FileMapping;
use super::{SegmentName, StoredSegment};

/// Each segment starts at a multiple of this, so that Arrow can read it in place.
pub const ALIGNMENT: u64 = 64;

pub struct SegmentFile {
    path: PathBuf,
    /// Whether segments are still being appended.
    is_open: AtomicBool,
    closed_bytes: OnceLock<u64>,
    /// The segments that are in use, by offset. `held_bytes` is the space that they take.
    segments: Mutex<HashMap<u64, Weak<StoredSegment>>>,
    held_bytes: AtomicU64,
    mapping: Mutex<Weak<FileMapping>>,
}

impl SegmentFile {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            is_open: AtomicBool::new(false),
            closed_bytes: OnceLock::new(),
            segments: Mutex::default(),
            held_bytes: AtomicU64::new(0),
            mapping: Mutex::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Ordering::SeqCst);
    }

    /// Returns the segment with this name. `new` creates it if it is not already in use.
    pub fn segment(
        &self,
        name: SegmentName,
        new: impl FnOnce() -> StoredSegment,
    ) -> Arc<StoredSegment> {
        let mut segments = self.segments.lock();
        let known = segments.entry(name.offset).or_default();
        known.upgrade().unwrap_or_else(|| {
            let segment = Arc::new(new());
            *known = Arc::downgrade(&segment);
            self.held_bytes
                .fetch_add(aligned_bytes(name), Ordering::Relaxed);
            segment
        })
    }

    /// Notes that a segment is no longer in use.
    pub fn release(&self, name: SegmentName) {
        self.held_bytes
            .fetch_sub(aligned_bytes(name), Ordering::Relaxed);
        let mut segments = self.segments.lock();
        // The segment may have been opened again meanwhile.
        if (segments.get(&name.offset)).is_some_and(|known| known.strong_count() == 0) {
            segments.remove(&name.offset);
        }
    }

    /// Returns the bytes of the segments that are in use, and the bytes of the rest. Returns `None`
    /// while the file is being appended to, or if it cannot be found. It may block.
    pub fn held_and_unheld_bytes(&self) -> Option<(u64, u64)> {
        if self.is_open.load(Ordering::SeqCst) {
            return None;
        }
        if self.closed_bytes.get().is_none() {
            let _ = self.closed_bytes.set(fs::metadata(&self.path).ok()?.len());
        }
        let held = self.held_bytes.load(Ordering::Relaxed);
        Some((held, self.closed_bytes.get()?.saturating_sub(held)))
    }

    /// Returns a range of the file, and reuses the existing mapping if that covers it.
    pub fn bytes(&self, range: Range<u64>) -> Result<Bytes> {
        let mut known = self.mapping.lock();
        match known.upgrade() {
            Some(mapping) if range.end <= mapping.bytes().len() as u64 => Ok(slice(mapping, range)),
            _ => self.map(range, &mut known),
        }
    }

    /// Like [`Self::bytes`], but opens the path again, to notice a file that was deleted or
    /// replaced.
    pub fn bytes_on_disk(&self, range: Range<u64>) -> Result<Bytes> {
        self.map(range, &mut Weak::new())
    }

    pub fn cut_short(&self) -> Error {
        let path = self.path.display();
        error!(
            Damaged,
            "segment file {path} is damaged: it was cut short, or cannot be read"
        )
    }

    fn map(&self, range: Range<u64>, known: &mut Weak<FileMapping>) -> Result<Bytes> {
        let path = self.path.display();
        let failure = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => error!(Damaged, "segment file {path} is missing"),
            _ => Error::io(&path, cause),
        };
        let file = File::open(&self.path).map_err(failure)?;
        let mut length = file.metadata().map_err(failure)?.len();
        if length < range.end {
            return Err(self.cut_short());
        }
        if self.is_open.load(Ordering::SeqCst) {
            // Map past the end, so that each appended segment does not need a new mapping.
            length = length.next_power_of_two();
        }
        let Some(mapping) = FileMapping::new(&file, length as usize).map_err(failure)? else {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            let read = file.read_exact_at(&mut bytes, range.start);
            return read.map(|()| bytes.into()).map_err(failure);
        };
        let mapping = Arc::new(mapping);
        *known = Arc::downgrade(&mapping);
        Ok(slice(mapping, range))
    }
}

fn aligned_bytes(name: SegmentName) -> u64 {
    name.bytes.next_multiple_of(ALIGNMENT)
}

fn slice(mapping: Arc<FileMapping>, range: Range<u64>) -> Bytes {
    struct MappedSlice(Arc<FileMapping>, Range<usize>);
    impl AsRef<[u8]> for MappedSlice {
        fn as_ref(&self) -> &[u8] {
            &self.0.bytes()[self.1.clone()]
        }
    }
    Bytes::from_owner(MappedSlice(
        mapping,
        range.start as usize..range.end as usize,
    ))
}
