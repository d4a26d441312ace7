//! The labels of running loads, which the leader keeps in memory.
//!
//! A hold ends with its holder, so a load that is retried after a crash need not wait out the first
//! attempt's timeout. The holder asks each new leader for the label again, and may lose it in
//! between. That is safe, because a hold only spares a second load its work. The state machine
//! checks the label again at the commit.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use dashmap::mapref::entry::Entry;
use freshet_types::{DatabaseId, WriteId};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::LockGuards;

/// How long to wait for a label that is held. A load that has just ended takes a moment to release
/// its label.
const RELEASE_WAIT: Duration = Duration::from_millis(500);

const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(20);

type LabelKey = (DatabaseId, String);
/// The result of asking for a label. The error is the id of the load that has it.
pub(crate) type LabelResult<T> = Result<T, WriteId>;

#[derive(Default)]
pub(crate) struct HeldLabels(Arc<DashMap<LabelKey, WriteId>>);

/// Holds a label for a load. Until it is dropped, other loads are refused the label.
pub struct LabelHold {
    _keeper: AbortOnDropHandle<()>,
}

impl LabelHold {
    /// `keeper` is the task that holds the label, and asks each new leader for it.
    pub(crate) fn new(keeper: JoinHandle<()>) -> Self {
        Self {
            _keeper: AbortOnDropHandle::new(keeper),
        }
    }
}

struct LabelGuard(Arc<DashMap<LabelKey, WriteId>>, LabelKey);

impl Drop for LabelGuard {
    fn drop(&mut self) {
        self.0.remove(&self.1);
    }
}

impl HeldLabels {
    pub async fn take(
        &self,
        database: DatabaseId,
        label: &str,
        write: WriteId,
    ) -> LabelResult<LockGuards> {
        let key = (database, label.to_owned());
        let deadline = Instant::now() + RELEASE_WAIT;
        loop {
            let owner = match self.0.entry(key.clone()) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    entry.insert(write);
                    return Ok(vec![Box::new(LabelGuard(self.0.clone(), key))]);
                }
            };
            // The load may still hold the label itself, through a frontend that has failed.
            if owner == write {
                return Ok(LockGuards::new());
            }
            if Instant::now() >= deadline {
                return Err(owner);
            }
            sleep(RELEASE_POLL_INTERVAL).await;
        }
    }
}
