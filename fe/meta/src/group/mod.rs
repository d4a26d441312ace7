//! [`MetaGroup`], the handle through which a frontend reads and changes the metadata.
//!
//! Any frontend takes any statement, but only the Raft leader can append to the log, confirm that a
//! read is current, or grant a lock. The handle hides which frontend that is. It does the work
//! itself if it leads, and otherwise asks the leader and tries again when the leader changes.
//!
//! Each module adds its own methods to the handle.
//!
//! | Module | Job |
//! |---|---|
//! | [`commit`] | Committing a transaction, under its write lock |
//! | [`snapshots`] | Taking the snapshot that a statement reads |
//! | [`read_barrier`] | Waiting until the state holds every acknowledged commit |
//! | [`leader_requests`] | Getting a proposal or a read barrier to the leader, with retries |
//! | [`leader`] | The leader's side of those requests, where a proposal enters the log |
//! | [`clock`] | The time that the leader writes into a proposal |
//! | [`loads`] | Holding a load's label, and finding the running loads of all frontends |
//! | [`joining`] | Founding a group, or joining one |
//! | [`membership`] | Adding and removing members, and handing over the leadership |
//! | [`heartbeats`] | The peer heartbeats between frontends |
//! | [`job_hosts`] | Which frontend runs which job |
//! | [`upgrade`] | Raising the cluster version |
//! | [`service`] | Answering other nodes' calls |
//! | [`status`] | Raft's position, for monitoring |

mod clock;
mod commit;
#[cfg(test)]
pub(crate) mod fixtures;
mod heartbeats;
mod job_hosts;
mod joining;
mod leader;
mod leader_requests;
mod loads;
mod membership;
mod read_barrier;
mod service;
mod snapshots;
mod status;
#[cfg(test)]
mod tests;
mod upgrade;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use freshet_env::settings::Settings;
use freshet_types::{Error, Result, error};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::metrics::RaftServerMetrics;
use openraft::{Config, Raft};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::job_hosts::JobHosts;
pub use self::joining::MemberConfig;
pub use self::membership::GroupMember;
use self::membership::removed_error;
use self::read_barrier::BarrierRounds;
pub use self::status::RaftStatus;
use crate::coordination::{BackendLiveness, HeldLabels, RunningLoads, SnapshotLeases, WriteLocks};
use crate::peers::{PeerDirectory, PeerTransport};
use crate::raft::{
    CheckpointFlusher, CommitCombiner, GroupMembership, IdentityFile, MetaRaftTypes,
    MetaStateMachine, NodeId, PeerNetwork, SnapshotSchedule, open_storage, raft_config,
};
use crate::state::MetaState;

/// How long a removed frontend keeps running, so that it can answer a request to remove itself.
const REMOVAL_GRACE: Duration = Duration::from_secs(1);

/// This frontend's member of the metadata group, and its handle on the metadata. It runs until
/// [`Self::shutdown`].
pub struct MetaGroup {
    /// When each backend was last heard from, by any frontend.
    pub backends: Arc<BackendLiveness>,
    id: NodeId,
    identity: IdentityFile,
    member_config: MemberConfig,
    raft: Raft<MetaRaftTypes, MetaStateMachine>,
    states: watch::Receiver<Arc<MetaState>>,
    /// The index of an entry that the latest of `states` includes.
    applied_index: watch::Receiver<u64>,
    peers: Arc<PeerDirectory>,
    combiner: Arc<CommitCombiner>,
    checkpoint: CheckpointFlusher,
    barrier: BarrierRounds,
    write_locks: WriteLocks,
    labels: HeldLabels,
    running_loads: Arc<RunningLoads>,
    leases: Arc<SnapshotLeases>,
    /// Whether this frontend schedules jobs, keeps up with the leader and has a trusted clock.
    is_fit_for_jobs: AtomicBool,
    /// Held while the membership is being changed.
    membership_lock: Arc<tokio::sync::Mutex<()>>,
    /// What this frontend is waiting for before it can join the group.
    waiting_for: Mutex<Option<String>>,
    /// Cancelled when this frontend learns that it was removed from the group.
    removal: CancellationToken,
    /// Everything that must end before the files can be opened again.
    tasks: TaskTracker,
}

impl MetaGroup {
    /// Opens this frontend's files and starts Raft. The caller then serves [`Self::routes`] and
    /// calls [`Self::join_group`].
    pub async fn open(
        directory: &Path,
        member_config: MemberConfig,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        Self::open_with(directory, member_config, raft_config(), settings).await
    }

    /// Whether this frontend leads. This is only a hint, since it may be out of date by the time
    /// that it is acted on.
    pub fn is_leader(&self) -> bool {
        self.role(|role| role.state.is_leader())
    }

    /// The newest state that this frontend has applied. It may be behind the leader's, unless
    /// [`Self::read_barrier`] came first.
    pub fn latest(&self) -> Arc<MetaState> {
        self.states.borrow().clone()
    }

    /// Subscribes to the state. The channel changes once for each batch of applied entries, and
    /// closes when Raft stops. Borrowing from it holds up commits, so clone the state out at once.
    pub fn watch(&self) -> watch::Receiver<Arc<MetaState>> {
        let mut states = self.states.clone();
        states.mark_unchanged();
        states
    }

    /// Brings this frontend's checkpoint up to date, so that a restart would replay none of the log.
    pub async fn flush_checkpoint(&self) {
        self.checkpoint.flush().await;
    }

    /// Resolves if Raft stops on a fatal error, such as a disk failure, or if this frontend is
    /// removed. The process should then exit. It never resolves because of [`Self::shutdown`].
    pub async fn failed(&self) -> Error {
        let mut role = self.raft.server_metrics();
        let stopped = async { while role.changed().await.is_ok() {} };
        if self.removal.run_until_cancelled(stopped).await.is_none() {
            tokio::time::sleep(REMOVAL_GRACE).await;
            return removed_error();
        }
        match self.failure().await {
            Some(failure) => failure,
            None => std::future::pending().await,
        }
    }

    /// Stops Raft and closes its files. Returns the fatal error, if one had stopped it already.
    pub async fn shutdown(&self) -> Result<()> {
        self.raft.shutdown().await?;
        self.tasks.close();
        self.tasks.wait().await;
        self.peers.forget_all();
        self.failure().await.map_or(Ok(()), Err)
    }

    async fn open_with(
        directory: &Path,
        member_config: MemberConfig,
        config: Config,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let tasks = TaskTracker::new();
        let (identity, log, machine) = open_storage(directory, &tasks).await?;
        let id = identity.get().id;
        if let Some(cluster) = identity.get().cluster {
            member_config.credentials.join(cluster)?;
        }
        let (states, applied_index) = machine.watch();
        let checkpoint = machine.checkpoint_flusher();
        let schedule = SnapshotSchedule::new(&log, &machine, settings.entries_per_snapshot);
        let peers = Arc::new(PeerDirectory::new(member_config.credentials.clone()));
        let config = Arc::new(config.validate().map_err(Error::internal)?);
        let known = peers.clone();
        let network =
            PeerNetwork(move |id: NodeId, address: &str| PeerTransport::new(&known, id, address));
        let raft = Raft::new(id, config, network, log, machine).await;
        let raft = raft.map_err(|cause| Error::io(directory.display(), cause))?;
        tasks.spawn(schedule.run(raft.clone()));
        let meta = Arc::new(Self {
            backends: Arc::default(),
            id,
            identity,
            member_config,
            combiner: Arc::new(CommitCombiner::new(raft.clone())),
            checkpoint,
            raft,
            states,
            applied_index,
            peers,
            barrier: Default::default(),
            write_locks: Default::default(),
            labels: Default::default(),
            running_loads: Default::default(),
            leases: Arc::default(),
            is_fit_for_jobs: AtomicBool::new(false),
            membership_lock: Arc::default(),
            waiting_for: Mutex::default(),
            removal: CancellationToken::new(),
            tasks,
        });
        // Wait for Raft to answer a call, since it has published its role by then.
        let started = meta.raft.with_raft_state(|_| ()).await.map_err(unavailable);
        meta.tasks.spawn(meta.clone().maintain_membership());
        if let Err(cause) = started.and(meta.join_if_alone().await) {
            meta.shutdown().await?;
            return Err(cause);
        }
        Ok(meta)
    }

    /// Reads Raft's role and membership. Unlike its full metrics, these do not change with every
    /// commit.
    fn role<T>(&self, read: impl FnOnce(&RaftServerMetrics<MetaRaftTypes>) -> T) -> T {
        read(&self.raft.server_metrics().borrow_watched())
    }

    fn leader(&self) -> Option<NodeId> {
        self.role(|role| role.current_leader)
    }

    fn is_alone(&self) -> bool {
        self.role(|role| {
            role.membership_config
                .nodes()
                .map(|(id, _)| *id)
                .eq([self.id])
        })
    }

    /// The newest membership in the log, which Raft obeys even before it is committed.
    fn membership(&self) -> Arc<GroupMembership> {
        self.role(|role| role.membership_config.clone())
    }

    async fn failure(&self) -> Option<Error> {
        match self.raft.with_raft_state(|_| ()).await {
            Ok(()) | Err(Fatal::Stopped) => None,
            Err(Fatal::Panicked) => Some(Error::internal("the metadata group panicked")),
            Err(Fatal::StorageError(cause)) => Some(Error::io("metadata storage", cause)),
        }
    }
}

fn unavailable(cause: impl Display) -> Error {
    error!(
        Unavailable,
        "The cluster's metadata is unavailable: {cause}"
    )
}
