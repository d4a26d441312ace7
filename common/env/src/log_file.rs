//! Opens a `raft-log` directory after a crash, and tells a torn tail from real damage. The
//! frontend's Raft log and the backend's write-ahead log both use it.
//!
//! Power loss can leave anything in the bytes that were written but not yet synced, and the log
//! alone cannot say which bytes those are. So a small file beside the log, the sync mark, records
//! how far the log has been synced. A bad record before the mark is damage. A bad record after it
//! is a torn write, and is truncated with all that follows.
//!
//! The mark is written after each sync of the log, so it is never ahead of the log. A commit does
//! not wait for the mark's own sync, so power loss can leave it [`MARK_SYNC_INTERVAL`] behind.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use freshet_types::ErrorKind;
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::OffsetSize;
use raft_log::{Config, Dump, DumpApi, RaftLog, Types, chunked_wal};

use crate::durable::{self, StoredFormat};

const MARK: StoredFormat = StoredFormat {
    name: "log's mark",
    tag: *b"FMRK",
    version: 1,
};
const MARK_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// The file that records how far a log is known to be synced.
pub struct SyncMark {
    file: Arc<File>,
    written: mpsc::SyncSender<()>,
}

/// Opens a log, truncates any torn tail and syncs the rest. It blocks. Damage is reported as
/// [`io::ErrorKind::InvalidData`], and no file is changed then.
pub fn open<T: Types>(config: Config) -> io::Result<(RaftLog<T>, SyncMark)> {
    open_with(config, true)
}

/// Opens a log that this process closed after a failed write. Records past the sync mark may be
/// readable from the page cache and yet never reach the disk, so they are truncated.
pub fn reopen<T: Types>(config: Config) -> io::Result<(RaftLog<T>, SyncMark)> {
    open_with(config, false)
}

fn open_with<T: Types>(config: Config, keeps_unsynced: bool) -> io::Result<(RaftLog<T>, SyncMark)> {
    let config = Arc::new(config);
    let mark_path = Path::new(&config.wal.dir).with_added_extension("synced");
    truncate_torn_tail::<T>(&config, &mark_path, keeps_unsynced)?;
    let mut log = RaftLog::open(config)?;
    // A process that was killed may have left records that are readable but not synced.
    log.flush(true, None)?;
    log.wait_worker_idle()?;
    let mark = SyncMark::create(&mark_path, end_of(&mut log)?)?;
    Ok((log, mark))
}

/// The position that a sync which starts now will reach.
pub fn end_of<T: Types>(log: &mut RaftLog<T>) -> io::Result<u64> {
    Ok(log.append([])?.end().0)
}

impl SyncMark {
    /// Records that a sync has reached `end`.
    pub fn advance(&self, end: u64) -> io::Result<()> {
        self.file.write_all_at(&encode(end), 0)?;
        // If the channel is full, a sync of the mark is still to come.
        let _ = self.written.try_send(());
        Ok(())
    }

    fn create(path: &Path, end: u64) -> io::Result<Self> {
        durable::replace_file(path, &encode(end)).map_err(io::Error::other)?;
        let file = Arc::new(OpenOptions::new().write(true).open(path)?);
        let (written, writes) = mpsc::sync_channel(1);
        let syncing = file.clone();
        let sync_behind = move || {
            while writes.recv().is_ok() {
                if let Err(cause) = syncing.sync_data() {
                    tracing::warn!("the {} was not synced: {cause}", MARK.name);
                }
                thread::sleep(MARK_SYNC_INTERVAL);
            }
        };
        let thread = thread::Builder::new().name("log-mark".into());
        thread.spawn(sync_behind)?;
        Ok(Self { file, written })
    }
}

/// Encodes a mark. Every mark has the same length, so that it can be overwritten in place.
fn encode(end: u64) -> Vec<u8> {
    MARK.encode(&format!("{end:020}"))
}

/// Returns zero for a mark that is missing or was itself torn: nothing is known to be synced.
fn read_mark(path: &Path) -> io::Result<u64> {
    let bytes = match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(0),
        bytes => bytes?,
    };
    match MARK.decode::<String>(&bytes) {
        Ok(digits) => Ok(digits.parse().unwrap_or(0)),
        Err(newer) if newer.kind == ErrorKind::Unsupported => Err(io::Error::other(newer)),
        Err(cause) => {
            tracing::warn!("{}: {cause}", path.display());
            Ok(0)
        }
    }
}

fn truncate_torn_tail<T: Types>(
    config: &Arc<Config>,
    mark_path: &Path,
    keeps_unsynced: bool,
) -> io::Result<()> {
    // The dump holds the directory's lock while the files are truncated.
    let records = Dump::<T>::new(config.clone())?;
    let (intact, synced) = (intact_end(&records)?, read_mark(mark_path)?);
    if intact < synced {
        let cause = format!("it was synced up to byte {synced}, but is intact only up to {intact}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    let end = if keeps_unsynced || synced == 0 {
        intact
    } else {
        synced
    };
    for entry in fs::read_dir(&config.wal.dir)? {
        let entry = entry?;
        let name = entry.file_name();
        let Ok(start) = chunked_wal::Config::parse_chunk_file_name(&name.to_string_lossy()) else {
            continue;
        };
        let kept = end.saturating_sub(start);
        if kept == 0 {
            fs::remove_file(entry.path())?;
        } else if kept < entry.metadata()?.len() {
            let shown = entry.path();
            tracing::warn!("{}: dropping a write that was torn", shown.display());
            let file = OpenOptions::new().write(true).open(entry.path())?;
            file.set_len(kept)?;
            file.sync_all()?;
        }
    }
    config.wal.sync_dir()
}

/// The position at which the unbroken run of good records ends. Each file is named after the
/// position of its first byte.
fn intact_end<T: Types>(records: &Dump<T>) -> io::Result<u64> {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    let (mut end, mut is_broken) = (None, false);
    records.write_with(|file, _, record| {
        match record {
            Ok((place, _)) => {
                is_broken |= end.is_some_and(|end| end != file.offset() + place.offset().0);
                if !is_broken {
                    end = Some(file.offset() + place.end().0);
                }
            }
            Err(cause) if matches!(cause.kind(), InvalidData | InvalidInput | UnexpectedEof) => {
                is_broken = true;
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    })?;
    Ok(end.unwrap_or(0))
}
