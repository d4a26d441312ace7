//! What a backend asks of a frontend: to join the cluster and to be told of commits.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::partition::Tuple;
use crate::schema::TableSchema;
use crate::write::Layout;
use crate::{BackendId, ClusterId, ClusterVersion, Result, TableId, TabletId, Tso, WriteId};

pub type Feed = BoxStream<'static, Result<FeedBatch>>;

/// A frontend, in this process or behind gRPC.
#[async_trait]
pub trait Frontend: Send + Sync {
    /// Adds a backend to the cluster, or updates its addresses. One from another cluster is
    /// refused with [`crate::ErrorKind::AccessDenied`].
    async fn register(&self, registration: Registration) -> Result<ClusterId>;

    /// Every entry for `backend` with a TSO above `after`, in order, and new ones as they commit.
    /// It is [`crate::ErrorKind::Damaged`] to ask for entries that the backend called durable.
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

#[derive(Clone, Debug, PartialEq)]
pub struct FeedBatch {
    pub entries: Vec<FeedEntry>,
    /// The backend has now been sent every entry at or below this TSO.
    pub through: Tso,
}

/// What one commit or DDL statement does to one backend's tablets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FeedEntry {
    pub tso: Tso,
    pub commits: Vec<TabletCommit>,
    /// Each schema that the commits bring, with their tablets. From cluster version 2 it takes the
    /// place of [`TabletCommit::schema`], which repeats it for each tablet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schemas: Vec<(Arc<TableSchema>, Vec<TabletId>)>,
    /// Replicas that must copy a peer unless they have reached a version: new ones, and those
    /// whose commits were left out of the feed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required: Vec<(TabletId, Tso)>,
    /// Snapshots older than `tso` may still read these.
    pub dropped: Vec<TabletId>,
    /// Drops every tablet but these. It stands for drops that were left out of the feed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<Vec<TabletId>>,
    /// Retention has taken these tablets' records, up to a commit. Snapshots older than `tso` may
    /// still read them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleaned: Vec<(TabletId, Tso)>,
}

impl FeedEntry {
    /// Adds a commit, and moves its schema to [`Self::schemas`].
    pub fn push_sharing_schema(&mut self, mut commit: TabletCommit) {
        if let Some(schema) = commit.schema.take() {
            match self.schemas.iter_mut().rfind(|(known, _)| *known == schema) {
                Some((_, tablets)) => tablets.push(commit.tablet),
                None => self.schemas.push((schema, vec![commit.tablet])),
            }
        }
        self.commits.push(commit);
    }

    /// Takes the commits, each with the schema that it brings.
    pub fn take_commits(&mut self) -> Vec<TabletCommit> {
        let mut commits = mem::take(&mut self.commits);
        let mut schemas = HashMap::new();
        for (schema, tablets) in &self.schemas {
            schemas.extend(tablets.iter().map(|tablet| (tablet, schema)));
        }
        for commit in &mut commits {
            if let Some(schema) = schemas.get(&commit.tablet) {
                commit.schema = Some(Arc::clone(schema));
            }
        }
        commits
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TabletCommit {
    pub tablet: TabletId,
    /// The tablet's version before this commit. At [`Tso::ZERO`], the commit creates the tablet.
    pub previous: Tso,
    /// Sent with a tablet's first commit, and with its first after each ALTER.
    pub schema: Option<Arc<TableSchema>>,
    /// In the order of the transaction's statements.
    pub writes: Vec<WriteId>,
    pub holding: Holding,
    /// From this commit on, a delete sign written at or before this TSO rejects no write. It comes
    /// with the commit, so that replicas agree whether or not they have compacted the sign away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstones_expired: Option<Tso>,
    /// The commit records the rows that it replaces or removes, whatever the schema says. That is
    /// how a Duplicate Key table's deletes are recorded, and how initial rows can be read again.
    #[serde(default)]
    pub keeps_before_images: bool,
}

/// Which replicas were known to hold a commit's writes when it was proposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    /// Every replica holds them all.
    All,
    /// This one holds some, and others may come to ask for them.
    Here,
    /// This one holds none, so no write depends on its hearing of the commit.
    Elsewhere,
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
