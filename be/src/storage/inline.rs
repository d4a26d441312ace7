//! Paces the commits whose rows arrive in the feed.
//!
//! Such commits are small and many, so they *gather* on their tablets for a moment, and a worker
//! then applies them as a group. A reader does not wait for that: it applies them itself, or starts
//! the workers at once.
//!
//! The frontends hold inline rows in memory until a checkpoint covers them. So the rows count
//! towards an early checkpoint, and the backend says that it is not ready for more while
//! checkpoints are behind. Writers then stage their rows, and can be made to wait.

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Storage;
use crate::tablet::Tablet;

const GATHERING_TIME: Duration = Duration::from_millis(10);
/// Inline commits of this size trigger an early checkpoint. On a small node it is less.
const CHECKPOINT_BYTES: usize = 16 << 20;
/// The backend is not ready while this many times as much is waiting for a checkpoint.
const BACKLOG_CHECKPOINTS_MAX: usize = 3;

#[derive(Default)]
pub struct InlineCommits {
    /// Tablets that need a worker, and get it when the gathering ends.
    gathering: Mutex<Vec<Arc<Tablet>>>,
    gathering_began: Notify,
    /// The size of the inline commits that have been dispatched, and that no checkpoint covers.
    pub(super) unsaved_bytes: AtomicUsize,
}

impl Storage {
    /// Whether inline rows would be applied and saved without delay.
    pub fn is_ready(&self) -> bool {
        let bytes_max = BACKLOG_CHECKPOINTS_MAX * self.inline_bytes_per_checkpoint();
        self.fault.get().is_none()
            && !self.segments.disk.is_full()
            && self.stalled_count.load(Ordering::Relaxed) == 0
            && self.inline.unsaved_bytes.load(Ordering::Relaxed) < bytes_max
            && !self.staging.has_backlog()
    }

    pub async fn keep_ending_gatherings(self: &Arc<Self>) -> Infallible {
        loop {
            self.inline.gathering_began.notified().await;
            sleep(GATHERING_TIME).await;
            self.end_gathering();
        }
    }

    /// Has these tablets' workers start after a moment.
    pub(super) fn gather(&self, tablets: Vec<Arc<Tablet>>) {
        let mut gathering = self.inline.gathering.lock();
        if gathering.is_empty() && !tablets.is_empty() {
            self.inline.gathering_began.notify_one();
        }
        gathering.extend(tablets);
    }

    pub(super) fn end_gathering(self: &Arc<Self>) {
        let tablets = mem::take(&mut *self.inline.gathering.lock());
        self.start_workers(tablets);
    }

    pub(super) fn inline_bytes_per_checkpoint(&self) -> usize {
        CHECKPOINT_BYTES.min(self.quotas.committed_writes() / BACKLOG_CHECKPOINTS_MAX)
    }
}
