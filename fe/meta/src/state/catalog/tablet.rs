//! Tablets, with their versions and their replica sets. [`crate::state::replicas`] changes the
//! sets.

use std::sync::Arc;

use freshet_types::partition::Replica;
use freshet_types::{BackendId, TableId, TabletId, Tso};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;

/// What the catalog knows of a tablet. Its rows are on the backends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TabletEntry {
    pub table: TableId,
    /// The replica set. These replicas are read, and a majority of them must have each write.
    pub replicas: Arc<[Replica]>,
    /// The change to the replica set that is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<Arc<ReplicaMove>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leaving: Vec<LeavingReplica>,
    /// The TSO of the last commit that wrote to the tablet, or zero.
    pub version: Tso,
    /// The last commit whose binlog records were purged from this tablet, or zero.
    #[serde(rename = "cleaned")]
    pub purged_through: Tso,
    /// In a Duplicate Key table, the last commit that recorded deletes here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_delete: Option<Tso>,
    /// The commit that created the tablet's partition. It is not kept before cluster version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) created: Option<Tso>,
    /// The commit that dropped or replaced the tablet's partition. The tablet takes no write after
    /// it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removed: Option<Tso>,
    /// The revision of the table whose schema the feed last sent to the replicas, or zero.
    pub(crate) revision: u64,
}

/// A change to a tablet's replica set that has begun and has not yet switched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaMove {
    pub adds: Option<Replica>,
    pub removes: Option<Replica>,
    /// The TSO at which the move began, which also identifies it.
    pub since: Tso,
    /// The tablet's version at `since`.
    pub version: Tso,
}

/// A replica that has left the replica set, and is kept until the others have saved its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeavingReplica {
    pub replica: Replica,
    pub since: Tso,
    /// The tablet's version at `since`.
    pub version: Tso,
}

impl TabletEntry {
    pub fn joining(&self) -> Option<Replica> {
        self.moving.as_ref()?.adds
    }

    /// The replicas that are sent writes and commits: the replica set, and any joining replica.
    pub fn receiving_replicas(&self) -> impl Iterator<Item = Replica> {
        self.replicas.iter().copied().chain(self.joining())
    }

    /// The replica set, with the replicas that are joining or leaving.
    pub fn all_replicas(&self) -> impl Iterator<Item = Replica> {
        let leaving = self.leaving.iter().map(|leaving| leaving.replica);
        self.receiving_replicas().chain(leaving)
    }

    /// The replica set as it will be after the move.
    pub fn next_replicas(&self) -> impl Iterator<Item = Replica> {
        let removed = self.moving.as_ref().and_then(|moving| moving.removes);
        self.receiving_replicas()
            .filter(move |replica| Some(*replica) != removed)
    }

    pub fn is_on(&self, backend: BackendId) -> bool {
        self.all_replicas().any(|r| r.backend == backend)
    }
}

impl MetaState {
    pub fn tablet(&self, id: TabletId) -> Option<&TabletEntry> {
        self.tablets.get(&id)
    }

    pub fn tablets(&self) -> impl Iterator<Item = (TabletId, &TabletEntry)> {
        self.tablets.iter().map(|(id, tablet)| (*id, tablet))
    }

    pub(crate) fn tablets_on(&self, backend: BackendId) -> impl Iterator<Item = TabletId> {
        let tablets = self.tablets();
        tablets.filter_map(move |(id, tablet)| tablet.is_on(backend).then_some(id))
    }

    /// How many replicas one of this state's tablets should have.
    pub fn replicas_wanted(&self, tablet: &TabletEntry) -> usize {
        self.tables[&tablet.table].definition.replicas
    }
}
