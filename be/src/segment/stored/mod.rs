//! A segment in a file, which is loaded on demand and can be evicted again.
//!
//! On disk it is an Arrow IPC file of one batch, or the [`compressed`] format, followed by a
//! [`trailer`] with a checksum. It is written once and never changed. A `file` may hold many
//! segments, and is read through a `mapping`. The `cache` decides how long each stays loaded.

pub(super) mod cache;
pub(super) mod file;
mod mapping;
pub(super) mod trailer;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arrow::buffer::Buffer;
use bytes::Bytes;
use freshet_types::{Error, ErrorKind, Result, error};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use mapping::FileMapping;

use super::{SegmentRows, compressed, ipc};
use cache::SegmentCache;
use file::SegmentFile;
use trailer::TRAILER_BYTES;

/// How the log and manifests refer to a stored segment: where it is, and what it must contain.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SegmentName {
    /// The id of the file. It is random, so that a stale log record can never name a newer file.
    pub id: u64,
    /// Where the segment starts in the file.
    #[serde(default)]
    pub offset: u64,
    pub rows: u32,
    pub bytes: u64,
    pub checksum: u32,
    /// The size of the rows in memory.
    pub data_bytes: u64,
    pub is_compressed: bool,
}

/// Identifies a stored segment by its file and offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SegmentId(u64, u64);

pub struct StoredSegment {
    pub name: SegmentName,
    pub(super) file: Arc<SegmentFile>,
    cache: Arc<SegmentCache>,
    /// `None` until the segment is first read, and after the cache has evicted it.
    rows: Mutex<Option<Arc<SegmentRows>>>,
    /// Whether the segment has been read again since the cache last considered evicting it.
    is_in_demand: AtomicBool,
    /// Whether the checksum has been verified. The lock is held while the segment is being loaded.
    is_verified: Mutex<bool>,
    damage: OnceLock<Error>,
    has_new_damage: Arc<AtomicBool>,
}

impl StoredSegment {
    /// Creates an unloaded segment, which sets `has_new_damage` if it turns out to be damaged.
    pub(super) fn new(
        name: SegmentName,
        file: Arc<SegmentFile>,
        cache: Arc<SegmentCache>,
        has_new_damage: Arc<AtomicBool>,
    ) -> Self {
        Self {
            name,
            file,
            cache,
            rows: Mutex::default(),
            is_in_demand: AtomicBool::new(false),
            is_verified: Mutex::default(),
            damage: OnceLock::new(),
            has_new_damage,
        }
    }

    pub fn id(&self) -> SegmentId {
        SegmentId(self.name.id, self.name.offset)
    }

    pub fn is_loaded(&self) -> bool {
        self.rows.lock().is_some()
    }

    pub fn damage(&self) -> Option<&Error> {
        self.damage.get()
    }

    /// Returns the rows. It blocks unless they are loaded. The first load verifies the checksum.
    pub fn rows(self: &Arc<Self>) -> Result<Arc<SegmentRows>> {
        if let Some(damage) = self.damage() {
            return Err(damage.clone());
        }
        let rows = match self.loaded() {
            Some(rows) => rows,
            None => self.load().inspect_err(|cause| self.note(cause))?,
        };
        rows.check_intact().map(|()| rows)
    }

    /// Reads and verifies the whole segment, even if it is loaded. Once it is found damaged,
    /// [`Self::rows`] always fails.
    pub fn verified_bytes(self: &Arc<Self>) -> Result<StoredBytes> {
        let bytes = self.file.bytes_on_disk(self.range());
        let bytes = bytes.and_then(|bytes| self.verify(&bytes).map(|()| self.wrap(bytes)));
        bytes.inspect_err(|cause| self.note(cause))
    }

    /// Drops the loaded rows, unless they are being read or were read since the last call. Returns
    /// whether it did.
    pub(super) fn try_unload(&self) -> bool {
        if self.is_in_demand.swap(false, Ordering::Relaxed) {
            return false;
        }
        let is_unread = |rows: &mut Arc<SegmentRows>| Arc::strong_count(rows) == 1;
        let unloaded = self.rows.lock().take_if(is_unread);
        unloaded.is_some()
    }

    fn loaded(&self) -> Option<Arc<SegmentRows>> {
        let rows = self.rows.lock().clone()?;
        self.is_in_demand.store(true, Ordering::Relaxed);
        Some(rows)
    }

    fn load(self: &Arc<Self>) -> Result<Arc<SegmentRows>> {
        let mut is_verified = self.is_verified.lock();
        if let Some(rows) = self.loaded() {
            return Ok(rows);
        }
        let stored = self.wrap(self.file.bytes(self.range())?);
        if !*is_verified {
            self.verify(&stored.bytes)?;
            *is_verified = true;
        }
        stored.check_intact()?;
        let body = stored.bytes.slice(..stored.bytes.len() - TRAILER_BYTES);
        let (plain, values) = match self.name.is_compressed {
            true => compressed::read_verified(&body)?,
            false => (ipc::read_verified(&Buffer::from(body))?, None),
        };
        let check = Box::new(move || stored.check_intact());
        let rows = Arc::new(SegmentRows::new(plain, values).stored_in(check, self.cache.usage()));
        *self.rows.lock() = Some(Arc::clone(&rows));
        drop(is_verified);
        self.cache.admit(self);
        Ok(rows)
    }

    fn range(&self) -> Range<u64> {
        self.name.offset..self.name.offset + self.name.bytes
    }

    fn verify(&self, bytes: &[u8]) -> Result<()> {
        trailer::verify(bytes, self.name, self.file.path().display())
    }

    fn wrap(self: &Arc<Self>, bytes: Bytes) -> StoredBytes {
        let segment = Arc::downgrade(self);
        StoredBytes { bytes, segment }
    }

    fn note(&self, cause: &Error) {
        if cause.kind == ErrorKind::Damaged {
            let _ = self.damage.set(cause.clone());
            self.has_new_damage.store(true, Ordering::Release);
        }
    }
}

impl Drop for StoredSegment {
    fn drop(&mut self) {
        self.file.release(self.name);
    }
}

/// All the bytes of a stored segment. They turn to zeros if its file is truncated.
pub struct StoredBytes {
    bytes: Bytes,
    segment: Weak<StoredSegment>,
}

impl StoredBytes {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn copy(&self, range: Range<usize>) -> Result<Bytes> {
        let copy = Bytes::copy_from_slice(&self.bytes[range]);
        self.check_intact().map(|()| copy)
    }

    /// Fails if any earlier read may have returned zeros. The trailer comes after the rows, so any
    /// truncation that loses rows also turns the trailer's first byte to zero.
    pub fn check_intact(&self) -> Result<()> {
        if mapping::read_again(&self.bytes[self.len() - TRAILER_BYTES]) != 0 {
            return Ok(());
        }
        let Some(segment) = self.segment.upgrade() else {
            return Err(error!(Damaged, "a segment file was cut short"));
        };
        let cause = segment.file.cut_short();
        segment.note(&cause);
        Err(cause)
    }
}
