//! Which backends hold the replicas of a table's tablets.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_types::partition::{Partition, Replica};
use freshet_types::{BackendId, TabletId};
use serde::{Deserialize, Serialize};

/// Some partitions of a table, and all that it takes to reach their replicas.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    /// Sorted by their bounds.
    pub partitions: Vec<Arc<Partition>>,
    pub tablets: BTreeMap<TabletId, Destination>,
    /// The RPC address of every backend.
    pub addresses: BTreeMap<BackendId, String>,
}

/// Where a tablet's rows go.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Destination {
    pub homes: Homes,
    /// One on each of the homes.
    pub replicas: Vec<Replica>,
}

/// The backends that take a tablet's rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Homes {
    /// A majority of these must hold a write.
    pub present: Vec<BackendId>,
    /// What `present` will be after the tablet's move, or empty if it is not moving.
    pub next: Vec<BackendId>,
}

impl Homes {
    pub fn all(&self) -> impl Iterator<Item = BackendId> {
        let joining = self.next.iter().filter(|id| !self.present.contains(id));
        self.present.iter().chain(joining).copied()
    }
}
