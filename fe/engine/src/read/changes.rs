//! Decides which scans give the changes in a TSO range, also where partitions were removed within
//! it. Streams, `@incr` and `binlog()` all use this.
//!
//! A retired partition gives its own records, and then its rows as deletes. Where a key can have
//! changes in several partitions, their reads are grouped, and the scan pairs them up.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_api::backend::{ChangeMode, ChangeOp, RecordOp, ScanSource};
use freshet_exec::{Pairing, PartitionRemoval};
use freshet_meta::{MetaState, RetiredPartition, Table};
use freshet_types::partition::{Partition, PartitionBounds};
use freshet_types::schema::KeyModel;
use freshet_types::{PartitionId, Tso, TsoRange};

/// One read of each tablet of a partition.
#[derive(Clone)]
pub struct PartitionScan {
    pub source: ScanSource,
    pub initial_rows_at: Option<Tso>,
    /// Set if the rows are read as the deletes of a removed partition. Its LSNs are those of the
    /// first tablet, and the resolver shifts them for each later bucket.
    pub removal: Option<PartitionRemoval>,
    /// The rows of scans that have the same group number are paired by key.
    pub group: Option<(usize, Pairing)>,
}

impl From<ScanSource> for PartitionScan {
    fn from(source: ScanSource) -> Self {
        Self {
            source,
            initial_rows_at: None,
            removal: None,
            group: None,
        }
    }
}

/// A read of a table's binlog.
pub struct BinlogRead<'a> {
    pub state: &'a MetaState,
    pub table: &'a Table,
    /// `None` reads the raw binlog records.
    pub mode: Option<ChangeMode>,
    pub sees_removed_rows: bool,
    pub ranges: &'a [(Arc<Partition>, TsoRange)],
}

impl BinlogRead<'_> {
    /// Returns the scans for each entry of `ranges`, in order.
    pub fn scans(&self) -> Vec<Vec<PartitionScan>> {
        match self.mode {
            Some(ChangeMode::MinDelta) => self.net_change_scans(),
            _ => self.record_scans(),
        }
    }

    /// Plans a read of net changes. Only a partition's rows at the two ends of the range matter, so
    /// a partition that was created and removed within the range is not read.
    fn net_change_scans(&self) -> Vec<Vec<PartitionScan>> {
        let is_unique = self.table.schema().model == KeyModel::Unique;
        let scans = self.ranges.iter().map(|(partition, range)| {
            let mut tablets = self.state.tablets_of(partition);
            let changes = ScanSource::Changes(*range, ChangeMode::MinDelta).into();
            match self.removed_in(partition, *range) {
                Some(_) if range.after == Tso::ZERO => vec![],
                Some(retired) => vec![self.deletes(retired, range.after)],
                None if tablets.any(|(_, it)| it.last_delete > Some(range.after)) => {
                    vec![ScanSource::Deletes(*range).into(), changes]
                }
                None => vec![changes],
            }
        });
        let mut scans: Vec<Vec<PartitionScan>> = scans.collect();

        let is_written = |at: &usize| {
            let (partition, range) = &self.ranges[*at];
            let written = self.state.last_write(partition).min(Some(range.through));
            scans[*at]
                .iter()
                .any(|it| it.removal.is_some() || written > Some(range.after))
        };
        let read: Vec<_> = (0..scans.len()).filter(is_written).collect();
        let groups = match is_unique || self.sees_removed_rows {
            true => self.overlap_groups(&read),
            false => read.iter().map(|at| vec![*at]).collect(),
        };
        for (number, members) in groups.into_iter().enumerate() {
            let all = || members.iter().flat_map(|at| &scans[*at]);
            let is_delete = |it: &&PartitionScan| {
                it.removal.is_some() || matches!(it.source, ScanSource::Deletes(_))
            };
            let pairing = match (all().filter(is_delete).count(), all().count()) {
                (0, 2..) if is_unique && !self.sees_removed_rows => Pairing::Latest,
                (deletes @ 1.., count) if deletes < count => Pairing::Net,
                _ => continue,
            };
            for at in members {
                scans[at]
                    .iter_mut()
                    .for_each(|it| it.group = Some((number, pairing)));
            }
        }
        scans
    }

    /// Plans a read of every record. Only an overwrite's deletes and appends are paired, into
    /// updates.
    fn record_scans(&self) -> Vec<Vec<PartitionScan>> {
        let (source, pairing): (&dyn Fn(TsoRange) -> ScanSource, _) = match self.mode {
            None => (&ScanSource::Records, Pairing::Records),
            Some(ChangeMode::AppendOnly) => (
                &|it| ScanSource::Changes(it, ChangeMode::AppendOnly),
                Pairing::Appends,
            ),
            Some(_) => (
                &|it| ScanSource::Changes(it, ChangeMode::Detail),
                Pairing::Detail,
            ),
        };
        let positions: BTreeMap<PartitionId, usize> = (self.ranges.iter().enumerate())
            .map(|(at, (partition, _))| (partition.id, at))
            .collect();
        let mut scans: Vec<_> = (self.ranges.iter())
            .map(|(_, range)| vec![PartitionScan::from(source(*range))])
            .collect();
        for (at, (partition, range)) in self.ranges.iter().enumerate() {
            let Some(retired) = self.removed_in(partition, *range) else {
                continue;
            };
            let mut deletes = self.deletes(retired, Tso::MAX);
            let successor = retired
                .overwritten_by
                .and_then(|id| positions.get(&id).copied());
            let successor = successor.filter(|next| {
                self.table.schema().model == KeyModel::Unique
                    && self.ranges[*next].1.contains(retired.at)
            });
            if let Some(next) = successor {
                let (after, through) = (retired.at.previous(), retired.at);
                deletes.group = Some((at, pairing));
                scans[next][0].source = source(TsoRange {
                    after: through,
                    ..self.ranges[next].1
                });
                scans[next].push(PartitionScan {
                    group: deletes.group,
                    ..source(TsoRange { after, through }).into()
                });
            }
            if successor.is_some() || pairing != Pairing::Appends {
                scans[at].push(deletes);
            }
        }
        scans
    }

    fn removed_in(&self, partition: &Partition, range: TsoRange) -> Option<&RetiredPartition> {
        let retired = self.state.retired_partition(self.table.id, partition.id)?;
        (self.sees_removed_rows && range.contains(retired.at)).then_some(retired)
    }

    /// A scan that gives a delete for each row that a retired partition had at `rows_at`.
    fn deletes(&self, retired: &RetiredPartition, rows_at: Tso) -> PartitionScan {
        let removal = PartitionRemoval {
            tso: retired.at,
            after_lsn: retired.after_lsn,
            op: match self.mode {
                Some(_) => ChangeOp::Delete as i8,
                None => RecordOp::Delete as i8,
            },
        };
        PartitionScan {
            removal: Some(removal),
            ..ScanSource::RowsAt(rows_at).into()
        }
    }

    /// Groups the given positions in `ranges`, so that overlapping partitions share a group.
    fn overlap_groups(&self, positions: &[usize]) -> Vec<Vec<usize>> {
        let bounds: Vec<_> = positions
            .iter()
            .map(|at| &self.ranges[*at].0.bounds)
            .collect();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (group, at) in PartitionBounds::overlap_groups(&bounds)
            .into_iter()
            .zip(positions)
        {
            groups.entry(group).or_default().push(*at);
        }
        groups.into_values().collect()
    }
}
