//! A table's partitions, and the latest commit in each.

use std::sync::Arc;

use freshet_types::partition::{Partition, PartitionBounds, Replica};
use freshet_types::{PartitionId, TabletId, Tso};
use serde::{Deserialize, Serialize};

use super::tablet::TabletEntry;
use crate::state::MetaState;

/// A partition that a catalog change creates, with the replicas chosen for each of its tablets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewPartition {
    pub id: PartitionId,
    pub name: String,
    pub bounds: PartitionBounds,
    pub tablets: Vec<(TabletId, Arc<[Replica]>)>,
}

impl MetaState {
    /// The tablets of one of this state's partitions, in order of bucket.
    pub fn tablets_of(
        &self,
        partition: &Partition,
    ) -> impl Iterator<Item = (TabletId, &TabletEntry)> {
        partition.tablets.iter().map(|id| (*id, &self.tablets[id]))
    }

    /// The TSO of the last commit that wrote to a partition.
    pub fn last_write(&self, partition: &Partition) -> Option<Tso> {
        let versions = self.tablets_of(partition).map(|(_, tablet)| tablet.version);
        versions.max().filter(|version| *version != Tso::ZERO)
    }

    /// Whether a partition had been created by `tso`, which must not be before cluster version 2.
    pub(crate) fn was_created_by(&self, partition: &Partition, tso: Tso) -> bool {
        self.tablets[&partition.tablets[0]].created <= Some(tso)
    }

    /// A partition's head: the TSO of the last commit that wrote to it, or of the one that removed
    /// it.
    pub fn head(&self, partition: &Partition) -> Option<Tso> {
        let removed = self.tablets[&partition.tablets[0]].removed;
        removed.or_else(|| self.last_write(partition))
    }
}
