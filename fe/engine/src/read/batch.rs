//! What one reference to a stream reads of each partition, and where that leaves the offsets.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_api::backend::ScanSource;
use freshet_cluster::StreamBacklog;
use freshet_meta::{OffsetMove, Partition, Stream, StreamPosition, Table};
use freshet_types::{PartitionId, Result, Tso, TsoRange, bail};

use super::changes::{BinlogRead, PartitionScan};
use crate::transaction::{PinnedBatch, Redelivery};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamReadMode {
    Changes,
    Snapshot,
    Reset,
}

pub struct StreamBatch<'a> {
    pub pin: &'a PinnedBatch,
    /// As the pin's snapshot has it.
    pub stream: &'a Stream,
    pub table: &'a Table,
    pub backlog: &'a StreamBacklog,
    /// These overlap a partition whose batch must be repeated, so their changes come after it.
    pub overlapping_delivered: &'a BTreeSet<PartitionId>,
}

impl StreamBatch<'_> {
    /// For each of the windows, in order.
    pub fn read(&self, mode: StreamReadMode) -> Result<Vec<(Vec<PartitionScan>, OffsetMove)>> {
        let state = &self.pin.snapshot.state;
        let (mut reads, mut windows, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        for (partition, from) in &self.backlog.starts {
            let after = from.tso().unwrap_or(Tso::ZERO);
            let (mut scans, mut to) = (Vec::new(), *from);
            match (mode, self.end(partition, *from)) {
                (StreamReadMode::Snapshot, _) => scans.push(ScanSource::RowsAt(after).into()),
                (_, None) => {}
                (_, Some(through)) => {
                    let end = state
                        .head(partition)
                        .map(|head| head.min(through).max(after));
                    to = StreamPosition::caught_up(end);
                    if mode == StreamReadMode::Reset {
                        scans.extend(self.whole_rows(partition, *from)?);
                    } else if *from == StreamPosition::OwesInitialRows {
                        scans.extend(self.initial_rows(partition, end.unwrap_or_default()));
                    } else {
                        positions.push(reads.len());
                        windows.push((partition.clone(), TsoRange { after, through }));
                    }
                }
            }
            let step = OffsetMove {
                partition: partition.id,
                from: *from,
                to,
            };
            reads.push((scans, step));
        }
        let changes = BinlogRead {
            state,
            table: self.table,
            mode: Some(self.stream.mode),
            sees_removed_rows: self.stream.sees_removed_rows(),
            windows: &windows,
        };
        for (position, scans) in positions.into_iter().zip(changes.scans()) {
            reads[position].0 = scans;
        }
        Ok(reads)
    }

    /// The last commit of the batch in a partition. `None` if it has nothing of the partition.
    fn end(&self, partition: &Partition, from: StreamPosition) -> Option<Tso> {
        let through = self.pin.end.unwrap_or(Tso::MAX);
        match (self.pin.redelivery, self.backlog.delivered(partition)) {
            (Redelivery::Only, delivered) | (Redelivery::Also, delivered @ Some(_)) => delivered,
            (Redelivery::Also, None) if self.overlapping_delivered.contains(&partition.id) => None,
            _ if from != StreamPosition::OwesInitialRows => Some(through),
            // It has no rows to send. If it stayed owed, a consumer that read them before the
            // removal could still commit them, after the changes that replaced them.
            _ if self.backlog.retired(partition).is_some() => Some(Tso::MAX),
            _ => (self.backlog.initial_rows_at <= through).then_some(Tso::MAX),
        }
    }

    /// A partition that was removed before its rows were sent has none to send.
    fn initial_rows(&self, partition: &Partition, end: Tso) -> Option<PartitionScan> {
        let is_removed = self
            .backlog
            .retired(partition)
            .is_some_and(|it| it.at <= end);
        (!is_removed).then(|| PartitionScan {
            initial_rows_at: Some(end),
            ..ScanSource::RowsAt(end).into()
        })
    }

    fn whole_rows(
        &self,
        partition: &Arc<Partition>,
        from: StreamPosition,
    ) -> Result<Option<PartitionScan>> {
        if self.backlog.retired(partition).is_none() {
            return Ok(Some(ScanSource::Rows { staged: Vec::new() }.into()));
        }
        let mut live = self
            .backlog
            .starts
            .iter()
            .filter(|(it, _)| self.backlog.retired(it).is_none());
        let has_deletes = self.stream.sees_removed_rows() && from.tso().is_some();
        if has_deletes
            && !self.backlog.is_whole
            && !live.any(|(it, _)| it.bounds.covers(&partition.bounds))
        {
            bail!(
                Invalid,
                "{0}@reset() of these partitions would skip the deletes of dropped partition '{1}', \
                 which reaches beyond them; consume {0} first, or all of {0}@reset()",
                self.stream.name,
                partition.name
            );
        }
        Ok(None)
    }
}
