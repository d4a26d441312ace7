//! Which backends hold the replicas of a table's tablets. A frontend reads this from the catalog,
//! and a writer uses it to send rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_types::partition::{Partition, Replica};
use freshet_types::{BackendId, TabletId};
use serde::{Deserialize, Serialize};

/// Some partitions of a table, and everything that a writer needs to reach their replicas.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PartitionLayout {
    /// The partitions, sorted by their bounds.
    pub partitions: Vec<Arc<Partition>>,
    pub tablets: BTreeMap<TabletId, TabletDestination>,
    /// The RPC address of every backend.
    pub addresses: BTreeMap<BackendId, String>,
}

/// Where a tablet's rows go.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TabletDestination {
    #[serde(rename = "homes")]
    pub replica_set: ReplicaSet,
    /// The replica on each backend of the replica set.
    pub replicas: Vec<Replica>,
}

/// The backends to which a tablet's rows are sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReplicaSet {
    /// The current replicas. A write must be durable on a majority of them before it can commit.
    pub present: Vec<BackendId>,
    /// What `present` will be after the tablet's move, or empty if it is not moving.
    pub next: Vec<BackendId>,
}

impl ReplicaSet {
    /// Each backend that is current or joining, once.
    pub fn all(&self) -> impl Iterator<Item = BackendId> {
        let joining = self.next.iter().filter(|id| !self.present.contains(id));
        self.present.iter().chain(joining).copied()
    }
}
