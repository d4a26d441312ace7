//! Stores the Raft log and the vote for openraft, using the raft-log crate.
//!
//! A write is buffered and readable at once, and is reported durable only after an fdatasync that
//! began after it. One sync runs at a time and covers every write that arrived during the one
//! before, so concurrent writes share syncs and a lone write waits for no timer. A crash keeps a
//! prefix of the writes.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use freshet_env::durable::{self, StoredFormat};
use freshet_env::log_file::{self, SyncMark};
use freshet_types::{Error, Result, error};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::LeaderIdOf;
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;
use raft_log::RaftLog;
use raft_log::api::raft_log_writer::RaftLogWriter;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use super::types::{LogId, MetaRaftTypes, NodeId, RaftEntry, Vote};

const ENTRY: StoredFormat = StoredFormat {
    name: "metadata log entry",
    tag: *b"FENT",
    version: 2,
};

/// Files are kept small, because purging frees only whole files, and all the entries of the newest
/// file stay in memory.
const FILE_BYTES_MAX: usize = 4 << 20;
const CACHE_BYTES_MAX: usize = 4 << 20;
const READ_BUFFER_BYTES: usize = 256 << 10;
const WAITERS_MAX: usize = 4096;
/// A message to a follower takes no more entries once it holds this many bytes.
const MESSAGE_BYTES_MAX: usize = 4 << 20;

#[derive(Clone)]
pub(crate) struct MetaLog {
    files: Arc<Mutex<RaftLog<MetaLogTypes>>>,
    /// This is declared after `files` and so dropped after it, which leaves the syncing task as the
    /// last owner of the files.
    waiters: mpsc::Sender<SyncWaiter>,
    /// The size of the log when it was opened, plus that of every entry since.
    pub logged_bytes: Arc<AtomicU64>,
}

/// A write that waits for the next sync.
enum SyncWaiter {
    Entries(IOFlushed<MetaRaftTypes>),
    Other(SyncNotifier),
}

impl MetaLog {
    /// Opens the log, blocking the thread. The files stay open, and `storage` does not finish,
    /// until every clone is dropped.
    pub fn open(directory: &Path, storage: &TaskTracker) -> Result<Self> {
        let shown = directory.display();
        let name = directory.to_str();
        let name = name.ok_or_else(|| error!(Invalid, "{shown}: the path must be UTF-8"))?;
        durable::create_directory(directory)?;
        let mut config = raft_log::Config::new(name);
        config.log_cache_capacity = Some(CACHE_BYTES_MAX);
        config.wal.chunk_max_size = Some(FILE_BYTES_MAX);
        config.wal.read_buffer_size = Some(READ_BUFFER_BYTES);
        // raft-log can group syncs only by delaying each of them.
        config.wal.flush_batch_wait = Some(Duration::ZERO);
        let (files, mark) = log_file::open(config).map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                error!(Damaged, "{shown}: the metadata log is damaged: {cause}")
            }
            _ => Error::io(shown, cause),
        })?;
        let logged_bytes = Arc::new(files.on_disk_size().into());
        let files = Arc::new(Mutex::new(files));
        let (waiters, waiting) = mpsc::channel(WAITERS_MAX);
        storage.spawn(sync_for_waiters(files.clone(), mark, waiting));
        Ok(Self {
            files,
            waiters,
            logged_bytes,
        })
    }

    /// The last entry that was purged, and the last entry that was appended.
    pub fn extent(&self) -> LogState<MetaRaftTypes> {
        let files = self.files.lock();
        let state = files.log_state();
        LogState {
            last_purged_log_id: state.purged().copied().map(log_id),
            last_log_id: state.last().copied().map(log_id),
        }
    }

    /// Reads a range of entries, but stops once they are `bytes_max` large.
    fn read(&self, start: u64, end: u64, bytes_max: usize) -> io::Result<Vec<RaftEntry>> {
        let (mut stored, mut bytes) = (Vec::new(), 0);
        for entry in self.files.lock().read(start, end.max(start)) {
            let (id, payload) = entry?;
            bytes += payload.len();
            stored.push((id, payload));
            if bytes >= bytes_max {
                break;
            }
        }
        let decode = |(id, bytes): (StoredId, Vec<u8>)| {
            let payload = ENTRY.decode(&bytes).map_err(io::Error::other)?;
            Ok(RaftEntry {
                log_id: log_id(id),
                payload,
            })
        };
        stored.into_iter().map(decode).collect()
    }

    async fn request_sync(&self, waiter: SyncWaiter) -> io::Result<()> {
        self.waiters.send(waiter).await.map_err(|_| stopped())
    }
}

async fn sync_for_waiters(
    files: Arc<Mutex<RaftLog<MetaLogTypes>>>,
    mark: SyncMark,
    mut waiting: mpsc::Receiver<SyncWaiter>,
) {
    let mut waiters = Vec::new();
    while waiting.recv_many(&mut waiters, WAITERS_MAX).await > 0 {
        let (synced, done) = oneshot::channel();
        let sync = async {
            let end = {
                let mut files = files.lock();
                files.flush(true, Some(SyncNotifier(synced)))?;
                log_file::end_of(&mut files)?
            };
            done.await.map_err(|_| stopped())??;
            mark.advance(end)
        };
        let result = sync.await;
        for waiter in waiters.drain(..) {
            let result = result.as_ref().copied();
            let result = result.map_err(|cause| io::Error::new(cause.kind(), cause.to_string()));
            match waiter {
                SyncWaiter::Entries(callback) => callback.io_completed(result),
                SyncWaiter::Other(synced) => raft_log::Callback::send(synced, result),
            }
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the metadata log has stopped writing")
}

impl RaftLogReader<MetaRaftTypes> for MetaLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<RaftEntry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start, end, usize::MAX)
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> io::Result<Vec<RaftEntry>> {
        self.read(start, end, MESSAGE_BYTES_MAX)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        let stored = self.files.lock().log_state().vote().copied();
        Ok(stored.map(|(id, committed)| Vote {
            leader_id: leader(id),
            committed,
        }))
    }
}

/// The commit index is not stored: a node that restarts learns it from the next election.
impl RaftLogStorage<MetaRaftTypes> for MetaLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<MetaRaftTypes>> {
        Ok(self.extent())
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.files
            .lock()
            .save_vote((stored_leader(vote.leader_id), vote.committed))?;
        let (synced, done) = oneshot::channel();
        self.request_sync(SyncWaiter::Other(SyncNotifier(synced)))
            .await?;
        done.await.map_err(|_| stopped())?
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<MetaRaftTypes>) -> io::Result<()>
    where
        I: IntoIterator<Item = RaftEntry> + Send,
        I::IntoIter: Send,
    {
        let encode = |entry: RaftEntry| {
            let bytes = ENTRY.encode(&entry.payload);
            self.logged_bytes
                .fetch_add(bytes.len() as u64, Ordering::Relaxed);
            (stored_id(entry.log_id), bytes)
        };
        self.files.lock().append(entries.into_iter().map(encode))?;
        self.request_sync(SyncWaiter::Entries(callback)).await
    }

    /// The truncation is not synced here. It becomes durable with the entries that replace the
    /// removed ones.
    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        if last.next_index() < self.extent().last_log_id.next_index() {
            self.files.lock().truncate(last.next_index())?;
        }
        Ok(())
    }

    /// The next sync makes the purge durable and then deletes the files.
    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.files.lock().purge(stored_id(through)).map(drop)
    }
}

/// The types that raft-log stores. The tuples sort like the openraft types that they stand for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct MetaLogTypes;

/// A term and the id of its leader.
type StoredLeader = (u64, NodeId);
/// The leader that appended an entry, and the entry's index.
type StoredId = (StoredLeader, u64);

impl raft_log::Types for MetaLogTypes {
    type LogId = StoredId;
    type LogPayload = Vec<u8>;
    /// The leader voted for, and whether a majority has granted that vote.
    type Vote = (StoredLeader, bool);
    type Callback = SyncNotifier;
    type UserData = ();

    fn log_index(id: &StoredId) -> u64 {
        id.1
    }

    fn payload_size(payload: &Vec<u8>) -> u64 {
        payload.len() as u64
    }
}

struct SyncNotifier(oneshot::Sender<io::Result<()>>);

impl raft_log::Callback for SyncNotifier {
    fn send(self, result: io::Result<()>) {
        // The receiver is gone only if Raft has stopped.
        let _ = self.0.send(result);
    }
}

fn stored_leader(leader: LeaderIdOf<MetaRaftTypes>) -> StoredLeader {
    (leader.term, leader.node_id)
}

fn leader((term, node_id): StoredLeader) -> LeaderIdOf<MetaRaftTypes> {
    LeaderIdOf::<MetaRaftTypes> { term, node_id }
}

fn stored_id(id: LogId) -> StoredId {
    (stored_leader(id.leader_id), id.index)
}

fn log_id((id, index): StoredId) -> LogId {
    LogId::new(leader(id), index)
}
