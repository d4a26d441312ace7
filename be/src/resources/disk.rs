//! Whether the disk has room.
//!
//! New writes and copies are refused while less than a reserve is free. The reserve is left to
//! the log, apply and checkpoints, which cannot refuse what has been committed. Before a write is
//! refused, the recycle bin is given the chance to make room.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use freshet_types::{Error, ErrorKind, Result, bail};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

/// How long a write waits for one purge of the recycle bin.
const PURGE_WAIT: Duration = Duration::from_secs(30);

pub struct Disk {
    directory: PathBuf,
    reserve_bytes: u64,
    is_full: AtomicBool,
    /// A write is waiting for room.
    pub room_wanted: Notify,
    /// Whether each attempt to purge the recycle bin found something.
    pub purges: watch::Sender<bool>,
}

impl Disk {
    pub fn new(directory: PathBuf, reserve_bytes: usize) -> Self {
        let disk = Self {
            directory,
            reserve_bytes: reserve_bytes as u64,
            is_full: AtomicBool::new(false),
            room_wanted: Notify::new(),
            purges: watch::Sender::default(),
        };
        disk.measure();
        disk
    }

    /// As of the last measurement.
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    pub fn measure(&self) {
        let is_full = self.lacks(0);
        if self.is_full.swap(is_full, Ordering::Relaxed) != is_full {
            match self.check_room() {
                Ok(()) => tracing::info!("the disk has room again"),
                Err(cause) => tracing::warn!("{cause}"),
            }
        }
    }

    pub fn check_room(&self) -> Result<()> {
        if self.is_full() {
            bail!(
                Io,
                "the disk is full: {} has less than disk_reserve_bytes ({}) free",
                self.directory.display(),
                self.reserve_bytes
            );
        }
        Ok(())
    }

    /// As [`Self::check_room`], but only once the recycle bin has nothing more to give up.
    pub async fn make_room(&self) -> Result<()> {
        if self.is_full() {
            let mut purges = self.purges.subscribe();
            self.room_wanted.notify_one();
            while self.is_full()
                && timeout(PURGE_WAIT, purges.changed()).await.is_ok()
                && *purges.borrow_and_update()
            {}
        }
        self.check_room()
    }

    /// For work that can wait, and so must not be what stops the writes.
    pub fn check_room_for(&self, bytes: u64) -> Result<()> {
        if self.lacks(bytes) {
            bail!(
                Io,
                "the disk is too full: {} lacks {bytes} bytes beyond disk_reserve_bytes",
                self.directory.display()
            );
        }
        Ok(())
    }

    /// A file system that cannot tell gets no protection.
    fn lacks(&self, bytes: u64) -> bool {
        let needed = self.reserve_bytes.saturating_add(bytes);
        fs2::available_space(&self.directory).is_ok_and(|free| free < needed)
    }

    /// Whether a failure is for lack of room, and so worth trying again.
    pub fn explains(&self, cause: &Error) -> bool {
        // A sweep may have made room since the failure, which was measured when it happened.
        let was_full = self.is_full();
        self.measure();
        cause.kind == ErrorKind::Io && (was_full || self.is_full())
    }
}
