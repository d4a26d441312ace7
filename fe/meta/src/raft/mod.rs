//! The openraft adapter: the log, the state machine adapter, snapshots and the network.
//!
//! openraft elects the leader and replicates the log. This module gives it storage and a way to
//! reach its peers, and hands each committed entry to [`crate::state`]. [`combiner`] decides which
//! commits share an entry, and [`schedule`] when to take a snapshot. [`crate::group`] starts it and
//! is its only caller.
//!
//! | Path | Holds | Synced | Module |
//! |---|---|---|---|
//! | `node` | This member's id, and its cluster's | Yes | [`identity`] |
//! | `log/` | The vote, and the entries since shortly before the snapshot | Yes | [`log`] |
//! | `log.synced` | How far the log is synced | Soon after | [`log`] |
//! | `snapshot` | The state as of one entry | Yes | [`snapshot`] |
//! | `applied/` | A recent state, in sled, which shortens start-up | No | [`checkpoint`] |
//!
//! The snapshot and the log can always rebuild everything that was acknowledged, because the log is
//! purged only up to a synced snapshot. A commit waits for one sync of the log and for no other
//! disk I/O. A write that a crash tore after the synced mark is dropped. If anything synced is
//! damaged, the node refuses to start rather than forget a commit.

mod checkpoint;
mod combiner;
mod identity;
mod log;
mod network;
mod records;
mod schedule;
mod snapshot;
mod state_machine;
#[cfg(test)]
mod tests;
mod types;

use std::path::Path;

use freshet_env::durable;

use freshet_types::Result;
use openraft::{Config, SnapshotPolicy};
use tokio::task::spawn_blocking;
use tokio_util::task::TaskTracker;

pub(crate) use self::checkpoint::CheckpointFlusher;
pub(crate) use self::combiner::CommitCombiner;
pub(crate) use self::identity::{IdentityFile, MemberIdentity};
use self::log::MetaLog;
pub(crate) use self::network::{PeerNetwork, RaftMessage, RaftTransport};
pub(crate) use self::schedule::SnapshotSchedule;
pub(crate) use self::snapshot::RaftSnapshot;
pub(crate) use self::state_machine::MetaStateMachine;
pub(crate) use self::types::{AppliedPosition, GroupMembership, MetaRaftTypes, NodeId, Vote};

pub(crate) fn raft_config() -> Config {
    Config {
        cluster_name: "freshet".into(),
        // Times are in milliseconds. A follower starts an election once it has not heard the leader
        // for the longest election timeout plus a random one: 1.35 to 1.7 seconds.
        heartbeat_interval: 200,
        election_timeout_min: 500,
        election_timeout_max: 850,
        backoff: "100ms 100ms 100ms".into(),
        install_snapshot_timeout: 60_000,
        enable_pre_vote: Some(true),
        // A leader that resumed its term would not know what it had committed, and could serve
        // stale reads.
        enable_leader_restore: Some(false),
        // A frontend that starts from an old copy of its directory is sent the entries that it
        // lost. Until then it votes with too short a log, so it should get them as soon as
        // possible.
        allow_log_reversion: Some(true),
        // `SnapshotSchedule` asks for the snapshots.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 5_000,
        ..Config::default()
    }
}

/// Opens or creates a member's files. They are closed again once `tasks` has finished.
pub(crate) async fn open_storage(
    directory: &Path,
    tasks: &TaskTracker,
) -> Result<(IdentityFile, MetaLog, MetaStateMachine)> {
    let (directory, tasks) = (directory.to_owned(), tasks.clone());
    let open = move || {
        durable::create_directory(&directory)?;
        // The log is opened first, because its lock keeps other processes away from the rest.
        let log = MetaLog::open(&directory.join("log"), &tasks)?;
        let extent = log.extent();
        let identity = IdentityFile::open(&directory.join("node"), extent.last_log_id.is_some())?;
        let machine = MetaStateMachine::open(&directory, identity.get().id, &extent, &tasks)?;
        Ok((identity, log, machine))
    };
    spawn_blocking(open).await?
}
