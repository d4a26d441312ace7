//! Decides what one reference to a stream reads from each partition, and where consuming it would
//! move the offsets. `stream.rs` calls this once it has pinned the batch.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_api::backend::ScanSource;
use freshet_cluster::StreamBacklog;
use freshet_meta::{OffsetMove, Stream, StreamPosition, Table};
use freshet_types::partition::Partition;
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
    /// The stream's definition in the pinned snapshot.
    pub stream: &'a Stream,
    pub table: &'a Table,
    pub backlog: &'a StreamBacklog,
    /// The partitions that overlap one whose batch must be redelivered. Their changes have to wait
    /// until that batch is consumed.
    pub overlapping_delivered: &'a BTreeSet<PartitionId>,
}

impl StreamBatch<'_> {
    /// Returns the scans and the offset move of each partition of the backlog, in order.
    pub fn read(&self, mode: StreamReadMode) -> Result<Vec<(Vec<PartitionScan>, OffsetMove)>> {
        let state = &self.pin.snapshot.state;
        let (mut reads, mut ranges, mut positions) = (Vec::new(), Vec::new(), Vec::new());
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
                        scans.extend(self.reset_scan(partition, *from)?);
                    } else if *from == StreamPosition::InitialRowsPending {
                        scans.extend(self.initial_rows(partition, end.unwrap_or_default()));
                    } else {
                        positions.push(reads.len());
                        ranges.push((partition.clone(), TsoRange { after, through }));
                    }
                }
            }
            let offset_move = OffsetMove {
                partition: partition.id,
                from: *from,
                to,
            };
            reads.push((scans, offset_move));
        }
        let changes = BinlogRead {
            state,
            table: self.table,
            mode: Some(self.stream.mode),
            sees_removed_rows: self.stream.sees_removed_rows(),
            ranges: &ranges,
        };
        for (position, scans) in positions.into_iter().zip(changes.scans()) {
            reads[position].0 = scans;
        }
        Ok(reads)
    }

    /// The TSO at which the batch ends in a partition, or `None` if the batch leaves it out.
    fn end(&self, partition: &Partition, from: StreamPosition) -> Option<Tso> {
        let through = self.pin.end.unwrap_or(Tso::MAX);
        match (self.pin.redelivery, self.backlog.delivered(partition)) {
            (Redelivery::WholeBatch, delivered)
            | (Redelivery::InOtherPartitions, delivered @ Some(_)) => delivered,
            (Redelivery::InOtherPartitions, None)
                if self.overlapping_delivered.contains(&partition.id) =>
            {
                None
            }
            _ if from != StreamPosition::InitialRowsPending => Some(through),
            // A retired partition has no initial rows to send, but its offset must still move.
            // Otherwise a consumer that read those rows before the removal could commit them after
            // the changes that replaced them.
            _ if self.backlog.retired(partition).is_some() => Some(Tso::MAX),
            _ => (self.backlog.initial_rows_at <= through).then_some(Tso::MAX),
        }
    }

    /// The scan of a partition's initial rows. There is none if the partition was removed by `end`.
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

    /// The scan for `@reset()`, which reads the present rows. A retired partition has none.
    fn reset_scan(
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
