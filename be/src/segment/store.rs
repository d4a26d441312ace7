//! The directory of segment files.
//!
//! A file is an Arrow IPC file of one batch, then the tag `FSEG`, a little-endian `u32` version and
//! a little-endian CRC-32 of all that. A [`compressed`] one has the tag `FSEZ`. It is written once, synced, and never changed.
//!
//! A file lives as long as something holds its [`Segment`]: a staged write that the log still
//! names, a tablet's state or its last saved manifest, or a scan. Dropping a segment deletes
//! nothing, so neither does stopping a node. Only [`SegmentStore::sweep`] does.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use bytes::Bytes;
use freshet_common::replica::Parcel;
use freshet_common::{ColumnId, Error, ErrorKind, Result, bail, durable, error};
use futures::TryStreamExt;
use memmap2::Mmap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::{Disk, Rows, Segment, batch_bytes, compressed, ipc};

const TAG: [u8; 4] = *b"FSEG";
const COMPRESSED_TAG: [u8; 4] = *b"FSEZ";
const VERSION: u32 = 1;
/// The tag, the version and the checksum.
const TRAILER_BYTES: usize = 12;

pub struct SegmentStore {
    pub disk: Disk,
    directory: PathBuf,
    files: Mutex<HashMap<PathBuf, Weak<SegmentFile>>>,
    has_new_damage: Arc<AtomicBool>,
}

/// How the log and manifests refer to a file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SegmentName {
    /// Random, so that a stale log record can never name a newer file.
    pub id: u64,
    pub rows: u32,
    pub bytes: u64,
    pub checksum: u32,
    /// The size of its rows in memory.
    pub data_bytes: u64,
    pub is_compressed: bool,
}

impl SegmentStore {
    /// Files that nobody asks for by [`Self::named`] go at the first sweep.
    pub fn open(directory: PathBuf, reserve_bytes: usize) -> Result<Self> {
        let files = crate::list_directory(&directory)?;
        let files = files.into_iter().map(|path| (path, Weak::new()));
        Ok(Self {
            disk: Disk::new(directory.clone(), reserve_bytes),
            files: Mutex::new(files.collect()),
            has_new_damage: Arc::default(),
            directory,
        })
    }

    /// The segment in a file, which is not opened until it is read.
    pub fn named(&self, name: SegmentName) -> Segment {
        let path = self.path(name.id);
        let mut files = self.files.lock();
        let known = files.entry(path.clone()).or_default();
        let file = known.upgrade().unwrap_or_else(|| {
            Arc::new(SegmentFile {
                name,
                path,
                rows: OnceLock::new(),
                loading: Mutex::new(()),
                damage: OnceLock::new(),
                alarm: Arc::clone(&self.has_new_damage),
            })
        });
        *known = Arc::downgrade(&file);
        Segment::File(file)
    }

    /// Writes and syncs a file. Call [`Self::sync`] before storing its name.
    pub fn write(&self, batch: &RecordBatch) -> Result<Segment> {
        self.create(batch, None)
    }

    /// The same, with every column of the table compressed but the `searched` ones.
    pub fn write_compressed(&self, batch: &RecordBatch, searched: &[ColumnId]) -> Result<Segment> {
        self.create(batch, Some(compressed::encode(batch, searched)?))
    }

    fn create(&self, batch: &RecordBatch, compressed: Option<Vec<u8>>) -> Result<Segment> {
        let id = rand::random();
        let path = self.path(id);
        let file = File::create_new(&path).map_err(|cause| Error::io(path.display(), cause))?;
        let written = write_file(&file, batch, compressed.as_deref());
        self.disk.measure();
        let (bytes, checksum) = written.map_err(|cause| {
            self.files.lock().insert(path.clone(), Weak::new());
            Error::io(path.display(), cause)
        })?;
        let rows = batch.num_rows() as u32;
        Ok(self.named(SegmentName {
            id,
            rows,
            bytes,
            checksum,
            data_bytes: batch_bytes(batch) as u64,
            is_compressed: compressed.is_some(),
        }))
    }

    /// Stores the next chunks of a parcel, which are a peer's file, as [`Self::write`] would.
    pub async fn receive(&self, theirs: SegmentName, parcel: &mut Parcel) -> Result<Segment> {
        let id = rand::random();
        // Named first, so that a sweep deletes what a failure leaves.
        let (segment, path) = (self.named(SegmentName { id, ..theirs }), self.path(id));
        let failure = |cause| Error::io(path.display(), cause);
        let mut file = tokio::fs::File::create_new(&path).await.map_err(failure)?;
        let mut received = 0;
        while received < theirs.bytes {
            self.disk.check_room()?;
            let chunk = parcel.try_next().await?;
            let chunk = chunk.ok_or_else(|| error!(Unavailable, "a peer's file ended early"))?;
            file.write_all(&chunk).await.map_err(failure)?;
            received += chunk.len() as u64;
        }
        file.flush().await.map_err(failure)?;
        file.sync_all().await.map_err(failure)?;
        segment.load().await?;
        Ok(segment)
    }

    /// Whether a file has been found damaged since the last call.
    pub fn take_alarm(&self) -> bool {
        self.has_new_damage.swap(false, Ordering::AcqRel)
    }

    /// Keeps sweeps away from the files that nothing has named so far, until the next start.
    pub fn spare_unnamed(&self) {
        self.files.lock().retain(|_, file| file.strong_count() > 0);
    }

    /// The same rows in a file.
    pub fn spill(&self, segment: &Segment) -> Result<Segment> {
        match segment {
            Segment::Memory { rows, .. } => self.write(rows.batch()),
            Segment::File(_) => Ok(segment.clone()),
        }
    }

    /// Makes the names of the files written so far durable.
    pub fn sync(&self) -> Result<()> {
        durable::sync_directory(&self.directory)
    }

    /// Deletes the files that nothing holds.
    pub fn sweep(&self) {
        let mut files = self.files.lock();
        let unused = files.extract_if(|_, file| file.strong_count() == 0);
        let unused: Vec<_> = unused.collect();
        drop(files);
        for (path, _) in unused {
            if let Err(cause) = fs::remove_file(&path)
                && cause.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!("cannot delete {}: {cause}", path.display());
            }
        }
    }

    fn path(&self, id: u64) -> PathBuf {
        self.directory.join(format!("{id:016x}.segment"))
    }
}

pub struct SegmentFile {
    pub name: SegmentName,
    path: PathBuf,
    rows: OnceLock<Arc<Rows>>,
    loading: Mutex<()>,
    damage: OnceLock<Error>,
    alarm: Arc<AtomicBool>,
}

impl SegmentFile {
    pub fn is_loaded(&self) -> bool {
        self.rows.get().is_some()
    }

    pub fn damage(&self) -> Option<&Error> {
        self.damage.get()
    }

    pub fn rows(&self) -> Result<Arc<Rows>> {
        if let Some(damage) = self.damage() {
            return Err(damage.clone());
        }
        let _loading = (!self.is_loaded()).then(|| self.loading.lock());
        if let Some(rows) = self.rows.get() {
            return Ok(Arc::clone(rows));
        }
        let bytes = self.verified_bytes()?;
        let body = bytes.slice(..bytes.len() - TRAILER_BYTES);
        let (plain, values) = match self.name.is_compressed {
            true => compressed::read_verified(&body)?,
            false => (ipc::read_verified(&Buffer::from(body))?, None),
        };
        let rows = Arc::new(Rows::new(plain, values));
        Ok(Arc::clone(self.rows.get_or_init(|| rows)))
    }

    /// Reads the whole file, even if it has been loaded. Once found damaged, it is never read again.
    pub fn verified_bytes(&self) -> Result<Bytes> {
        self.read().inspect_err(|cause| {
            if cause.kind == ErrorKind::Damaged {
                let _ = self.damage.set(cause.clone());
                self.alarm.store(true, Ordering::Release);
            }
        })
    }

    fn read(&self) -> Result<Bytes> {
        let path = self.path.display();
        let bytes = map(&self.path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => error!(Damaged, "segment file {path} is missing"),
            _ => Error::io(&path, cause),
        })?;
        let damaged = || error!(Damaged, "segment file {path} is damaged: wrong checksum");
        let (body, checksum) = bytes.split_last_chunk().ok_or_else(damaged)?;
        let checksum = u32::from_le_bytes(*checksum);
        let version = Some(body)
            .filter(|body| crc32fast::hash(body) == checksum)
            .and_then(|body| body.split_last_chunk())
            .filter(|(body, _)| body.ends_with(&tag(self.name.is_compressed)))
            .map(|(_, version)| u32::from_le_bytes(*version))
            .ok_or_else(damaged)?;
        if version > VERSION {
            bail!(
                Unsupported,
                "segment file {path} has format version {version}, but this build reads up to \
                 {VERSION}: it was written by a newer Freshet"
            );
        }
        if checksum != self.name.checksum {
            return Err(damaged());
        }
        Ok(bytes)
    }
}

/// The mapping needs no file descriptor, and outlives the file's deletion.
fn map(path: &Path) -> io::Result<Bytes> {
    let file = File::open(path)?;
    // SAFETY: a segment file is never changed or truncated, and the data directory is locked.
    #[allow(unsafe_code)]
    let mapping = unsafe { Mmap::map(&file) }?;
    Ok(Bytes::from_owner(mapping))
}

fn tag(is_compressed: bool) -> [u8; 4] {
    if is_compressed { COMPRESSED_TAG } else { TAG }
}

/// Gives the file's size and checksum.
fn write_file(
    file: &File,
    batch: &RecordBatch,
    compressed: Option<&[u8]>,
) -> io::Result<(u64, u32)> {
    let mut output = Checksummed {
        output: BufWriter::new(file),
        hasher: crc32fast::Hasher::new(),
    };
    match compressed {
        Some(bytes) => output.write_all(bytes)?,
        None => ipc::write(batch, &mut output).map_err(io::Error::other)?,
    }
    output.write_all(&[tag(compressed.is_some()), VERSION.to_le_bytes()].concat())?;
    let checksum = output.hasher.clone().finalize();
    output.write_all(&checksum.to_le_bytes())?;
    output.flush()?;
    file.sync_all()?;
    Ok((file.metadata()?.len(), checksum))
}

struct Checksummed<W> {
    output: W,
    hasher: crc32fast::Hasher,
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.output.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
