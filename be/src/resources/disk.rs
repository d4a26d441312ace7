//! Tracks whether the disk has free space.
//!
//! New writes and copies are refused while less than a reserve is free. The reserve is for the log,
//! apply and checkpoints, which cannot refuse what has been committed. Before a write is refused,
//! the recycle bin is purged to free some space.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use freshet_types::{Error, ErrorKind, Result, bail};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

/// How long a write waits for one purge of the recycle bin.
const PURGE_WAIT: Duration = Duration::from_secs(30);

pub struct DiskSpace {
    directory: PathBuf,
    reserve_bytes: u64,
    is_full: AtomicBool,
    /// Notified when a write is waiting for free space.
    pub space_wanted: Notify,
    /// Reports after each attempt to purge the recycle bin whether it found anything.
    pub purges: watch::Sender<bool>,
}

impl DiskSpace {
    pub fn new(directory: PathBuf, reserve_bytes: usize) -> Self {
        let disk = Self {
            directory,
            reserve_bytes: reserve_bytes as u64,
            is_full: AtomicBool::new(false),
            space_wanted: Notify::new(),
            purges: watch::Sender::default(),
        };
        disk.measure();
        disk
    }

    /// Whether less than the reserve was free at the last measurement.
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    pub fn measure(&self) {
        let is_full = self.lacks_free_space(0);
        if self.is_full.swap(is_full, Ordering::Relaxed) != is_full {
            match self.check_free_space() {
                Ok(()) => tracing::info!("the disk has free space again"),
                Err(cause) => tracing::warn!("{cause}"),
            }
        }
    }

    pub fn check_free_space(&self) -> Result<()> {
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

    /// Like [`Self::check_free_space`], but fails only once the recycle bin has nothing left to
    /// purge.
    pub async fn free_up_space(&self) -> Result<()> {
        if self.is_full() {
            let mut purges = self.purges.subscribe();
            self.space_wanted.notify_one();
            while self.is_full()
                && timeout(PURGE_WAIT, purges.changed()).await.is_ok()
                && *purges.borrow_and_update()
            {}
        }
        self.check_free_space()
    }

    /// Fails unless `bytes` are free beyond the reserve. Work that can wait checks this, so that it
    /// is never what fills the disk.
    pub fn check_free_space_for(&self, bytes: u64) -> Result<()> {
        if self.lacks_free_space(bytes) {
            bail!(
                Io,
                "the disk is too full: {} lacks {bytes} bytes beyond disk_reserve_bytes",
                self.directory.display()
            );
        }
        Ok(())
    }

    /// If the file system cannot report its free space, it is assumed to have enough.
    fn lacks_free_space(&self, bytes: u64) -> bool {
        let needed = self.reserve_bytes.saturating_add(bytes);
        fs2::available_space(&self.directory).is_ok_and(|free| free < needed)
    }

    /// Whether a failure was probably caused by a full disk, and so is worth retrying.
    pub fn is_out_of_space(&self, cause: &Error) -> bool {
        // A sweep may have freed space since the failure, so the measurement from then counts too.
        let was_full = self.is_full();
        self.measure();
        cause.kind == ErrorKind::Io && (was_full || self.is_full())
    }
}
