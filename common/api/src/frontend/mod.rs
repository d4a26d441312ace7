//! What a backend asks of a frontend: to join the cluster and to be told of commits.

mod feed;
mod placement;

use std::collections::BTreeSet;

use async_trait::async_trait;
use freshet_types::partition::Tuple;
use freshet_types::{BackendId, ClusterId, ClusterVersion, Result, TableId, TabletId, Tso};
use serde::{Deserialize, Serialize};

pub use feed::{Feed, FeedBatch, FeedEntry, Holding, TabletCommit};
pub use placement::{Destination, Homes, Layout};

/// A frontend, in this process or behind gRPC.
#[async_trait]
pub trait Frontend: Send + Sync {
    /// Adds a backend to the cluster, or updates its addresses. One from another cluster is
    /// refused with [`freshet_types::ErrorKind::AccessDenied`].
    async fn register(&self, registration: Registration) -> Result<ClusterId>;

    /// Every entry for `backend` with a TSO above `after`, in order, and new ones as they commit.
    /// It is [`freshet_types::ErrorKind::Damaged`] to ask for entries that the backend called durable.
    async fn follow(&self, backend: BackendId, after: Tso) -> Result<Feed>;

    async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<HeartbeatReply>;

    /// Where a tablet's replicas are, at or after the TSO `seen`. `None` if it has been dropped.
    async fn locate(&self, tablet: TabletId, seen: Tso) -> Result<Option<Location>>;

    /// The partitions of a table that hold any of these tuples, once AUTO PARTITION has made what it
    /// can.
    async fn partitions_for(&self, table: TableId, tuples: &BTreeSet<Tuple>) -> Result<Layout>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub version: Tso,
    /// Every backend with a replica, be it joining or leaving. Live ones come first.
    pub backends: Vec<(BackendId, BackendAddress)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub backend: BackendId,
    /// The cluster that the data directory belongs to, once it has joined one.
    pub cluster: Option<ClusterId>,
    pub address: BackendAddress,
    /// The highest that the backend supports.
    pub version: ClusterVersion,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendAddress {
    pub host: String,
    pub rpc_port: u16,
    pub http_port: u16,
}

impl BackendAddress {
    /// `HOST:PORT`, as operators name a backend and as its callers reach it.
    pub fn rpc(&self) -> String {
        format!("{}:{}", self.host, self.rpc_port)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    pub backend: BackendId,
    /// After a crash the backend will need no entry at or below this, so they can be forgotten.
    pub durable_through: Tso,
    /// The highest that the backend supports.
    pub version: ClusterVersion,
    /// Asks to purge the oldest thing in the recycle bin that takes room on this backend.
    pub needs_room: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeartbeatReply {
    /// No reader has, or will take, a snapshot older than this. Each tablet must keep its last
    /// version at or below it, and every later one.
    pub oldest_snapshot: Tso,
    /// The commit that purged something for `needs_room`, and the tablets that it dropped.
    pub purged: Option<(Tso, Vec<TabletId>)>,
}
