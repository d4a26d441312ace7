//! The write-ahead log that all of a backend's tablets share, with group commit.
//!
//! One thread takes every waiting request, appends them all and syncs once. A lone writer is never
//! delayed in the hope of a larger group, and writers that arrive during a sync share the next one.
//!
//! If a group fails, as on a full disk, its writers get the error and the group is written again
//! ahead of the next one. So the log never has a gap, and a checkpoint can rely on everything that
//! was appended before it.

use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, iter};

use bytes::Bytes;
use freshet_env::log_file::{self, SyncMark};
use freshet_types::{Error, Result, error};
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::{Decode, Encode};
use raft_log::{Config, RaftLog};
use tokio::sync::oneshot;

/// The size of one log file. Only whole files are deleted, so this much purged log may stay on
/// disk.
const CHUNK_BYTES: usize = 16 << 20;
const READ_BUFFER_BYTES: usize = 1 << 20;

type WalFiles = (RaftLog<WalTypes>, SyncMark);

pub struct WriteAheadLog {
    next_index: u64,
    /// The writer thread and its queue. It is `None` only while the log is being dropped.
    writer: Option<(mpsc::Sender<WalRequest>, JoinHandle<()>)>,
}

/// What a log held when it was opened.
pub struct WalContents {
    pub checkpoint: Option<Bytes>,
    pub records: Vec<(u64, Bytes)>,
}

/// Resolves once a request, and every request before it, is durable.
pub struct PendingSync(oneshot::Receiver<Result<()>>);

struct WalRequest {
    change: Option<WalChange>,
    done: oneshot::Sender<Result<()>>,
}

enum WalChange {
    Append { index: u64, record: Bytes },
    Checkpoint { value: Bytes, purge_below: u64 },
}

impl WriteAheadLog {
    pub fn open(directory: &Path) -> Result<(Self, WalContents)> {
        freshet_env::durable::create_directory(directory)?;
        let (files, contents) = recover(directory).map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData => {
                error!(Damaged, "log {} is damaged: {cause}", directory.display())
            }
            _ => Error::io(directory.display(), cause),
        })?;
        let next_index = files.0.log_state().last().map_or(0, |last| last + 1);
        let (sender, requests) = mpsc::channel();
        let thread = thread::Builder::new().name("freshet-log".into());
        let directory = directory.to_owned();
        let thread = thread.spawn(move || write_groups(&directory, files, &requests));
        let writer = Some((sender, thread.map_err(failure)?));
        Ok((Self { next_index, writer }, contents))
    }

    pub fn next_index(&self) -> u64 {
        self.next_index
    }

    pub fn append(&mut self, record: Bytes) -> PendingSync {
        let index = self.next_index;
        self.next_index += 1;
        self.request(Some(WalChange::Append { index, record }))
    }

    /// Replaces the stored checkpoint, then purges the records below an index.
    pub fn checkpoint(&self, value: Bytes, purge_below: u64) -> PendingSync {
        self.request(Some(WalChange::Checkpoint { value, purge_below }))
    }

    pub fn sync(&self) -> PendingSync {
        self.request(None)
    }

    fn request(&self, change: Option<WalChange>) -> PendingSync {
        let (done, synced) = oneshot::channel();
        if let Some((requests, _)) = &self.writer {
            // If the thread has panicked, `done` is dropped and `PendingSync` reports an error.
            let _ = requests.send(WalRequest { change, done });
        }
        PendingSync(synced)
    }
}

/// Waits for the writer thread, so that the directory can be opened again at once.
impl Drop for WriteAheadLog {
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.writer.take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}

impl PendingSync {
    pub async fn wait(self) -> Result<()> {
        self.0.await.unwrap_or_else(stopped)
    }

    pub fn wait_blocking(self) -> Result<()> {
        self.0.blocking_recv().unwrap_or_else(stopped)
    }
}

fn stopped(_: oneshot::error::RecvError) -> Result<()> {
    Err(failure("stopped after an earlier failure"))
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::io("the backend's log", cause)
}

fn config(directory: &Path) -> io::Result<Config> {
    let directory = directory.to_str();
    let mut config = Config::new(directory.ok_or(io::ErrorKind::InvalidFilename)?);
    config.wal.chunk_max_size = Some(CHUNK_BYTES);
    config.wal.read_buffer_size = Some(READ_BUFFER_BYTES);
    config.wal.flush_batch_wait = Some(Duration::ZERO);
    config.log_cache_capacity = Some(CHUNK_BYTES);
    Ok(config)
}

fn recover(directory: &Path) -> io::Result<(WalFiles, WalContents)> {
    let (store, mark) = log_file::open::<WalTypes>(config(directory)?)?;
    let records = store.read(0, u64::MAX);
    let records = records.map(|record| record.map(|(index, record)| (index, record.0)));
    let contents = WalContents {
        checkpoint: store.log_state().user_data.clone().map(|value| value.0),
        records: records.collect::<io::Result<_>>()?,
    };
    Ok(((store, mark), contents))
}

fn write_groups(directory: &Path, files: WalFiles, requests: &mpsc::Receiver<WalRequest>) {
    let (mut files, mut unwritten) = (Some(files), Vec::new());
    while let Ok(first) = requests.recv() {
        let mut waiters = Vec::new();
        for request in iter::once(first).chain(requests.try_iter()) {
            unwritten.extend(request.change);
            waiters.push(request.done);
        }
        let mut write = || {
            let open = files.take().map(Ok);
            let mut open = open.unwrap_or_else(|| log_file::reopen(config(directory)?))?;
            write_group(&mut open, &unwritten)?;
            files = Some(open);
            unwritten.clear();
            io::Result::Ok(())
        };
        let outcome = write().map_err(failure);
        for waiter in waiters {
            let _ = waiter.send(outcome.clone());
        }
    }
}

fn write_group((store, mark): &mut WalFiles, changes: &[WalChange]) -> io::Result<()> {
    for change in changes {
        match change {
            WalChange::Append { index, record } => {
                store.append([(*index, WalPayload(record.clone()))])?;
            }
            WalChange::Checkpoint { value, purge_below } => {
                store.save_user_data(Some(WalPayload(value.clone())))?;
                if let Some(last) = purge_below.checked_sub(1) {
                    store.purge(last)?;
                }
            }
        }
    }
    let (callback, synced) = mpsc::sync_channel(1);
    store.flush(true, Some(callback))?;
    let end = log_file::end_of(store)?;
    synced.recv().map_err(io::Error::other)??;
    mark.advance(end)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct WalTypes;

impl raft_log::Types for WalTypes {
    type LogId = u64;
    type LogPayload = WalPayload;
    type Vote = u64;
    type Callback = mpsc::SyncSender<io::Result<()>>;
    type UserData = WalPayload;

    fn log_index(index: &u64) -> u64 {
        *index
    }

    fn payload_size(payload: &WalPayload) -> u64 {
        payload.0.len() as u64
    }
}

/// Bytes that are encoded like a `Vec<u8>`, but are cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
struct WalPayload(Bytes);

impl Encode for WalPayload {
    fn encode<W: io::Write>(&self, mut output: W) -> io::Result<usize> {
        let length = u32::try_from(self.0.len()).map_err(io::Error::other)?;
        let header_bytes = length.encode(&mut output)?;
        output.write_all(&self.0)?;
        Ok(header_bytes + self.0.len())
    }
}

impl Decode for WalPayload {
    fn decode<R: io::Read>(input: R) -> io::Result<Self> {
        Vec::decode(input).map(|bytes| Self(bytes.into()))
    }
}
