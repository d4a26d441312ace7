//! The Raft group that replicates the [`State`], and its storage.
//!
//! | Path | Holds | Synced |
//! |---|---|---|
//! | `node` | This member's id | Yes |
//! | `log/` | The vote, and the entries since shortly before the snapshot | Yes |
//! | `snapshot` | The state as of one entry | Yes |
//! | `applied/` | A recent state, in sled, which shortens start-up | No |
//!
//! The snapshot and the log always rebuild everything that was acknowledged, because the log is
//! purged only behind a synced snapshot. A commit waits for one sync of the log and for no other
//! I/O. If a synced file is damaged, the node refuses to start rather than forget a commit.

mod checkpoint;
mod log;
mod machine;
mod network;
mod records;
mod snapshot;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use freshet_common::durable::{self, Format};
use freshet_common::{Error, Result, Tso, bail, error};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, Fatal, RaftError};
use openraft::{BasicNode, ChangeMembers, Config, Raft, ReadPolicy, ServerState, SnapshotPolicy};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::task::TaskTracker;

use self::log::Log;
use self::machine::Machine;
use self::network::NoPeers;
use self::types::{NodeId, Types};
use crate::{Command, Outcome, Proposal, State};

const NODE: Format = Format {
    name: "frontend's identity",
    tag: *b"FNOD",
    version: 1,
};

const ENTRIES_PER_SNAPSHOT: u64 = 30_000;

/// This frontend's member of the metadata group. Clones share it.
#[derive(Clone)]
pub struct Meta {
    raft: Raft<Types, Machine>,
    states: watch::Receiver<Arc<State>>,
    /// Everything that has files open.
    storage: TaskTracker,
}

impl Meta {
    /// Opens a group of one, or founds it, and returns once this node leads and has applied its
    /// whole log.
    pub async fn open(directory: &Path, rpc_address: String) -> Result<Self> {
        Self::open_with(directory, rpc_address, config()).await
    }

    /// Returns once the command is synced, applied and visible to [`Self::latest`].
    ///
    /// An error of kind `OutcomeUnknown` means that the command may have taken effect, or may yet,
    /// and so does dropping the future. Any other error means that it did not.
    pub async fn propose(&self, command: Command) -> Result<Outcome> {
        if let Err(cause) = &self.raft.metrics().borrow_watched().running_state {
            return Err(unavailable(cause));
        }
        let proposal = Proposal {
            clock: Tso::from_clock(),
            command,
        };
        match self.raft.client_write(proposal).await {
            Ok(response) => response.data.expect("a proposal has an outcome"),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => {
                Err(unavailable("this frontend is not the leader"))
            }
            Err(cause) => bail!(
                OutcomeUnknown,
                "The outcome of the commit is unknown, so check before repeating it: {cause}"
            ),
        }
    }

    /// Waits until [`Self::latest`] holds every commit that was acknowledged before this call.
    pub async fn linearize(&self) -> Result<()> {
        let read = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        read.map(drop).map_err(unavailable)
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

    /// Resolves if Raft stops on a fatal error, such as a disk failure. The process should then
    /// exit. It never resolves because of [`Self::shutdown`].
    pub async fn failed(&self) -> Error {
        // Unlike the full metrics, these do not change with every commit.
        let mut role = self.raft.server_metrics();
        while role.changed().await.is_ok() {}
        match self.failure().await {
            Some(failure) => failure,
            None => std::future::pending().await,
        }
    }

    /// Stops Raft and closes its files. Returns the fatal error, if one had stopped it already.
    pub async fn shutdown(&self) -> Result<()> {
        self.raft.shutdown().await?;
        self.storage.close();
        self.storage.wait().await;
        self.failure().await.map_or(Ok(()), Err)
    }

    async fn open_with(directory: &Path, rpc_address: String, config: Config) -> Result<Self> {
        let storage = TaskTracker::new();
        let (id, log, machine) = open_storage(directory, &storage).await?;
        let states = machine.watch();
        let config = Arc::new(config.validate().map_err(Error::internal)?);
        let raft = Raft::new(id, config, NoPeers, log, machine).await;
        let raft = raft.map_err(|cause| Error::io(directory.display(), cause))?;
        let meta = Self {
            raft,
            states,
            storage,
        };
        if let Err(cause) = meta.lead(id, BasicNode::new(rpc_address)).await {
            meta.shutdown().await?;
            return Err(cause);
        }
        Ok(meta)
    }

    async fn lead(&self, id: NodeId, node: BasicNode) -> Result<()> {
        let raft = &self.raft;
        let members = BTreeMap::from([(id, node)]);
        let known = raft.with_raft_state(|state| state.membership_state.effective().clone());
        let known = known.await.map_err(unavailable)?;
        if known.log_id().is_none() {
            raft.initialize(members.clone())
                .await
                .map_err(unavailable)?;
        } else if known.voter_ids().eq([id]) {
            raft.trigger().elect(false).await.map_err(unavailable)?;
        } else {
            bail!(Damaged, "the metadata log does not belong to frontend {id}");
        }
        let wait = raft.wait(None);
        wait.state(ServerState::Leader, "start")
            .await
            .map_err(unavailable)?;
        self.linearize().await?;
        if known
            .get_node(&id)
            .is_some_and(|known| *known != members[&id])
        {
            let moved = raft.change_membership(ChangeMembers::SetNodes(members), true);
            moved.await.map_err(unavailable)?;
        }
        Ok(())
    }

    async fn failure(&self) -> Option<Error> {
        match self.raft.with_raft_state(|_| ()).await {
            Ok(()) | Err(Fatal::Stopped) => None,
            Err(Fatal::Panicked) => Some(Error::internal("the metadata group panicked")),
            Err(Fatal::StorageError(cause)) => Some(Error::io("metadata storage", cause)),
        }
    }
}

fn config() -> Config {
    Config {
        cluster_name: "freshet".into(),
        // In milliseconds. The heartbeat interval is also the time limit of an append.
        heartbeat_interval: 250,
        election_timeout_min: 750,
        election_timeout_max: 1_250,
        install_snapshot_timeout: 60_000,
        enable_pre_vote: Some(true),
        // A leader that resumed its term would not know what it had committed, and could serve
        // stale reads.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_PER_SNAPSHOT),
        max_in_snapshot_log_to_keep: 5_000,
        ..Config::default()
    }
}

async fn open_storage(directory: &Path, storage: &TaskTracker) -> Result<(NodeId, Log, Machine)> {
    let (directory, storage) = (directory.to_owned(), storage.clone());
    let open = move || {
        durable::create_directory(&directory)?;
        // First, because its lock keeps other processes away from the rest.
        let log = Log::open(&directory.join("log"), &storage)?;
        let id = node_id(&directory.join("node"), &log)?;
        let machine = Machine::open(&directory, &log.extent(), &storage)?;
        Ok((id, log, machine))
    };
    spawn_blocking(open).await?
}

fn node_id(path: &Path, log: &Log) -> Result<NodeId> {
    if let Some(id) = NODE.load(path)? {
        return Ok(id);
    }
    if log.extent().last_log_id.is_some() {
        bail!(Damaged, "{}: the {} is missing", path.display(), NODE.name);
    }
    let id = rand::random();
    NODE.save(path, &id)?;
    Ok(id)
}

fn unavailable(cause: impl Display) -> Error {
    error!(
        Unavailable,
        "The cluster's metadata is unavailable: {cause}"
    )
}
