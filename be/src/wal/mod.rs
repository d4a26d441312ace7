//! Staged writes, and the write-ahead log that keeps them until a checkpoint.
//!
//! The rows of a large write reach a backend before their commit is decided. A writer *stages* them
//! on the replicas of each tablet, and once a majority has them durably, a frontend commits by
//! naming the write's id. So a backend that has acknowledged a write must keep it until it learns
//! the outcome. The [`StagingArea`] does that. The `service` adds writes to it, and `storage` takes
//! them out when the commit feed names them. Inline rows never come here, since they arrive in the
//! feed itself.
//!
//! # The life of a write
//!
//! Take a load of three rows, two for tablet 7 and one for tablet 8:
//!
//! 1. [`receive()`] checks the rows and sorts each tablet's *fragment* of the write by key. A small
//!    write stays in memory. A large one goes to segment files, which are synced.
//! 2. [`StagingArea::add`] appends one log record, with the rows or the names of their files, and
//!    returns once that is synced. The write is now *undecided*. Only its own transaction reads it.
//! 3. The feed names the write at TSO 20, and [`StagingArea::commit`] hands its rows to tablets 7
//!    and 8. Otherwise the write is aborted, or it expires when the feed passes its deadline.
//! 4. A checkpoint at or after TSO 20 saves both tablets, and the record is purged from the log.
//!
//! # Invariants
//!
//! - A write is durable before it is acknowledged, and its files are durable before its record is.
//! - A committed write stays here, and in the log, until a checkpoint has passed its commit and its
//!   tablets have applied it, because a restart would apply it again.
//! - Holding a write keeps its files from being deleted.
//! - A commit needs only a majority, so the feed may name a write that arrives here later, or
//!   never. The tablet then stalls until `replication` supplies the write.
//!
//! # Crashes
//!
//! The log records no commits. After a crash every write in it comes back undecided, and replaying
//! the feed commits the same ones again. The files of a write that was not yet logged belong to
//! nobody, and are deleted.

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

pub use checkpoint::WalCheckpoint;
pub use receive::{ReceivedWrite, receive};
pub use staged_rows::StagedRows;

use crate::resources::{MemoryCharge, MemoryQuotas, MemoryUsage};
use crate::segment::{Segment, SegmentStore};
use log::{PendingSync, WriteAheadLog};
use recent::RecentWrites;
use record::WalRecord;

/// This much new or committed data triggers an early checkpoint. That bounds the size of the log,
/// the time that a restart takes and the feed entries that frontends must keep.
const CHECKPOINT_BYTES: usize = 128 << 20;
/// A write counts as at least this much new data, since each has a fixed cost at restart.
const WRITE_BYTES_MIN: usize = 8 << 10;
/// New writes wait while committed writes hold this many times the memory that triggers a
/// checkpoint.
const BACKLOG_CHECKPOINTS_MAX: usize = 3;
const BACKLOG_WAIT: Duration = Duration::from_secs(60);

/// The staged writes of one backend.
pub struct StagingArea {
    /// One lock covers both the writes and the log, so that their records are in the order of
    /// events.
    inner: Mutex<StagingState>,
    /// The size of the log records of committed writes, which a checkpoint will release.
    backlog_bytes: watch::Sender<usize>,
    /// The part of the backlog that the last checkpoint had to keep for stalled tablets.
    stalled_bytes: AtomicUsize,
    quotas: MemoryQuotas,
    undecided_usage: Arc<MemoryUsage>,
    spilling: Mutex<()>,
    /// The writes whose rows are still being received.
    arriving: Mutex<HashSet<WriteId>>,
}

struct StagingState {
    log: WriteAheadLog,
    writes: HashMap<WriteId, LoggedWrite>,
    /// Writes that the feed committed before they arrived here, with the TSOs of their commits.
    awaited: HashMap<WriteId, Tso>,
    recent: RecentWrites,
    /// The bytes staged since the last checkpoint began.
    fresh_bytes: usize,
    /// The part of `fresh_bytes` that is in log records, which a restart would read into memory.
    fresh_record_bytes: usize,
    /// The log index and the feed position that the last checkpoint recorded.
    purged_below: u64,
    durable_through: Tso,
}

struct LoggedWrite {
    index: u64,
    record: Bytes,
    status: WriteStatus,
    /// The memory that spilling the write would free.
    charge: MemoryCharge,
}

enum WriteStatus {
    Undecided(Arc<StagedRows>),
    Committed {
        tso: Tso,
        /// The fragments that are in files. The others are decoded from the record when needed.
        stored: Arc<StagedRows>,
        /// Whether another replica may be missing the write, and may ask for it.
        peer_may_lack: bool,
    },
}

/// Marks a write as arriving until this guard is dropped.
pub struct ArrivalGuard<'a>(&'a StagingArea, WriteId);

impl Drop for ArrivalGuard<'_> {
    fn drop(&mut self) {
        self.0.arriving.lock().remove(&self.1);
    }
}

impl StagingArea {
    /// Opens the log, and returns its last checkpoint too. Every write in the log comes back
    /// undecided until the feed is replayed.
    pub fn open<J: DeserializeOwned>(
        directory: &Path,
        segments: &SegmentStore,
        settings: &Settings,
    ) -> Result<(Self, WalCheckpoint<J>)> {
        let (log, contents) = WriteAheadLog::open(directory)?;
        let checkpoint = WalCheckpoint::decode(contents.checkpoint)?;
        let first_index = contents.records.first().map(|(index, _)| *index);
        let mut inner = StagingState {
            purged_below: first_index.unwrap_or(log.next_index()),
            log,
            writes: HashMap::new(),
            awaited: HashMap::new(),
            recent: RecentWrites::new(settings),
            fresh_bytes: 0,
            fresh_record_bytes: 0,
            durable_through: checkpoint.through,
        };
        let undecided_usage = Arc::default();
        for (index, record) in contents.records {
            inner.fresh_record_bytes += record.len();
            inner.fresh_bytes += record.len().max(WRITE_BYTES_MIN);
            match WalRecord::decode(&record, None, segments)? {
                WalRecord::Staged(write) => inner.insert(index, record, write, &undecided_usage),
                WalRecord::Aborted(ids) => ids.iter().for_each(|id| drop(inner.writes.remove(id))),
            }
        }
        let staging = Self {
            inner: Mutex::new(inner),
            backlog_bytes: watch::Sender::new(0),
            stalled_bytes: AtomicUsize::new(0),
            quotas: MemoryQuotas::new(settings),
            undecided_usage,
            spilling: Mutex::default(),
            arriving: Mutex::default(),
        };
        Ok((staging, checkpoint))
    }

    /// Waits until apply and checkpoints have shrunk the backlog enough to take a new write.
    pub async fn wait_for_backlog(&self) -> Result<()> {
        let mut backlog = self.backlog_bytes.subscribe();
        let has_shrunk = backlog.wait_for(|bytes| !self.is_too_large(*bytes));
        if tokio::time::timeout(BACKLOG_WAIT, has_shrunk)
            .await
            .is_err()
        {
            bail!(Unavailable, "the backend is too far behind its commits");
        }
        Ok(())
    }

    /// Whether [`Self::wait_for_backlog`] would wait.
    pub fn has_backlog(&self) -> bool {
        self.is_too_large(*self.backlog_bytes.borrow())
    }

    fn is_too_large(&self, backlog_bytes: usize) -> bool {
        self.unstalled(backlog_bytes)
            >= BACKLOG_CHECKPOINTS_MAX * self.record_bytes_per_checkpoint()
    }

    /// Whether stalled tablets hold so many writes that they must refuse more. Their writes are
    /// counted apart, so that they do not hold up the other tablets.
    pub fn is_full_of_stalled_writes(&self) -> bool {
        self.stalled_bytes.load(Ordering::Relaxed) >= self.record_bytes_per_checkpoint()
    }

    fn unstalled(&self, backlog_bytes: usize) -> usize {
        backlog_bytes.saturating_sub(self.stalled_bytes.load(Ordering::Relaxed))
    }

    fn record_bytes_per_checkpoint(&self) -> usize {
        CHECKPOINT_BYTES.min(self.quotas.committed_writes() / BACKLOG_CHECKPOINTS_MAX)
    }

    pub fn arrival(&self, id: WriteId) -> ArrivalGuard<'_> {
        self.arriving.lock().insert(id);
        ArrivalGuard(self, id)
    }

    pub fn is_arriving(&self, id: WriteId) -> bool {
        self.arriving.lock().contains(&id)
    }

    /// Logs a write, and returns once it is durable. If the future is dropped, the write stays
    /// until it expires.
    pub async fn add(&self, received: ReceivedWrite) -> Result<()> {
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

    /// Appends a write's record, which supersedes any earlier record of the same write.
    fn log_write(&self, inner: &mut StagingState, record: Bytes, write: StagedRows) -> PendingSync {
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
            inner.log.append(WalRecord::encode_aborted(ids))
        };
        synced.wait().await
    }

    /// Returns a write that is still undecided and has a fragment for `tablet`, or fails.
    pub fn undecided(&self, id: WriteId, tablet: TabletId) -> Result<Arc<StagedRows>> {
        let write = self.inner.lock().undecided(id).cloned();
        write
            .filter(|write| write.has_fragment(tablet))
            .ok_or_else(|| {
                error!(
                    Unavailable,
                    "write {id} has expired, was rolled back or never reached this backend"
                )
            })
    }

    /// Finds a tablet's fragment of a write, whether that is undecided, committed or recently
    /// applied. It may block.
    pub fn fragment(
        &self,
        id: WriteId,
        tablet: TabletId,
        segments: &SegmentStore,
    ) -> Result<Option<Arc<StagedRows>>> {
        let inner = self.inner.lock();
        let Some(entry) = inner.writes.get(&id).or_else(|| inner.recent.get(id)) else {
            return Ok(None);
        };
        let write = match &entry.status {
            WriteStatus::Undecided(write) => Some(Arc::clone(write)),
            WriteStatus::Committed { stored, .. } if stored.has_fragment(tablet) => {
                Some(Arc::clone(stored))
            }
            WriteStatus::Committed { .. } => {
                let record = entry.record.clone();
                drop(inner);
                match WalRecord::decode(&record, Some(tablet), segments)? {
                    WalRecord::Staged(write) => Some(Arc::new(write)),
                    WalRecord::Aborted(_) => None,
                }
            }
        };
        Ok(write.filter(|write| write.has_fragment(tablet)))
    }

    /// Marks a write as committed, and returns its rows for the tablets to apply. Returns `None` if
    /// the write is not here or was committed before.
    pub fn commit(&self, id: WriteId, tso: Tso, peer_may_lack: bool) -> Option<Arc<StagedRows>> {
        let mut inner = self.inner.lock();
        if !inner.writes.contains_key(&id) {
            inner.awaited.insert(id, tso);
        }
        self.mark_committed(&mut inner, id, tso, peer_may_lack)
    }

    fn mark_committed(
        &self,
        inner: &mut StagingState,
        id: WriteId,
        tso: Tso,
        peer_may_lack: bool,
    ) -> Option<Arc<StagedRows>> {
        let write = Arc::clone(inner.undecided(id)?);
        let entry = inner.writes.get_mut(&id)?;
        entry.charge.set(0);
        entry.status = WriteStatus::Committed {
            tso,
            stored: Arc::new(write.stored_fragments()),
            peer_may_lack,
        };
        self.backlog_bytes
            .send_modify(|bytes| *bytes += entry.record.len());
        Some(write)
    }

    /// Drops the applied writes that were kept for peers: those over the limits, or `all` of them.
    pub fn forget_recent(&self, all: bool) {
        self.inner.lock().recent.trim(all);
    }

    /// Drops the writes that can no longer commit. Every commit at or below `through` must have
    /// been dispatched.
    pub fn expire(&self, through: Tso) {
        let mut inner = self.inner.lock();
        let expired = inner.writes.extract_if(|_, entry| match &entry.status {
            WriteStatus::Undecided(write) => write.deadline < through,
            WriteStatus::Committed { .. } => false,
        });
        let ids: Vec<_> = expired.map(|(id, _)| id).collect();
        if !ids.is_empty() {
            // Nobody waits for the sync, since a write that a crash brings back just expires again.
            inner.log.append(WalRecord::encode_aborted(ids));
        }
    }

    /// The feed position of the last checkpoint. A restart needs no feed entry at or below it.
    pub fn durable_through(&self) -> Tso {
        self.inner.lock().durable_through
    }
}

impl StagingState {
    fn insert(&mut self, index: u64, record: Bytes, write: StagedRows, usage: &Arc<MemoryUsage>) {
        let id = write.id;
        let bytes: usize = write.all_runs().map(Segment::footprint).sum();
        // The record holds a second copy of the staged runs that are in memory.
        let charge = usage.charge(if bytes > 0 { bytes + record.len() } else { 0 });
        let status = WriteStatus::Undecided(Arc::new(write));
        let entry = LoggedWrite {
            index,
            record,
            status,
            charge,
        };
        self.writes.insert(id, entry);
    }

    fn undecided(&self, id: WriteId) -> Option<&Arc<StagedRows>> {
        match &self.writes.get(&id)?.status {
            WriteStatus::Undecided(write) => Some(write),
            WriteStatus::Committed { .. } => None,
        }
    }
}
