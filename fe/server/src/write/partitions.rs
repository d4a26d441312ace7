//! The partitions that rows need, made on demand under AUTO PARTITION, and where they live.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_api::frontend::{Destination, Homes, Layout};
use freshet_client::write::PartitionFinder;
use freshet_meta::{Change, Command, Commit, Partition, State, Table, Tablet};
use freshet_types::partition::Tuple;
use freshet_types::{ErrorKind, Result, TableId};

use crate::ddl;
use crate::node::Node;

/// Each one is lost only to another statement that has changed the table's partitions.
const ATTEMPTS_MAX: usize = 100;

/// The partitions that hold any of the tuples, with a state that has them. New ones are committed
/// at once, so that concurrent writers share them.
pub async fn published_partitions(
    node: &Node,
    table: TableId,
    tuples: &BTreeSet<Tuple>,
) -> Result<(Arc<State>, Vec<Arc<Partition>>)> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        let state = node.snapshot().await?.state;
        let found = holding(state.table(table)?, tuples);
        let change = match found.is_empty() {
            true => new_partitions(node, state.table(table)?, tuples).await?,
            false => None,
        };
        let Some(change) = change else {
            return Ok((state, found));
        };
        let commit = Commit {
            changes: vec![change],
            ..Commit::default()
        };
        match node.meta.propose(Command::Commit(commit)).await {
            // Another writer was quicker, and the next round finds its partitions.
            Err(error)
                if error.kind == ErrorKind::DuplicatePartition && attempts < ATTEMPTS_MAX => {}
            Err(error) => return Err(error),
            Ok(_) => {}
        }
    }
}

/// The change that gives each tuple a partition, if AUTO PARTITION can.
pub async fn new_partitions(
    node: &Node,
    table: &Table,
    tuples: &BTreeSet<Tuple>,
) -> Result<Option<Change>> {
    let Some(missing) = ddl::automatic_partitions(table, tuples) else {
        return Ok(None);
    };
    node.check_partition_count(&table.name, table.partitions.len() + missing.len())?;
    Ok(Some(Change::AddPartitions {
        table: table.id,
        partitions: node.place(&table.definition, missing).await?,
    }))
}

pub fn holding(table: &Table, tuples: &BTreeSet<Tuple>) -> Vec<Arc<Partition>> {
    let all = &table.partitions;
    let finder = PartitionFinder::new(all.iter().map(|partition| &partition.bounds));
    let found = tuples.iter().filter_map(|tuple| finder.find(tuple));
    let found: BTreeSet<_> = found.collect();
    found.into_iter().map(|index| all[index].clone()).collect()
}

pub fn layout(state: &State, partitions: Vec<Arc<Partition>>) -> Layout {
    let tablets = partitions.iter().flat_map(|one| state.tablets_of(one));
    let addresses = state.backends().map(|(id, one)| (id, one.address.rpc()));
    Layout {
        tablets: tablets.map(|(id, one)| (id, destination(one))).collect(),
        addresses: addresses.collect(),
        partitions,
    }
}

pub fn destination(tablet: &Tablet) -> Destination {
    let next = tablet.next_replicas().filter(|_| tablet.moving.is_some());
    Destination {
        homes: Homes {
            present: tablet.replicas.iter().map(|r| r.backend).collect(),
            next: next.map(|replica| replica.backend).collect(),
        },
        replicas: tablet.fed().collect(),
    }
}
