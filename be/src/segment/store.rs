//! The directory of segment files, which all of a backend's tablets and staged writes share.
//!
//! A large segment gets a file of its own. Small ones, whatever their tablets, are appended to the
//! one open *shared file* until that is full or is synced. So the number of files and of syncs
//! grows with the bytes written, and not with the number of tablets.
//!
//! A file lives as long as something holds one of its [`Segment`]s: a staged write that the log
//! still names, a tablet's state or its last saved manifest, or a scan. Dropping a segment deletes
//! nothing, so neither does stopping a node. Only [`SegmentStore::sweep`] deletes files.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::RecordBatch;
use freshet_api::backend::TabletTransfer;
use freshet_env::memory::{batch_bytes, overhead_bytes};
use freshet_env::settings::Settings;
use freshet_types::{ColumnId, Error, Result, error};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::stored::cache::SegmentCache;
use super::stored::file::{ALIGNMENT, SegmentFile};
use super::stored::trailer::TrailerWriter;
use super::{Segment, SegmentName, StoredSegment, compressed, ipc};
use crate::resources::{DiskSpace, MemoryQuotas, SyncedDirectory};

/// A segment of about this size or more gets a file of its own.
pub const LARGE_SEGMENT_BYTES: u64 = 1 << 20;
/// A shared file is closed once it is this large.
const SHARED_FILE_BYTES: u64 = 16 << 20;

pub struct SegmentStore {
    pub disk: DiskSpace,
    directory: SyncedDirectory,
    files: Mutex<HashMap<PathBuf, Weak<SegmentFile>>>,
    /// Files that a sweep must not delete. See [`Self::protect_unreferenced`].
    protected: OnceLock<HashSet<PathBuf>>,
    shared: Mutex<Option<SharedFile>>,
    /// Held while a shared file is being synced.
    closing: Mutex<()>,
    failed_sync: OnceLock<Error>,
    cache: Arc<SegmentCache>,
    has_new_damage: Arc<AtomicBool>,
}

struct SharedFile {
    id: u64,
    file: Weak<SegmentFile>,
    output: File,
    bytes: u64,
}

impl SegmentStore {
    /// Opens the directory. The first sweep deletes the files that nobody has asked for through
    /// [`Self::named`].
    pub fn open(directory: PathBuf, settings: &Settings) -> Result<Self> {
        let (directory, files) = SyncedDirectory::open(directory)?;
        let files = files.into_iter().map(|path| (path, Weak::new()));
        Ok(Self {
            disk: DiskSpace::new(directory.path().into(), settings.disk_reserve_bytes),
            directory,
            files: Mutex::new(files.collect()),
            protected: OnceLock::new(),
            shared: Mutex::default(),
            closing: Mutex::default(),
            failed_sync: OnceLock::new(),
            cache: Arc::new(SegmentCache::new(MemoryQuotas::new(settings))),
            has_new_damage: Arc::default(),
        })
    }

    /// Returns the stored segment with this name. Its file is not opened until it is read.
    pub fn named(&self, name: SegmentName) -> Segment {
        let file = self.file(name.id);
        Segment::File(file.segment(name, || {
            let (cache, has_new_damage) =
                (Arc::clone(&self.cache), Arc::clone(&self.has_new_damage));
            StoredSegment::new(name, Arc::clone(&file), cache, has_new_damage)
        }))
    }

    /// Stores a batch. Call [`Self::sync`] before writing the segment's name to the log or a
    /// manifest.
    pub fn write(&self, batch: &RecordBatch) -> Result<Segment> {
        self.create(batch, None)
    }

    /// Like [`Self::write`], but compresses all the table's columns except the `searched` ones.
    pub fn write_compressed(&self, batch: &RecordBatch, searched: &[ColumnId]) -> Result<Segment> {
        self.create(batch, Some(&compressed::encode(batch, searched)?))
    }

    /// Returns a segment in a file with the same rows, and writes one if necessary.
    pub fn spill(&self, segment: &Segment) -> Result<Segment> {
        match segment {
            Segment::Memory { rows, .. } => self.write(rows.batch()),
            Segment::File(_) => Ok(segment.clone()),
        }
    }

    /// Copies a small segment to the open shared file.
    pub fn repack(&self, segment: &Arc<StoredSegment>) -> Result<Segment> {
        let bytes = segment.verified_bytes()?;
        self.append(segment.name, &bytes.copy(0..bytes.len())?)
    }

    /// Stores and verifies a peer's segment, which the next chunks of a tablet transfer hold.
    pub async fn receive(
        self: &Arc<Self>,
        theirs: SegmentName,
        transfer: &mut TabletTransfer,
    ) -> Result<Segment> {
        let mut next_chunk = async || {
            self.disk.check_free_space()?;
            let chunk = transfer.try_next().await?;
            chunk.ok_or_else(|| error!(Unavailable, "a peer's file ended early"))
        };
        let verified = |segment: Segment| segment.verify().map(|()| segment);
        if theirs.bytes < LARGE_SEGMENT_BYTES {
            let (store, mut bytes) = (Arc::clone(self), Vec::new());
            while (bytes.len() as u64) < theirs.bytes {
                bytes.extend_from_slice(&next_chunk().await?);
            }
            return spawn_blocking(move || verified(store.append(theirs, &bytes)?)).await?;
        }
        let (id, offset) = (rand::random(), 0);
        // Register the file before creating it, so that a sweep deletes what a failure leaves.
        let segment = self.named(SegmentName {
            id,
            offset,
            ..theirs
        });
        let path = self.path(id);
        let failure = |cause| Error::io(path.display(), cause);
        let mut file = tokio::fs::File::create_new(&path).await.map_err(failure)?;
        self.directory.note_change();
        let mut received = 0;
        while received < theirs.bytes {
            let chunk = next_chunk().await?;
            file.write_all(&chunk).await.map_err(failure)?;
            received += chunk.len() as u64;
        }
        file.flush().await.map_err(failure)?;
        file.sync_all().await.map_err(failure)?;
        spawn_blocking(move || verified(segment)).await?
    }

    /// Makes the segments written so far durable. Callers that arrive during a sync share the next
    /// one.
    pub fn sync(&self) -> Result<()> {
        self.close_shared_file(0)?;
        self.directory.sync()
    }

    /// Fails from the moment that a shared file could not be synced. Its segments are already in
    /// use and may never reach the disk, so the node must restart and recover from its log.
    pub fn check_synced(&self) -> Result<()> {
        self.failed_sync.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether a segment has been found damaged since the last call.
    pub fn take_new_damage(&self) -> bool {
        self.has_new_damage.swap(false, Ordering::AcqRel)
    }

    /// Protects the files that have unreferenced segments from sweeps, until the next start.
    pub fn protect_unreferenced(&self) {
        let is_named = |file: &Weak<SegmentFile>| {
            let bytes = file.upgrade().and_then(|it| it.held_and_unheld_bytes());
            bytes.is_some_and(|(_, unheld)| unheld == 0)
        };
        let files = self.files.lock();
        let unnamed = files.iter().filter(|(_, file)| !is_named(file));
        self.protected
            .get_or_init(|| unnamed.map(|(path, _)| path.clone()).collect());
    }

    /// Deletes the files that nothing holds, and evicts segments if the cache is over its bounds.
    pub fn sweep(&self) {
        self.cache.trim();
        (self.shared.lock()).take_if(|shared| shared.file.strong_count() == 0);
        let mut files = self.files.lock();
        let unused = files.extract_if(|_, file| file.strong_count() == 0);
        let unused: Vec<_> = unused.collect();
        drop(files);
        for (path, _) in unused {
            if !self.protected.get().is_some_and(|it| it.contains(&path))
                && let Err(cause) = fs::remove_file(&path)
                && cause.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!("cannot delete {}: {cause}", path.display());
            }
        }
    }

    pub fn file_count(&self) -> usize {
        self.files.lock().len()
    }

    /// The heap that loaded segments use.
    pub fn loaded_bytes(&self) -> usize {
        self.cache.usage().bytes()
    }

    fn create(&self, batch: &RecordBatch, compressed: Option<&[u8]>) -> Result<Segment> {
        let (data_bytes, is_compressed) = (batch_bytes(batch), compressed.is_some());
        let encode = |output: &mut dyn Write, id| {
            let mut output = TrailerWriter::new(output);
            match compressed {
                Some(bytes) => output.write_all(bytes)?,
                None => ipc::write(batch, &mut output).map_err(io::Error::other)?,
            }
            let (bytes, checksum) = output.finish(is_compressed)?;
            io::Result::Ok(SegmentName {
                id,
                offset: 0,
                rows: batch.num_rows() as u32,
                bytes,
                checksum,
                data_bytes: data_bytes as u64,
                is_compressed,
            })
        };
        let expected_bytes = compressed.map_or(data_bytes + overhead_bytes(batch), <[u8]>::len);
        if (expected_bytes as u64) < LARGE_SEGMENT_BYTES {
            let mut bytes = Vec::with_capacity(expected_bytes);
            let name = encode(&mut bytes, 0).map_err(Error::internal)?;
            return self.append(name, &bytes);
        }
        let (id, file, output) = self.create_file()?;
        let name = encode(&mut BufWriter::new(&output), id);
        let name = name.and_then(|name| output.sync_all().map(|()| name));
        self.disk.measure();
        Ok(self.named(name.map_err(|cause| Error::io(file.path().display(), cause))?))
    }

    /// Appends a segment's bytes to the shared file. The file and offset in `name` are replaced.
    fn append(&self, name: SegmentName, bytes: &[u8]) -> Result<Segment> {
        let mut open = self.shared.lock();
        let file = match open.as_ref().and_then(|shared| shared.file.upgrade()) {
            Some(file) => file,
            None => {
                let (id, file, output) = self.create_file()?;
                file.set_open(true);
                *open = Some(SharedFile {
                    id,
                    file: Arc::downgrade(&file),
                    output,
                    bytes: 0,
                });
                file
            }
        };
        let shared = open.as_mut().expect("a shared file is open");
        let (id, offset) = (shared.id, shared.bytes.next_multiple_of(ALIGNMENT));
        let written = shared.output.write_all_at(bytes, offset);
        let end = offset + bytes.len() as u64;
        let segment = written.map(|()| {
            shared.bytes = end;
            self.named(SegmentName { id, offset, ..name })
        });
        drop(open);
        self.disk.measure();
        let segment = segment.map_err(|cause| Error::io(file.path().display(), cause))?;
        if end >= SHARED_FILE_BYTES {
            self.close_shared_file(SHARED_FILE_BYTES)?;
        }
        Ok(segment)
    }

    /// Syncs the shared file if it has at least `bytes_min`. Nothing is appended to it afterwards.
    fn close_shared_file(&self, bytes_min: u64) -> Result<()> {
        let _closing = self.closing.lock();
        let shared = self.shared.lock().take_if(|it| it.bytes >= bytes_min);
        if let Some(shared) = shared
            && let Some(file) = shared.file.upgrade()
        {
            file.set_open(false);
            if let Err(cause) = shared.output.sync_all() {
                let path = file.path().display();
                let cause = error!(Damaged, "segment file {path} was not synced: {cause}");
                let _ = self.failed_sync.set(cause);
            }
        }
        self.check_synced()
    }

    /// Creates an empty file. A sweep deletes it once neither the handle nor any segment of it is
    /// held.
    fn create_file(&self) -> Result<(u64, Arc<SegmentFile>, File)> {
        let id = rand::random();
        let file = self.file(id);
        let output = File::create_new(file.path());
        let output = output.map_err(|cause| Error::io(file.path().display(), cause))?;
        self.directory.note_change();
        Ok((id, file, output))
    }

    fn file(&self, id: u64) -> Arc<SegmentFile> {
        let path = self.path(id);
        let mut files = self.files.lock();
        let known = files.entry(path.clone()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let file = Arc::new(SegmentFile::new(path));
            *known = Arc::downgrade(&file);
            file
        })
    }

    fn path(&self, id: u64) -> PathBuf {
        self.directory.path().join(format!("{id:016x}.segment"))
    }
}
