//! Staged writes: durable rows that wait for their commit.
//!
//! A write is *undecided* until the feed names it, it is aborted or it expires. A committed write
//! stays here, and in the log, until a checkpoint has passed its commit, because a restart would
//! apply it again. Holding a write also keeps its files from being swept.
//!
//! A commit needs only a majority, so the feed may name a write that arrives later, or never.

mod checkpoint;
mod log;
mod prepared;
mod receive;
mod recent;
mod record;
mod spill;
mod staged_rows;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use freshet_env::settings::Settings;
use freshet_types::{Result, TabletId, Tso, WriteId, bail, error};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

pub use checkpoint::Checkpoint;
pub use receive::{Received, receive};
pub use staged_rows::StagedWrite;

use crate::resources::{Charge, Quotas, Usage};
use crate::segment::{Segment, SegmentStore};
use log::{Log, Synced};
use recent::Recent;
use record::LogRecord;

/// This much new or committed data calls for an early checkpoint, which bounds the log, the time
/// that a restart takes and the entries that frontends keep.
const CHECKPOINT_BYTES: usize = 128 << 20;
/// A write counts as at least this much new data, since a restart takes time for each.
const WRITE_BYTES_MIN: usize = 8 << 10;
/// Staging waits while committed writes hold this many times the memory that calls for a checkpoint.
const BACKLOG_CHECKPOINTS_MAX: usize = 3;
const BACKLOG_WAIT: Duration = Duration::from_secs(60);

pub struct Staging {
    /// One lock covers the writes and the order of their records.
    inner: Mutex<Inner>,
    /// The size of the committed writes' records.
    backlog_bytes: watch::Sender<usize>,
    /// The part of that which the last checkpoint had to leave for stalled tablets.
    stalled_bytes: AtomicUsize,
    quotas: Quotas,
    undecided_usage: Arc<Usage>,
    spilling: Mutex<()>,
    /// The writes whose parts are coming in.
    arriving: Mutex<HashSet<WriteId>>,
}

struct Inner {
    log: Log,
    writes: HashMap<WriteId, Entry>,
    /// Commits of writes that were not here.
    awaited: HashMap<WriteId, Tso>,
    recent: Recent,
    /// Staged since the last checkpoint began.
    fresh_bytes: usize,
    /// Those of them that are in the log, and that a restart would read into memory.
    fresh_record_bytes: usize,
    /// Where the last checkpoint left the log and the feed.
    purged_below: u64,
    durable_through: Tso,
}

struct Entry {
    index: u64,
    record: Bytes,
    status: Status,
    /// The memory that spilling it would free.
    charge: Charge,
}

enum Status {
    Undecided(Arc<StagedWrite>),
    Committed {
        tso: Tso,
        /// The shares that are in files. The others are only in the record.
        stored: Arc<StagedWrite>,
        /// Another replica may lack it.
        is_wanted: bool,
    },
}

/// Marks a write as arriving until it is dropped.
pub struct Arrival<'a>(&'a Staging, WriteId);

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        self.0.arriving.lock().remove(&self.1);
    }
}

impl Staging {
    /// Every write in the log comes back undecided, until the feed is replayed.
    pub fn open<J: DeserializeOwned>(
        directory: &Path,
        segments: &SegmentStore,
        settings: &Settings,
    ) -> Result<(Self, Checkpoint<J>)> {
        let (log, contents) = Log::open(directory)?;
        let checkpoint = Checkpoint::decode(contents.checkpoint)?;
        let first_index = contents.records.first().map(|(index, _)| *index);
        let mut inner = Inner {
            purged_below: first_index.unwrap_or(log.next_index()),
            log,
            writes: HashMap::new(),
            awaited: HashMap::new(),
            recent: Recent::new(settings),
            fresh_bytes: 0,
            fresh_record_bytes: 0,
            durable_through: checkpoint.through,
        };
        let undecided_usage = Arc::default();
        for (index, record) in contents.records {
            inner.fresh_record_bytes += record.len();
            inner.fresh_bytes += record.len().max(WRITE_BYTES_MIN);
            match LogRecord::decode(&record, None, segments)? {
                LogRecord::Staged(write) => inner.insert(index, record, write, &undecided_usage),
                LogRecord::Aborted(ids) => ids.iter().for_each(|id| drop(inner.writes.remove(id))),
            }
        }
        let staging = Self {
            inner: Mutex::new(inner),
            backlog_bytes: watch::Sender::new(0),
            stalled_bytes: AtomicUsize::new(0),
            quotas: Quotas::new(settings),
            undecided_usage,
            spilling: Mutex::default(),
            arriving: Mutex::default(),
        };
        Ok((staging, checkpoint))
    }

    /// Waits until apply and checkpoints have caught up enough.
    pub async fn wait_for_room(&self) -> Result<()> {
        let bytes_max = BACKLOG_CHECKPOINTS_MAX * self.record_bytes_per_checkpoint();
        let mut backlog = self.backlog_bytes.subscribe();
        let room = backlog.wait_for(|bytes| self.unstalled(*bytes) < bytes_max);
        if tokio::time::timeout(BACKLOG_WAIT, room).await.is_err() {
            bail!(Unavailable, "the backend is too far behind its commits");
        }
        Ok(())
    }

    /// Whether stalled tablets must take no more writes. Theirs hold up no other tablet's.
    pub fn is_full_of_stalled_writes(&self) -> bool {
        self.stalled_bytes.load(Ordering::Relaxed) >= self.record_bytes_per_checkpoint()
    }

    fn unstalled(&self, backlog_bytes: usize) -> usize {
        backlog_bytes.saturating_sub(self.stalled_bytes.load(Ordering::Relaxed))
    }

    fn record_bytes_per_checkpoint(&self) -> usize {
        CHECKPOINT_BYTES.min(self.quotas.committed_writes() / BACKLOG_CHECKPOINTS_MAX)
    }

    pub fn arrival(&self, id: WriteId) -> Arrival<'_> {
        self.arriving.lock().insert(id);
        Arrival(self, id)
    }

    pub fn is_arriving(&self, id: WriteId) -> bool {
        self.arriving.lock().contains(&id)
    }

    /// Returns once the write is durable. Dropping the future leaves the write to expire.
    pub async fn add(&self, received: Received) -> Result<()> {
        let synced = {
            let mut inner = self.inner.lock();
            let id = received.write.id;
            if inner.writes.contains_key(&id) {
                bail!(Internal, "write {id} was staged twice");
            }
            let unlogged_bytes = received.bytes.max(WRITE_BYTES_MIN);
            inner.fresh_bytes += unlogged_bytes.saturating_sub(received.record.len());
            let synced = self.log_write(&mut inner, received.record, received.write);
            if let Some(tso) = inner.awaited.remove(&id) {
                self.mark_committed(&mut inner, id, tso, false);
            }
            synced
        };
        synced.wait().await
    }

    /// Takes the place of any earlier record of the write.
    fn log_write(&self, inner: &mut Inner, record: Bytes, write: StagedWrite) -> Synced {
        inner.fresh_bytes += record.len();
        inner.fresh_record_bytes += record.len();
        let index = inner.log.next_index();
        inner.insert(index, record.clone(), write, &self.undecided_usage);
        inner.log.append(record)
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

    pub fn undecided(&self, id: WriteId, tablet: TabletId) -> Result<Arc<StagedWrite>> {
        let write = self.inner.lock().undecided(id).cloned();
        write
            .filter(|write| write.has_share(tablet))
            .ok_or_else(|| {
                error!(
                    Unavailable,
                    "write {id} has expired, was rolled back or never reached this backend"
                )
            })
    }

    /// A tablet's share of a write, in whatever state it is kept. It may block.
    pub fn share(
        &self,
        id: WriteId,
        tablet: TabletId,
        segments: &SegmentStore,
    ) -> Result<Option<Arc<StagedWrite>>> {
        let inner = self.inner.lock();
        let Some(entry) = inner.writes.get(&id).or_else(|| inner.recent.get(id)) else {
            return Ok(None);
        };
        let write = match &entry.status {
            Status::Undecided(write) => Some(Arc::clone(write)),
            Status::Committed { stored, .. } if stored.has_share(tablet) => {
                Some(Arc::clone(stored))
            }
            Status::Committed { .. } => {
                let record = entry.record.clone();
                drop(inner);
                match LogRecord::decode(&record, Some(tablet), segments)? {
                    LogRecord::Staged(write) => Some(Arc::new(write)),
                    LogRecord::Aborted(_) => None,
                }
            }
        };
        Ok(write.filter(|write| write.has_share(tablet)))
    }

    /// Hands a write over to apply, the first time only. `None` if it is not here.
    pub fn commit(&self, id: WriteId, tso: Tso, is_wanted: bool) -> Option<Arc<StagedWrite>> {
        let mut inner = self.inner.lock();
        if !inner.writes.contains_key(&id) {
            inner.awaited.insert(id, tso);
        }
        self.mark_committed(&mut inner, id, tso, is_wanted)
    }

    fn mark_committed(
        &self,
        inner: &mut Inner,
        id: WriteId,
        tso: Tso,
        is_wanted: bool,
    ) -> Option<Arc<StagedWrite>> {
        let write = Arc::clone(inner.undecided(id)?);
        let entry = inner.writes.get_mut(&id)?;
        entry.charge.set(0);
        entry.status = Status::Committed {
            tso,
            stored: Arc::new(write.stored_shares()),
            is_wanted,
        };
        self.backlog_bytes
            .send_modify(|bytes| *bytes += entry.record.len());
        Some(write)
    }

    /// Lets go of the applied writes that were kept for peers: of the old ones, or of all.
    pub fn forget_recent(&self, all: bool) {
        self.inner.lock().recent.trim(all);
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
}

impl Inner {
    fn insert(&mut self, index: u64, record: Bytes, write: StagedWrite, usage: &Arc<Usage>) {
        let id = write.id;
        let bytes: usize = write.all_runs().map(Segment::footprint).sum();
        // The record has a second copy of the runs that are in memory.
        let charge = usage.charge(if bytes > 0 { bytes + record.len() } else { 0 });
        let status = Status::Undecided(Arc::new(write));
        let entry = Entry {
            index,
            record,
            status,
            charge,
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
