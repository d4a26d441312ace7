//! The Raft group that replicates the [`State`], and its storage.
//!
//! Any frontend takes any statement. [`errands`] carries its proposals and read barriers to the
//! leader, which stamps the time ([`clocks`]) and hands out [`turns`] and [`labels`].
//! [`joining`] and [`members`] form and change the group, and [`peers`] keeps what frontends know of
//! each other outside the log.
//!
//! | Path | Holds | Synced |
//! |---|---|---|
//! | `node` | This member's id, and its cluster's | Yes |
//! | `log/` | The vote, and the entries since shortly before the snapshot | Yes |
//! | `log.synced` | How far the log is synced, which tells a torn write from damage | Soon after |
//! | `snapshot` | The state as of one entry | Yes |
//! | `applied/` | A recent state, in sled, which shortens start-up | No |
//!
//! The snapshot and the log always rebuild everything that was acknowledged, because the log is
//! purged only behind a synced snapshot. A commit waits for one sync of the log and for no other
//! I/O. If a synced file is damaged, the node refuses to start rather than forget a commit.

mod calls;
mod checkpoint;
mod clocks;
mod errands;
mod identity;
mod joining;
mod labels;
mod leases;
mod liveness;
mod log;
mod machine;
mod members;
mod network;
mod peers;
mod records;
mod running_loads;
mod service;
mod snapshot;
mod status;
#[cfg(test)]
mod tests;
mod turns;
mod types;
mod upgrade;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use freshet_env::durable;
use freshet_env::settings::Settings;
use freshet_types::{Error, Result, error};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::metrics::RaftServerMetrics;
use openraft::{Config, Raft, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::identity::IdentityFile;
pub use self::joining::{ClientPorts, Place};
pub use self::labels::LabelHold;
pub use self::leases::Snapshot;
pub use self::liveness::Liveness;
use self::log::Log;
use self::machine::Machine;
pub use self::members::Member;
use self::network::Network;
use self::peers::Peers;
pub use self::running_loads::RunningLoad;
pub use self::status::RaftStatus;
pub use self::turns::Turn;
use self::types::{Members, NodeId, Types};
use crate::State;

/// Lets a frontend that is asked to remove itself answer before it stops.
const REMOVAL_GRACE: Duration = Duration::from_secs(1);

/// This frontend's member of the metadata group. It runs until [`Self::shutdown`].
pub struct Meta {
    /// What the group hears from backends.
    pub backends: Arc<Liveness>,
    id: NodeId,
    identity: IdentityFile,
    place: Place,
    raft: Raft<Types, Machine>,
    states: watch::Receiver<Arc<State>>,
    /// Of an entry that `states` includes.
    applied_index: watch::Receiver<u64>,
    peers: Arc<Peers>,
    turns: turns::Turns,
    labels: labels::Labels,
    running_loads: running_loads::RunningLoads,
    leases: Arc<leases::Leases>,
    /// Held while the membership is being changed.
    changing: Arc<tokio::sync::Mutex<()>>,
    /// What keeps this frontend from entering the group.
    awaited: Mutex<Option<String>>,
    removal: CancellationToken,
    /// Everything that must end before the files can be opened again.
    tasks: TaskTracker,
}

impl Meta {
    /// Opens this frontend's files and starts Raft. [`Self::enter`] comes next.
    pub async fn open(directory: &Path, place: Place, settings: &Settings) -> Result<Arc<Self>> {
        Self::open_with(directory, place, config(settings)).await
    }

    /// A hint, since it may be out of date by the time that it is acted on.
    pub fn is_leader(&self) -> bool {
        self.role(|role| role.state.is_leader())
    }

    /// Resolves once [`Self::is_leader`] differs from `leads`.
    pub async fn lead_changes_from(&self, leads: bool) {
        let mut role = self.raft.server_metrics();
        while self.is_leader() == leads {
            if role.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// The newest state that this node has applied.
    pub fn latest(&self) -> Arc<State> {
        self.states.borrow().clone()
    }

    /// Changes once for each batch of entries applied, and closes when Raft stops. Borrowing from
    /// it holds up commits, so clone the state out at once.
    pub fn watch(&self) -> watch::Receiver<Arc<State>> {
        let mut states = self.states.clone();
        states.mark_unchanged();
        states
    }

    /// Resolves if Raft stops on a fatal error, such as a disk failure, or if this frontend is
    /// removed. The process should then exit. It never resolves because of [`Self::shutdown`].
    pub async fn failed(&self) -> Error {
        let mut role = self.raft.server_metrics();
        let stopped = async { while role.changed().await.is_ok() {} };
        if self.removal.run_until_cancelled(stopped).await.is_none() {
            tokio::time::sleep(REMOVAL_GRACE).await;
            return members::removed();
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

    async fn open_with(directory: &Path, place: Place, config: Config) -> Result<Arc<Self>> {
        let tasks = TaskTracker::new();
        let (identity, log, machine) = open_storage(directory, &tasks).await?;
        let id = identity.get().id;
        if let Some(cluster) = identity.get().cluster {
            place.credentials.join(cluster)?;
        }
        let (states, applied_index) = machine.watch();
        let peers = Arc::new(Peers::new(place.credentials.clone()));
        let config = Arc::new(config.validate().map_err(Error::internal)?);
        let raft = Raft::new(id, config, Network(peers.clone()), log, machine).await;
        let meta = Arc::new(Self {
            backends: Arc::default(),
            id,
            identity,
            place,
            raft: raft.map_err(|cause| Error::io(directory.display(), cause))?,
            states,
            applied_index,
            peers,
            turns: Default::default(),
            labels: Default::default(),
            running_loads: Default::default(),
            leases: Arc::default(),
            changing: Arc::default(),
            awaited: Mutex::default(),
            removal: CancellationToken::new(),
            tasks,
        });
        // Raft has published its role by the time that it answers.
        let started = meta.raft.with_raft_state(|_| ()).await.map_err(unavailable);
        meta.tasks.spawn(meta.clone().tend());
        if let Err(cause) = started.and(meta.enter_if_alone().await) {
            meta.shutdown().await?;
            return Err(cause);
        }
        Ok(meta)
    }

    /// Unlike Raft's full metrics, these do not change with every commit.
    fn role<T>(&self, read: impl FnOnce(&RaftServerMetrics<Types>) -> T) -> T {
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

    /// The newest in the log, which Raft obeys even before it is committed.
    fn membership(&self) -> Arc<Members> {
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

fn config(settings: &Settings) -> Config {
    Config {
        cluster_name: "freshet".into(),
        // In milliseconds. A follower stands once it has not heard the leader for the longest
        // election timeout plus a random one: 1.35 to 1.7 seconds.
        heartbeat_interval: 200,
        election_timeout_min: 500,
        election_timeout_max: 850,
        backoff: "100ms 100ms 100ms".into(),
        install_snapshot_timeout: 60_000,
        enable_pre_vote: Some(true),
        // A leader that resumed its term would not know what it had committed, and could serve
        // stale reads.
        enable_leader_restore: Some(false),
        // A frontend that starts from an old copy of its folder is sent what it has lost. Until
        // then it votes with too short a log, so the sooner the better.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(settings.entries_per_snapshot),
        max_in_snapshot_log_to_keep: 5_000,
        ..Config::default()
    }
}

async fn open_storage(
    directory: &Path,
    tasks: &TaskTracker,
) -> Result<(IdentityFile, Log, Machine)> {
    let (directory, tasks) = (directory.to_owned(), tasks.clone());
    let open = move || {
        durable::create_directory(&directory)?;
        // First, because its lock keeps other processes away from the rest.
        let log = Log::open(&directory.join("log"), &tasks)?;
        let extent = log.extent();
        let identity = IdentityFile::open(&directory.join("node"), extent.last_log_id.is_some())?;
        let machine = Machine::open(&directory, identity.get().id, &extent, &tasks)?;
        Ok((identity, log, machine))
    };
    spawn_blocking(open).await?
}

fn unavailable(cause: impl Display) -> Error {
    error!(
        Unavailable,
        "The cluster's metadata is unavailable: {cause}"
    )
}
