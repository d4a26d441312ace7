//! Creating and replacing partitions. [`crate::state::binlog`] handles those that leave a table.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_env::settings::ClientLimits;
use freshet_types::partition::{Partition, PartitionBounds};
use freshet_types::{ClusterVersion, Result, TableId, Tso, bail, error};
use itertools::Itertools;

use crate::state::MetaState;
use crate::state::catalog::{NewPartition, Table, TabletEntry};

impl MetaState {
    pub(super) fn create_partition(
        &mut self,
        table: TableId,
        new: &NewPartition,
        name: &str,
    ) -> Result<Arc<Partition>> {
        for (id, replicas) in &new.tablets {
            if let Some(gone) = replicas.iter().find(|r| self.backend(r.backend).is_none()) {
                bail!(
                    Unavailable,
                    "Backend {} was removed during the statement",
                    gone.backend
                );
            }
            let tablet = TabletEntry {
                table,
                replicas: replicas.clone(),
                moving: None,
                leaving: Vec::new(),
                version: Tso::ZERO,
                purged_through: Tso::ZERO,
                last_delete: None,
                created: (self.cluster_version() >= ClusterVersion::V2).then(|| self.last_tso()),
                removed: None,
                revision: 0,
            };
            self.tablets.insert(*id, tablet);
        }
        Ok(Arc::new(Partition {
            id: new.id,
            name: name.to_owned(),
            bounds: new.bounds.clone(),
            tablets: new.tablets.iter().map(|(id, _)| *id).collect(),
        }))
    }

    /// Puts a new partition in the place of the one with the same bounds, and returns the old one.
    pub(super) fn replace_partition(
        &mut self,
        id: TableId,
        new: &NewPartition,
    ) -> Result<Arc<Partition>> {
        let partitions = &self.table(id)?.partitions;
        let position = partitions
            .binary_search_by(|partition| partition.bounds.cmp(&new.bounds))
            .map_err(|_| error!(UnknownPartition, "Partition '{}' was dropped", new.name))?;
        let old = partitions[position].clone();
        let partition = self.create_partition(id, new, &old.name)?;
        self.table_mut(id)?.partitions[position] = partition;
        Ok(old)
    }
}

/// Sorts a table's partitions, and checks that no two share a name or a value.
pub(super) fn arrange_partitions(table: &mut Table) -> Result<()> {
    if table.partitions.len() > ClientLimits::PARTITIONS_CEILING {
        bail!(
            LimitExceeded,
            "Table '{}' would have more than the limit of {} partitions",
            table.name,
            ClientLimits::PARTITIONS_CEILING
        );
    }
    let names = table.partitions.iter().map(|partition| &partition.name);
    if let Some(name) = names.duplicates_by(|name| name.to_ascii_lowercase()).next() {
        bail!(
            DuplicatePartition,
            "Duplicate partition name '{name}': it already exists"
        );
    }
    table.partitions.sort_by(|a, b| a.bounds.cmp(&b.bounds));
    let mut owners = BTreeMap::new();
    let mut below = None;
    for partition in &table.partitions {
        let overlapped = match &partition.bounds {
            PartitionBounds::All => None,
            PartitionBounds::Range { low, high } => {
                let below = below.replace((high, &partition.name));
                below.filter(|(end, _)| *end > low).map(|(_, name)| name)
            }
            PartitionBounds::List(tuples) => {
                let mut tuples = tuples.iter();
                tuples.find_map(|tuple| owners.insert(tuple, &partition.name))
            }
        };
        if let Some(other) = overlapped {
            bail!(
                DuplicatePartition,
                "Partitions '{other}' and '{}' overlap",
                partition.name
            );
        }
    }
    Ok(())
}
