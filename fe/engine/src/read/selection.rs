//! The partitions and tablets that a table reference selects with PARTITION and TABLET clauses.

use std::sync::Arc;

use freshet_meta::{MetaState, Table};
use freshet_types::partition::{Partition, Partitions};
use freshet_types::{Result, TabletId, Tso, bail};

pub struct TableSelection {
    pub table: Arc<Table>,
    pub partitions: Partitions,
    pub tablets: Option<Vec<TabletId>>,
    /// Whether the reference has no PARTITION clause.
    pub is_whole: bool,
}

impl TableSelection {
    pub fn new(
        table: &Arc<Table>,
        names: Option<&[String]>,
        tablets: Option<&[u64]>,
    ) -> Result<Self> {
        let partitions = table.select_partitions(names)?;
        let tablets = tablets.map(|ids| ids.iter().copied().map(TabletId).collect::<Vec<_>>());
        for id in tablets.iter().flatten() {
            if !partitions
                .iter()
                .any(|partition| partition.tablets.contains(id))
            {
                bail!(Invalid, "Unknown tablet {id} in table '{}'", table.name);
            }
        }
        Ok(Self {
            table: table.clone(),
            partitions,
            tablets,
            is_whole: names.is_none(),
        })
    }

    /// Returns the same selection in `state`, extended with the overlapping partitions that were
    /// removed after `after`. In those, a selected tablet stands for the tablet of the same bucket.
    pub fn with_history(&self, state: &MetaState, after: Tso) -> Result<Self> {
        let retired = state
            .retired_partitions(self.table.id)
            .filter(|it| it.at > after);
        let live = state.table(self.table.id)?.partitions.iter();
        let mut partitions: Vec<_> = live
            .chain(retired.map(|it| &it.partition))
            .cloned()
            .collect();
        let overlapped = |partition: &Arc<Partition>| {
            let bounds = partition.bounds.clone();
            self.partitions
                .iter()
                .filter(move |own| own.bounds.overlaps(&bounds))
        };
        partitions.retain(|partition| self.is_whole || overlapped(partition).next().is_some());
        let tablets = self.tablets.as_ref().map(|wanted| {
            let pairs = partitions.iter().flat_map(|partition| {
                overlapped(partition).flat_map(|own| own.tablets.iter().zip(&partition.tablets))
            });
            pairs
                .filter(|(own, _)| wanted.contains(own))
                .map(|(_, id)| *id)
                .collect()
        });
        Ok(Self {
            table: self.table.clone(),
            partitions: partitions.into(),
            tablets,
            is_whole: self.is_whole,
        })
    }
}
