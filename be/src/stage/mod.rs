//! Staged writes: durable rows that wait for their commit.
//!
//! A write is *undecided* until the feed names it, it is aborted or it expires. A committed write
//! stays here, and in the log, until a checkpoint has passed its commit, because a restart would
//! apply it again. Holding a write also keeps its files from being swept.

mod log;
mod receive;
mod write;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use freshet_common::durable::Format;
use freshet_common::{Result, Tso, WriteId, bail, error};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use receive::{Received, receive};
pub use write::StagedWrite;

use crate::segment::{Segment, SegmentStore};
use log::Log;
use write::LogRecord;

/// This much new or committed data calls for an early checkpoint, which bounds the log, the time
/// that a restart takes and the entries that frontends keep.
const CHECKPOINT_BYTES: usize = 128 << 20;
/// Staging waits while committed writes hold this much memory.
const BACKLOG_BYTES_MAX: usize = 3 * CHECKPOINT_BYTES;

const CHECKPOINT: Format = Format {
    name: "log checkpoint",
    tag: *b"FCKP",
    version: 1,
};

#[derive(Serialize, Deserialize)]
struct Checkpoint {
    /// Every feed entry at or below this is in the tablets' manifests.
    through: Tso,
}

pub struct Staging {
    /// One lock covers the writes and the order of their records.
    inner: Mutex<Inner>,
    /// The size of the committed writes' records.
    backlog_bytes: watch::Sender<usize>,
}

struct Inner {
    log: Log,
    writes: HashMap<WriteId, Entry>,
    /// Staged since the last checkpoint began.
    fresh_bytes: usize,
    /// Where the last checkpoint left the log and the feed.
    purged_below: u64,
    durable_through: Tso,
}

struct Entry {
    index: u64,
    record: Bytes,
    status: Status,
}

enum Status {
    Undecided(Arc<StagedWrite>),
    Committed { tso: Tso, _files: Vec<Segment> },
}

impl Staging {
    /// Every write in the log comes back undecided, until the feed is replayed.
    pub fn open(directory: &Path, segments: &SegmentStore) -> Result<Self> {
        let (log, contents) = Log::open(directory)?;
        let durable_through = match contents.checkpoint {
            Some(bytes) => CHECKPOINT.decode::<Checkpoint>(&bytes)?.through,
            None => Tso::ZERO,
        };
        let first_index = contents.records.first().map(|(index, _)| *index);
        let mut inner = Inner {
            purged_below: first_index.unwrap_or(log.next_index()),
            log,
            writes: HashMap::new(),
            fresh_bytes: 0,
            durable_through,
        };
        for (index, record) in contents.records {
            inner.fresh_bytes += record.len();
            match LogRecord::decode(&record, segments)? {
                LogRecord::Staged(write) => inner.insert(index, record, write),
                LogRecord::Aborted(ids) => ids.iter().for_each(|id| drop(inner.writes.remove(id))),
            }
        }
        Ok(Self {
            inner: Mutex::new(inner),
            backlog_bytes: watch::Sender::new(0),
        })
    }

    /// Waits until apply and checkpoints have caught up enough.
    pub async fn wait_for_room(&self) {
        let mut backlog = self.backlog_bytes.subscribe();
        let _ = backlog.wait_for(|bytes| *bytes < BACKLOG_BYTES_MAX).await;
    }

    /// Returns once the write is durable. Dropping the future leaves the write to expire.
    pub async fn add(&self, received: Received) -> Result<()> {
        let synced = {
            let mut inner = self.inner.lock();
            let id = received.write.id;
            if inner.writes.contains_key(&id) {
                bail!(Internal, "write {id} was staged twice");
            }
            inner.fresh_bytes += received.bytes.max(received.record.len());
            let index = inner.log.next_index();
            inner.insert(index, received.record.clone(), received.write);
            inner.log.append(received.record)
        };
        synced.wait().await
    }

    pub async fn abort(&self, mut ids: Vec<WriteId>) -> Result<()> {
        let synced = {
            let mut inner = self.inner.lock();
            ids.retain(|id| inner.undecided(*id).is_some() && inner.writes.remove(id).is_some());
            if ids.is_empty() {
                return Ok(());
            }
            inner.log.append(LogRecord::encode_aborted(ids))
        };
        synced.wait().await
    }

    pub fn undecided(&self, id: WriteId) -> Result<Arc<StagedWrite>> {
        let write = self.inner.lock().undecided(id).cloned();
        write.ok_or_else(|| error!(Unavailable, "write {id} has expired or was rolled back"))
    }

    /// Hands a write over to apply. `None` if it is not here.
    pub fn commit(&self, id: WriteId, tso: Tso) -> Option<Arc<StagedWrite>> {
        let mut inner = self.inner.lock();
        let write = Arc::clone(inner.undecided(id)?);
        let entry = inner.writes.get_mut(&id)?;
        let files = write.all_runs().filter(|run| run.is_file());
        let _files = files.cloned().collect();
        entry.status = Status::Committed { tso, _files };
        self.backlog_bytes
            .send_modify(|bytes| *bytes += entry.record.len());
        Some(write)
    }

    /// Drops the writes that can no longer commit, given every commit at or below `through`.
    pub fn expire(&self, through: Tso) {
        let mut inner = self.inner.lock();
        let expired = inner.writes.extract_if(|_, entry| match &entry.status {
            Status::Undecided(write) => write.deadline < through,
            Status::Committed { .. } => false,
        });
        let ids: Vec<_> = expired.map(|(id, _)| id).collect();
        if !ids.is_empty() {
            // Nobody waits for this: a write that a crash brings back expires again.
            inner.log.append(LogRecord::encode_aborted(ids));
        }
    }

    pub fn durable_through(&self) -> Tso {
        self.inner.lock().durable_through
    }

    pub fn needs_checkpoint(&self) -> bool {
        let backlog_bytes = *self.backlog_bytes.borrow();
        self.inner.lock().fresh_bytes.max(backlog_bytes) >= CHECKPOINT_BYTES
    }

    /// Returns the index below which [`Self::finish_checkpoint`] may purge.
    pub fn begin_checkpoint(&self) -> u64 {
        let mut inner = self.inner.lock();
        inner.fresh_bytes = 0;
        inner.log.next_index()
    }

    /// Records that the manifests hold every commit at or below `through`, and purges the log.
    /// Writes that are still needed are logged again first: as files if they are undecided and
    /// their runs average `spill_bytes`, so that a long transaction does not fill memory.
    pub fn finish_checkpoint(
        &self,
        purge_below: u64,
        through: Tso,
        segments: &SegmentStore,
        spill_bytes: usize,
    ) -> Result<()> {
        let is_done =
            |entry: &Entry| matches!(entry.status, Status::Committed { tso, .. } if tso <= through);
        let spilled = self.spill(purge_below, segments, spill_bytes)?;
        let synced = {
            let inner = &mut *self.inner.lock();
            if (purge_below, through) == (inner.purged_below, inner.durable_through) {
                return Ok(());
            }
            for (write, record) in spilled {
                if inner.undecided(write.id).is_some() {
                    inner.insert(0, record, write);
                }
            }
            for entry in inner.writes.values_mut() {
                if entry.index < purge_below && !is_done(entry) {
                    entry.index = inner.log.next_index();
                    inner.log.append(entry.record.clone());
                }
            }
            let checkpoint = CHECKPOINT.encode(&Checkpoint { through });
            inner.log.checkpoint(checkpoint.into(), purge_below)
        };
        synced.wait_blocking()?;

        let mut inner = self.inner.lock();
        (inner.purged_below, inner.durable_through) = (purge_below, through);
        let done: Vec<_> = inner.writes.extract_if(|_, entry| is_done(entry)).collect();
        drop(inner);
        let done_bytes: usize = done.iter().map(|(_, entry)| entry.record.len()).sum();
        self.backlog_bytes.send_modify(|bytes| *bytes -= done_bytes);
        Ok(())
    }

    fn spill(
        &self,
        below: u64,
        segments: &SegmentStore,
        spill_bytes: usize,
    ) -> Result<Vec<(StagedWrite, Bytes)>> {
        let is_large = |write: &StagedWrite| {
            let bytes: usize = write.all_runs().map(Segment::heap_bytes).sum();
            bytes > spill_bytes * write.shares.len()
        };
        let inner = self.inner.lock();
        let large = inner
            .writes
            .values()
            .filter_map(|entry| match &entry.status {
                Status::Undecided(write) if entry.index < below && is_large(write) => Some(write),
                _ => None,
            });
        let large: Vec<_> = large.cloned().collect();
        drop(inner);
        let mut spilled = Vec::new();
        for write in large {
            let write = write.spilled(segments)?;
            let record = LogRecord::encode_staged(&write)?;
            spilled.push((write, record));
        }
        if !spilled.is_empty() {
            segments.sync()?;
        }
        Ok(spilled)
    }
}

impl Inner {
    fn insert(&mut self, index: u64, record: Bytes, write: StagedWrite) {
        let id = write.id;
        let status = Status::Undecided(Arc::new(write));
        let entry = Entry {
            index,
            record,
            status,
        };
        self.writes.insert(id, entry);
    }

    fn undecided(&self, id: WriteId) -> Option<&Arc<StagedWrite>> {
        match &self.writes.get(&id)?.status {
            Status::Undecided(write) => Some(write),
            Status::Committed { .. } => None,
        }
    }
}
