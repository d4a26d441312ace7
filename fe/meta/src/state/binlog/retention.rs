//! Purging a table's oldest binlog records.
//!
//! The leader asks the backends which commits could be purged, and proposes a [`BinlogPurge`]. The
//! state machine checks again that no stream or view needs them, because only here can no stream be created
//! or moved in between. The table's earliest version moves first, and the backends then learn of
//! the purge through their feeds.

use std::collections::BTreeMap;

use freshet_types::partition::Partition;
use freshet_types::{PartitionId, Result, StreamId, TableId, TabletId, Tso};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;
use crate::state::catalog::Table;
use crate::state::outcome::CommandOutcome;
use crate::state::streams::Stream;

/// A request to purge all of a table's binlog records up to some commit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BinlogPurge {
    pub table: TableId,
    /// The revision of the table whose `binlog.*` properties the purge was planned from.
    pub revision: u64,
    /// Each tablet that has records to purge, with the last commit among those records.
    pub tablets: BTreeMap<TabletId, Tso>,
    /// Commits up to this TSO are purged to meet `binlog.max_bytes`, whatever their age and even if
    /// a stream has not consumed them.
    pub oversize_through: Tso,
    /// Partitions that were retired up to this TSO are dropped, unless a stream needs them.
    #[serde(default)]
    pub retired_through: Tso,
}

impl MetaState {
    /// For each partition in which some stream is behind, the lowest offset of those streams.
    pub fn lowest_unconsumed_offsets(&self, table: &Table) -> BTreeMap<PartitionId, Tso> {
        let streams: Vec<_> = self.non_stale_streams_on(table.id).collect();
        let lowest = |partition: &Partition| {
            let starts = streams
                .iter()
                .filter_map(|it| self.records_needed_after(it, partition));
            starts.min().filter(|at| Some(*at) < self.head(partition))
        };
        let partitions = self.binlog_partitions(table);
        let behind = partitions.filter_map(|partition| Some((partition.id, lowest(partition)?)));
        behind.collect()
    }

    /// Whether some stream's next batch is the table's current rows, because it is stale or has
    /// pending initial rows. Its next offset then comes from its consumer's snapshot, which may be
    /// old. The same goes for a view that has yet to be built.
    pub fn awaits_full_read(&self, table: &Table) -> bool {
        self.view_offsets(table.id).any(|it| it.is_none())
            || self.all_streams_on(table.id).any(|stream| {
                let mut partitions = table.partitions.iter();
                stream.stale.is_some()
                    || partitions.any(|it| self.records_needed_after(stream, it).is_none())
            })
    }

    pub(crate) fn purge_binlog(&mut self, purge: &BinlogPurge) -> Result<CommandOutcome> {
        let (tso, table) = (self.last_tso(), self.table(purge.table)?.clone());
        if table.revision != purge.revision {
            return Ok(CommandOutcome::Outdated);
        }
        let expired_through = tso.minus(table.definition.binlog.ttl());
        let expired_through =
            (self.view_offsets(table.id).flatten()).fold(expired_through, Tso::min);
        let unconsumed = self.lowest_unconsumed_offsets(&table);
        let mut newest = None;
        for partition in self.clone().binlog_partitions(&table) {
            let purgeable_through = unconsumed
                .get(&partition.id)
                .map_or(expired_through, |at| expired_through.min(*at));
            for id in &partition.tablets {
                let Some(&through) = purge.tablets.get(id) else {
                    continue;
                };
                if through > purgeable_through.max(purge.oversize_through) {
                    return Ok(CommandOutcome::Outdated);
                }
                newest = newest.max(Some(through));
                let tablet = &mut self.tablets[id];
                tablet.purged_through = tablet.purged_through.max(through);
                for replica in tablet.clone().receiving_replicas() {
                    let entry = self.feed_entry(replica.backend);
                    entry.purged.push((*id, through));
                }
            }
        }
        let retired_through = purge.retired_through.min(expired_through);
        let retired_through =
            retired_through.max(table.earliest_version.max(newest).unwrap_or_default());
        for retired in self.unneeded_retired_partitions(table.id, retired_through) {
            newest = newest.max(Some(retired.at));
            self.discard_retired(table.id, &retired);
        }
        let changed = self.table_mut(table.id)?;
        changed.earliest_version = changed.earliest_version.max(newest);
        changed.is_binlog_purged |= newest.is_some();
        for stream in self.clone().all_streams_on(table.id) {
            self.turn_stale_if_records_lost(stream.id);
        }
        Ok(CommandOutcome::Applied(tso))
    }

    /// Turns a stream stale if a record that it has not consumed was purged. A partition whose
    /// offset is at its head has no such record, however old that offset is.
    pub(crate) fn turn_stale_if_records_lost(&mut self, id: StreamId) {
        let stream = &self.streams[&id];
        let table = self.tables.get(&stream.table);
        let Some(table) = table.filter(|table| table.is_binlog_purged && stream.stale.is_none())
        else {
            return;
        };
        let retired = self.unconsumed_retired_partitions(stream);
        let behind = self.partitions_behind(id, table).into_iter();
        let behind = behind.chain(retired.map(|it| &it.partition));
        let lost = behind.filter_map(|partition| {
            let start = self.records_needed_after(stream, partition)?;
            let purged = self
                .tablets_of(partition)
                .map(|(_, tablet)| tablet.purged_through);
            purged.max().filter(|purged| *purged > start)
        });
        if let Some(through) = lost.max() {
            let reason = format!(
                "Records that it had not consumed, up to version {through}, were cleaned up to keep \
                 the binlog within binlog.max_bytes"
            );
            self.turn_stale(id, reason);
        }
    }

    /// The TSO after which a stream needs a partition's records. It is `None` if the stream has
    /// pending initial rows, or has nothing more to read in a retired partition.
    fn records_needed_after(&self, stream: &Stream, partition: &Partition) -> Option<Tso> {
        match self.retired_partition(stream.table, partition.id) {
            Some(retired) if !self.needs_retired(stream, retired) => None,
            _ => self.offset(stream.id, partition.id).start(),
        }
    }
}
