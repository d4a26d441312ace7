//! Decides when to take a Raft snapshot.
//!
//! A snapshot writes the whole state, so one is taken only once the log has grown by as much as the
//! last one was large. Snapshots then add no more than a constant factor to what each commit
//! writes, however much the state holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use openraft::Raft;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use tokio::time::sleep;

use super::log::MetaLog;
use super::state_machine::MetaStateMachine;
use super::types::MetaRaftTypes;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// This much log is worth a snapshot however few its entries are.
const LOG_BYTES_MAX: u64 = 64 << 20;

pub(crate) struct SnapshotSchedule {
    logged_bytes: Arc<AtomicU64>,
    snapshot_bytes: Arc<AtomicU64>,
    entries_per_snapshot: u64,
}

impl SnapshotSchedule {
    pub fn new(log: &MetaLog, machine: &MetaStateMachine, entries_per_snapshot: u64) -> Self {
        Self {
            logged_bytes: Arc::clone(&log.logged_bytes),
            snapshot_bytes: machine.snapshot_bytes(),
            entries_per_snapshot,
        }
    }

    /// Runs until Raft stops.
    pub async fn run(self, raft: Raft<MetaRaftTypes, MetaStateMachine>) {
        let mut role = raft.server_metrics();
        tokio::select! {
            () = async { while role.changed().await.is_ok() {} } => {}
            _ = self.keep_triggering(&raft) => {}
        }
    }

    async fn keep_triggering(
        &self,
        raft: &Raft<MetaRaftTypes, MetaStateMachine>,
    ) -> Result<(), Fatal<MetaRaftTypes>> {
        let (metrics, mut bytes_before) = (raft.metrics(), 0);
        loop {
            sleep(CHECK_INTERVAL).await;
            let [applied, saved] = {
                let metrics = metrics.borrow_watched();
                [metrics.last_applied, metrics.snapshot].map(|id| id.map_or(0, |id| id.index))
            };
            let bytes = self.logged_bytes.load(Ordering::Relaxed) - bytes_before;
            let is_large = bytes >= LOG_BYTES_MAX;
            let is_long = applied.saturating_sub(saved) >= self.entries_per_snapshot;
            if (is_large || is_long) && bytes >= self.snapshot_bytes.load(Ordering::Relaxed) {
                bytes_before += bytes;
                raft.trigger().snapshot().await?;
                // Raft keeps a fixed number of entries for slow followers, which is too many when
                // they are large.
                if is_large && saved > 0 {
                    raft.trigger().purge_log(saved).await?;
                }
            }
        }
    }
}
