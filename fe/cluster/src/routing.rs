//! Tells a writer which replicas each tablet's rows must be sent to.

use std::sync::Arc;

use freshet_api::frontend::{Destination, Homes, Layout};
use freshet_meta::{Partition, State, Tablet};

pub fn write_layout(state: &State, partitions: Vec<Arc<Partition>>) -> Layout {
    let tablets = partitions.iter().flat_map(|one| state.tablets_of(one));
    let addresses = state.backends().map(|(id, one)| (id, one.address.rpc()));
    Layout {
        tablets: tablets
            .map(|(id, one)| (id, write_destination(one)))
            .collect(),
        addresses: addresses.collect(),
        partitions,
    }
}

pub fn write_destination(tablet: &Tablet) -> Destination {
    let next = tablet.next_replicas().filter(|_| tablet.moving.is_some());
    Destination {
        homes: Homes {
            present: tablet.replicas.iter().map(|r| r.backend).collect(),
            next: next.map(|replica| replica.backend).collect(),
        },
        replicas: tablet.fed().collect(),
    }
}
