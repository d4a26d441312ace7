//! Tells a writer which replicas each tablet's rows must be sent to.

use std::sync::Arc;

use freshet_api::frontend::{PartitionLayout, ReplicaSet, TabletDestination};
use freshet_meta::{MetaState, TabletEntry};
use freshet_types::partition::Partition;

pub fn write_layout(state: &MetaState, partitions: Vec<Arc<Partition>>) -> PartitionLayout {
    let tablets = partitions.iter().flat_map(|one| state.tablets_of(one));
    let addresses = state.backends().map(|(id, one)| (id, one.address.rpc()));
    PartitionLayout {
        tablets: tablets
            .map(|(id, one)| (id, write_destination(one)))
            .collect(),
        addresses: addresses.collect(),
        partitions,
    }
}

pub fn write_destination(tablet: &TabletEntry) -> TabletDestination {
    let next = tablet.next_replicas().filter(|_| tablet.moving.is_some());
    TabletDestination {
        replica_set: ReplicaSet {
            present: tablet.replicas.iter().map(|r| r.backend).collect(),
            next: next.map(|replica| replica.backend).collect(),
        },
        replicas: tablet.receiving_replicas().collect(),
    }
}
