//! The partitions that a table with row binlog has dropped or replaced.
//!
//! Removing a partition deletes its rows but writes no record, so it takes the same time at any
//! size. The partition is *retired* instead: its tablets are kept as they were, and a read of the
//! binlog takes their rows as deletes in the commit that removed it. The tablets are dropped once
//! retention has passed that commit and no stream needs them.
//!
//! A stream has an offset in a retired partition exactly until it has consumed the removal.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_types::partition::Partition;
use freshet_types::schema::BinlogRecording;
use freshet_types::{ClusterVersion, PartitionId, Result, TableId, TabletId, Tso, bail};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;
use crate::state::catalog::{NewPartition, Table, TabletEntry};
use crate::state::streams::{Stream, StreamPosition};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetiredPartition {
    pub partition: Arc<Partition>,
    /// The commit that removed the partition.
    pub at: Tso,
    /// The deletes of its rows get the LSNs after this one, [`Self::LSNS_PER_TABLET`] for each
    /// tablet.
    pub after_lsn: i64,
    /// The partition that replaced this one, if the same commit also wrote to the replacement.
    pub overwritten_by: Option<PartitionId>,
}

impl RetiredPartition {
    pub const LSNS_PER_TABLET: i64 = 1 << 32;

    /// How many LSNs a transaction sets aside for removing a partition.
    pub fn lsn_count(partition: &Partition) -> i64 {
        partition.tablets.len() as i64 * Self::LSNS_PER_TABLET
    }
}

impl MetaState {
    /// Whether the rows of this table's removed partitions appear in its binlog as deletes.
    pub fn records_removals(&self, table: &Table) -> bool {
        self.cluster_version() >= ClusterVersion::V2
            && table.schema().recording != BinlogRecording::Off
    }

    pub fn retired_partitions(
        &self,
        table: TableId,
    ) -> impl Iterator<Item = &Arc<RetiredPartition>> {
        let keys = (table, PartitionId(0))..=(table, PartitionId(u64::MAX));
        self.retired.range(keys).map(|(_, retired)| retired)
    }

    pub fn retired_partition(
        &self,
        table: TableId,
        id: PartitionId,
    ) -> Option<&Arc<RetiredPartition>> {
        self.retired.get(&(table, id))
    }

    /// The partitions that make up a table's binlog: its current ones, and then its retired ones.
    pub fn binlog_partitions<'a>(
        &'a self,
        table: &'a Table,
    ) -> impl Iterator<Item = &'a Arc<Partition>> {
        let retired = self.retired_partitions(table.id).map(|it| &it.partition);
        table.partitions.iter().chain(retired)
    }

    /// The tablets of a table, including those of its retired partitions. The table must come from
    /// this state.
    pub fn tablets_of_table<'a>(
        &'a self,
        table: &'a Table,
    ) -> impl Iterator<Item = (TabletId, &'a TabletEntry)> {
        self.binlog_partitions(table)
            .flat_map(|it| self.tablets_of(it))
    }

    /// The retired partitions whose removal a stream has yet to consume.
    pub fn unconsumed_retired_partitions(
        &self,
        stream: &Stream,
    ) -> impl Iterator<Item = &Arc<RetiredPartition>> {
        let behind = self.backlog_index.behind(stream.id);
        behind.filter_map(|id| self.retired_partition(stream.table, id))
    }

    /// Whether a stream's next batches have anything to read in a retired partition.
    pub fn needs_retired(&self, stream: &Stream, retired: &RetiredPartition) -> bool {
        let offset = self.offsets.get(&(stream.id, retired.partition.id));
        offset.is_some_and(|offset| match offset.position {
            _ if offset.delivered.is_some() => true,
            StreamPosition::InitialRowsPending => false,
            position => {
                stream.sees_removed_rows() || position.tso() < self.last_write(&retired.partition)
            }
        })
    }

    /// The partitions that were retired up to `through` and that no stream needs.
    pub fn unneeded_retired_partitions(
        &self,
        table: TableId,
        through: Tso,
    ) -> Vec<Arc<RetiredPartition>> {
        let streams: Vec<_> = self.non_stale_streams_on(table).collect();
        let old = self
            .retired_partitions(table)
            .filter(|retired| retired.at <= through);
        let unneeded =
            old.filter(|it| !streams.iter().any(|stream| self.needs_retired(stream, it)));
        unneeded.cloned().collect()
    }

    /// Retires a partition that has just left its table, if its rows must be read as deletes. The
    /// caller must then call [`Self::release_tablets`].
    pub(crate) fn remove_partition(
        &mut self,
        table: TableId,
        partition: &Arc<Partition>,
        after_lsn: Option<i64>,
    ) -> Result<()> {
        let at = self.last_tso();
        for id in &partition.tablets {
            self.tablets[id].removed = Some(at);
        }
        if self.cluster_version() >= ClusterVersion::V2 {
            self.table_mut(table)?.last_removal = Some(at);
        }
        if !self.records_removals(self.table(table)?) || self.last_write(partition).is_none() {
            self.forget_offsets(table, partition.id);
            return Ok(());
        }
        let Some(after_lsn) = after_lsn else {
            bail!(
                Conflict,
                "The table began to record deletes during the statement; try restarting transaction"
            );
        };
        for stream in self.clone().all_streams_on(table) {
            self.offsets.entry((stream.id, partition.id)).or_default();
            (self.backlog_index).set_behind(stream.id, partition.id, true);
        }
        let retired = RetiredPartition {
            partition: partition.clone(),
            at,
            after_lsn,
            overwritten_by: None,
        };
        self.retired
            .insert((table, partition.id), Arc::new(retired));
        Ok(())
    }

    /// Sets [`RetiredPartition::overwritten_by`] for the partitions that `successors` replaced. It
    /// must run at the end of the commit, after the writes.
    pub(crate) fn record_overwrites(&mut self, table: TableId, successors: &[NewPartition]) {
        let (tso, before) = (self.last_tso(), self.clone());
        let is_written = |new: &&NewPartition| {
            let mut tablets = new.tablets.iter().filter_map(|(id, _)| before.tablet(*id));
            tablets.any(|tablet| tablet.version == tso)
        };
        let written: BTreeMap<_, _> = successors
            .iter()
            .filter(is_written)
            .map(|new| (&new.bounds, new.id))
            .collect();
        for retired in before.retired_partitions(table).filter(|it| it.at == tso) {
            if let Some(successor) = written.get(&retired.partition.bounds) {
                let retired = &mut self.retired[&(table, retired.partition.id)];
                Arc::make_mut(retired).overwritten_by = Some(*successor);
            }
        }
    }

    pub(crate) fn discard_retired(&mut self, table: TableId, retired: &RetiredPartition) {
        self.retired.remove(&(table, retired.partition.id));
        self.forget_offsets(table, retired.partition.id);
        self.release_tablets(table, &retired.partition);
    }

    /// Drops the tablets of a partition that has left its table, unless it is retired or recycled.
    pub(crate) fn release_tablets(&mut self, table: TableId, partition: &Partition) {
        if self.retired.contains_key(&(table, partition.id))
            || self.recycle_bin.contains_key(&partition.id.0)
        {
            return;
        }
        for id in &partition.tablets {
            let tablet = self
                .tablets
                .remove(id)
                .expect("a partition's tablets exist");
            self.backlog_index.forget_tablet(table, *id, tablet.version);
            for replica in tablet.all_replicas() {
                self.drop_replica(*id, &tablet, replica);
            }
        }
    }
}
