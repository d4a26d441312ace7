//! A recent copy of the applied state in sled, so that start-up replays little of the log.
//!
//! A background thread writes it, and no commit waits for that. sled does not reliably sync, so
//! nothing depends on the checkpoint. A crash may leave it old, and then the log catches it up. One
//! that is half written or damaged is deleted and rebuilt. The head record carries a digest of all
//! the other records, which exposes any that were lost or changed.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, mem, panic, thread};

use freshet_env::durable::StoredFormat;
use freshet_types::{Error, ErrorKind, Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::records::{self, RecordDifference};
use super::types::{AppliedPosition, AppliedState};

const HEAD: StoredFormat = StoredFormat {
    name: "metadata checkpoint",
    tag: *b"FAPP",
    version: 2,
};
/// Sorts after the key of every other record.
const HEAD_KEY: &[u8] = &[u8::MAX];

const WRITE_INTERVAL: Duration = Duration::from_millis(250);
/// Each short-lived record that is written puts the next write off by this long. Under many small
/// commits, most of those records then come and go without ever reaching sled.
const PAUSE_PER_SHORT_LIVED_RECORD: Duration = Duration::from_micros(500);
const WRITE_INTERVAL_MAX: Duration = Duration::from_secs(15);
/// sled's cache can be small, because the checkpoint is read only at start-up.
const CACHE_BYTES: u64 = 4 << 20;
/// sled holds a copy of a page for each record of a batch until the batch ends, so a large change
/// is written in several batches.
const BATCH_RECORDS_MAX: usize = 512;

pub(crate) struct SledCheckpoint {
    db: sled::Db,
    written: AppliedState,
    digest: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct CheckpointHead {
    progress: AppliedPosition,
    /// The XOR of the other records' hashes.
    digest: u64,
}

/// Keeps the checkpoint's thread running. When this is dropped, the thread writes once more and
/// closes sled.
pub(crate) struct CheckpointWriter {
    flushes: Arc<mpsc::Sender<oneshot::Sender<()>>>,
}

/// Asks the checkpoint's thread to write at once. It does not keep that thread running.
pub(crate) struct CheckpointFlusher(Weak<mpsc::Sender<oneshot::Sender<()>>>);

impl CheckpointWriter {
    pub fn flusher(&self) -> CheckpointFlusher {
        CheckpointFlusher(Arc::downgrade(&self.flushes))
    }
}

impl CheckpointFlusher {
    /// Returns once the checkpoint has the applied state, or its thread has stopped.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let asked = self.0.upgrade().map(|flushes| flushes.send(done).is_ok());
        if asked == Some(true) {
            flushed.await.ok();
        }
    }
}

impl SledCheckpoint {
    pub fn open(path: &Path) -> Result<Self> {
        // sled panics on some kinds of damage.
        let read = panic::catch_unwind(|| Self::read(path));
        read.unwrap_or_else(|_| Err(Error::internal("sled panicked")))
            .or_else(|cause| {
                // A newer build has run here. Rebuilding would not help, since this build may be
                // unable to read the log entries that it wrote.
                if cause.kind == ErrorKind::Unsupported {
                    bail!(Unsupported, "{}: {cause}", path.display());
                }
                tracing::warn!(
                    "rebuilding {} from the snapshot and the log: {cause}",
                    path.display()
                );
                let removed = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
                // If there was nothing to remove, trying again reports the real cause.
                if let (Err(cause), true) = (removed, path.exists()) {
                    return Err(Error::io(path.display(), cause));
                }
                Self::read(path)
            })
    }

    pub fn applied(&self) -> &AppliedState {
        &self.written
    }

    /// Starts the thread that keeps the checkpoint close behind `applied`.
    pub fn write_behind(
        mut self,
        applied: Arc<Mutex<AppliedState>>,
        storage: &TaskTracker,
    ) -> Result<CheckpointWriter> {
        let (flushes, asked) = mpsc::channel::<oneshot::Sender<()>>();
        let open = storage.token();
        let follow = move || {
            let (mut stopping, mut pause) = (false, WRITE_INTERVAL);
            while !stopping {
                let flush = asked.recv_timeout(pause);
                stopping = matches!(flush, Err(RecvTimeoutError::Disconnected));
                let latest = applied.lock().clone();
                let written = self.write(latest).and_then(|short_lived| {
                    if let Ok(done) = flush {
                        self.db.flush()?;
                        done.send(()).ok();
                    }
                    Ok(short_lived)
                });
                match written {
                    Ok(short_lived) => {
                        pause = WRITE_INTERVAL + PAUSE_PER_SHORT_LIVED_RECORD * short_lived;
                        pause = pause.min(WRITE_INTERVAL_MAX);
                    }
                    Err(cause) => {
                        tracing::warn!(
                            "the metadata checkpoint stops until the next start: {cause}"
                        );
                        break;
                    }
                }
            }
            drop(self);
            drop(open);
        };
        let spawned = thread::Builder::new()
            .name("meta-checkpoint".into())
            .spawn(follow);
        spawned.map_err(Error::internal)?;
        let flushes = Arc::new(flushes);
        Ok(CheckpointWriter { flushes })
    }

    fn read(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io(path.display(), cause);
        let config = sled::Config::new().path(path).cache_capacity(CACHE_BYTES);
        let db = config.open().map_err(failed)?;
        let head = db.get(HEAD_KEY).map_err(failed)?;
        let head = head.map_or_else(|| Ok(CheckpointHead::default()), |head| HEAD.decode(&head))?;
        let mut digest = 0;
        let state = records::assemble(db.range(..HEAD_KEY).map(|record| {
            let (key, value) = record.map_err(failed)?;
            digest ^= hash(&key, &value);
            Ok((key, value))
        }))?;
        if digest != head.digest {
            bail!(Damaged, "the {} is damaged: its digest is wrong", HEAD.name);
        }
        let written = AppliedState {
            position: head.progress,
            state,
        };
        Ok(Self {
            db,
            written,
            digest,
        })
    }

    /// Returns how many short-lived records it wrote or removed.
    fn write(&mut self, applied: AppliedState) -> sled::Result<u32> {
        if applied.last() == self.written.last() {
            return Ok(0);
        }
        let mut short_lived = 0;
        let mut batch = sled::Batch::default();
        let (mut digest, mut record_count, mut outcome) = (self.digest, 0, Ok(()));
        records::differences(&self.written.state, &applied.state, |difference| {
            let RecordDifference { key, old, new } = difference;
            short_lived += u32::from(records::is_short_lived(&key));
            for value in old.iter().chain(&new) {
                digest ^= hash(&key, value);
            }
            match new {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
            record_count += 1;
            if record_count % BATCH_RECORDS_MAX == 0 && outcome.is_ok() {
                outcome = self.db.apply_batch(mem::take(&mut batch));
            }
        });
        outcome?;
        let progress = applied.position.clone();
        batch.insert(HEAD_KEY, HEAD.encode(&CheckpointHead { progress, digest }));
        self.db.apply_batch(batch)?;
        (self.written, self.digest) = (applied, digest);
        Ok(short_lived)
    }
}

fn hash(key: &[u8], value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64(key))
}
