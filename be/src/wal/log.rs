//! The backend's one write-ahead log, with group commit.
//!
//! A thread takes every request that is waiting, appends them and syncs once. A lone writer never
//! waits for company, and writers that arrive during a sync share the next.
//!
//! A group that fails, as on a full disk, is written again ahead of the next one. Its writers are
//! told of the failure, but the log has no gap, so a checkpoint can rely on all that came before it.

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

/// Only whole chunk files are deleted, so this much purged log may stay on disk.
const CHUNK_BYTES: usize = 16 << 20;
const READ_BUFFER_BYTES: usize = 1 << 20;

type Files = (RaftLog<Types>, SyncMark);

pub struct Log {
    next_index: u64,
    /// `None` only while dropping.
    writer: Option<(mpsc::Sender<Request>, JoinHandle<()>)>,
}

/// What a log held when it was opened.
pub struct Contents {
    pub checkpoint: Option<Bytes>,
    pub records: Vec<(u64, Bytes)>,
}

/// Resolves once a request, and every one before it, is durable.
pub struct Synced(oneshot::Receiver<Result<()>>);

struct Request {
    change: Option<Change>,
    done: oneshot::Sender<Result<()>>,
}

enum Change {
    Append { index: u64, record: Bytes },
    Checkpoint { value: Bytes, purge_below: u64 },
}

impl Log {
    pub fn open(directory: &Path) -> Result<(Self, Contents)> {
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

    pub fn append(&mut self, record: Bytes) -> Synced {
        let index = self.next_index;
        self.next_index += 1;
        self.request(Some(Change::Append { index, record }))
    }

    /// Replaces the checkpoint value, then forgets the records below an index.
    pub fn checkpoint(&self, value: Bytes, purge_below: u64) -> Synced {
        self.request(Some(Change::Checkpoint { value, purge_below }))
    }

    pub fn sync(&self) -> Synced {
        self.request(None)
    }

    fn request(&self, change: Option<Change>) -> Synced {
        let (done, synced) = oneshot::channel();
        if let Some((requests, _)) = &self.writer {
            // If the thread has panicked, `done` is dropped, which `Synced` reports.
            let _ = requests.send(Request { change, done });
        }
        Synced(synced)
    }
}

/// Waits for the thread, so that the directory can be opened again at once.
impl Drop for Log {
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.writer.take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}

impl Synced {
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

fn recover(directory: &Path) -> io::Result<(Files, Contents)> {
    let (store, mark) = log_file::open::<Types>(config(directory)?)?;
    let records = store.read(0, u64::MAX);
    let records = records.map(|record| record.map(|(index, record)| (index, record.0)));
    let contents = Contents {
        checkpoint: store.log_state().user_data.clone().map(|value| value.0),
        records: records.collect::<io::Result<_>>()?,
    };
    Ok(((store, mark), contents))
}

fn write_groups(directory: &Path, files: Files, requests: &mpsc::Receiver<Request>) {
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

fn write_group((store, mark): &mut Files, changes: &[Change]) -> io::Result<()> {
    for change in changes {
        match change {
            Change::Append { index, record } => {
                store.append([(*index, Payload(record.clone()))])?;
            }
            Change::Checkpoint { value, purge_below } => {
                store.save_user_data(Some(Payload(value.clone())))?;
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
struct Types;

impl raft_log::Types for Types {
    type LogId = u64;
    type LogPayload = Payload;
    type Vote = u64;
    type Callback = mpsc::SyncSender<io::Result<()>>;
    type UserData = Payload;

    fn log_index(index: &u64) -> u64 {
        *index
    }

    fn payload_size(payload: &Payload) -> u64 {
        payload.0.len() as u64
    }
}

/// Encoded as a `Vec<u8>` is, but cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Payload(Bytes);

impl Encode for Payload {
    fn encode<W: io::Write>(&self, mut output: W) -> io::Result<usize> {
        let length = u32::try_from(self.0.len()).map_err(io::Error::other)?;
        let header_bytes = length.encode(&mut output)?;
        output.write_all(&self.0)?;
        Ok(header_bytes + self.0.len())
    }
}

impl Decode for Payload {
    fn decode<R: io::Read>(input: R) -> io::Result<Self> {
        Vec::decode(input).map(|bytes| Self(bytes.into()))
    }
}
