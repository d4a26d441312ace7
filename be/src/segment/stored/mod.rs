//! A segment in a file: an Arrow IPC file of one batch, or the [`compressed`] layout, and then a
//! [`trailer`]. It is written once and never changed.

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

pub use mapping::Mapping;

use super::{Rows, compressed, ipc};
use cache::Cache;
use file::SegmentFile;
use trailer::TRAILER_BYTES;

/// How the log and manifests refer to a stored segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SegmentName {
    /// Its file's. It is random, so that a stale log record can never name a newer file.
    pub id: u64,
    /// Where in the file it starts.
    #[serde(default)]
    pub offset: u64,
    pub rows: u32,
    pub bytes: u64,
    pub checksum: u32,
    /// The size of its rows in memory.
    pub data_bytes: u64,
    pub is_compressed: bool,
}

/// A stored segment's file and offset.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SegmentId(u64, u64);

pub struct StoredSegment {
    pub name: SegmentName,
    pub(super) file: Arc<SegmentFile>,
    cache: Arc<Cache>,
    /// `None` until it is read, and once the cache has dropped it.
    rows: Mutex<Option<Arc<Rows>>>,
    /// It has been read again since the cache last looked.
    is_in_demand: AtomicBool,
    /// Held while loading. True once the checksum has been verified.
    is_verified: Mutex<bool>,
    damage: OnceLock<Error>,
    alarm: Arc<AtomicBool>,
}

impl StoredSegment {
    /// `alarm` is raised if the segment is found to be damaged.
    pub(super) fn new(
        name: SegmentName,
        file: Arc<SegmentFile>,
        cache: Arc<Cache>,
        alarm: Arc<AtomicBool>,
    ) -> Self {
        Self {
            name,
            file,
            cache,
            rows: Mutex::default(),
            is_in_demand: AtomicBool::new(false),
            is_verified: Mutex::default(),
            damage: OnceLock::new(),
            alarm,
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

    /// It blocks unless the segment is loaded. The first load verifies the checksum.
    pub fn rows(self: &Arc<Self>) -> Result<Arc<Rows>> {
        if let Some(damage) = self.damage() {
            return Err(damage.clone());
        }
        let rows = match self.loaded() {
            Some(rows) => rows,
            None => self.load().inspect_err(|cause| self.note(cause))?,
        };
        rows.check_intact().map(|()| rows)
    }

    /// Reads the whole segment, even if it is loaded. Once found damaged, it is never loaded again.
    pub fn verified_bytes(self: &Arc<Self>) -> Result<StoredBytes> {
        let bytes = self.file.bytes_on_disk(self.range());
        let bytes = bytes.and_then(|bytes| self.verify(&bytes).map(|()| self.wrap(bytes)));
        bytes.inspect_err(|cause| self.note(cause))
    }

    /// Drops the loaded rows, unless they are being read or have been since the last call.
    pub(super) fn try_unload(&self) -> bool {
        if self.is_in_demand.swap(false, Ordering::Relaxed) {
            return false;
        }
        let is_unread = |rows: &mut Arc<Rows>| Arc::strong_count(rows) == 1;
        let unloaded = self.rows.lock().take_if(is_unread);
        unloaded.is_some()
    }

    fn loaded(&self) -> Option<Arc<Rows>> {
        let rows = self.rows.lock().clone()?;
        self.is_in_demand.store(true, Ordering::Relaxed);
        Some(rows)
    }

    fn load(self: &Arc<Self>) -> Result<Arc<Rows>> {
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
        let rows = Arc::new(Rows::new(plain, values).stored_in(check, self.cache.usage()));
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
            self.alarm.store(true, Ordering::Release);
        }
    }
}

impl Drop for StoredSegment {
    fn drop(&mut self) {
        self.file.release(self.name);
    }
}

/// All the bytes of a stored segment, which turn to zeros if its file is cut short.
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

    /// Fails if any earlier read may have been given zeros. The trailer goes before the rows do.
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
