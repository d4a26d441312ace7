//! Decides what to read of each partition, to give a window of changes across removed partitions.
//!
//! A retired partition gives its own records, and then its rows as deletes. Where a key can have
//! changes in several partitions, their reads are grouped, and the scan pairs them up.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_api::backend::{ChangeMode, ChangeOp, RecordOp, ScanSource};
use freshet_exec::{Pairing, PartitionRemoval};
use freshet_meta::{MetaState, Partition, RetiredPartition, Table};
use freshet_types::partition::PartitionBounds;
use freshet_types::schema::KeyModel;
use freshet_types::{PartitionId, Tso, TsoRange};

/// One read of each tablet of a partition.
#[derive(Clone)]
pub struct PartitionScan {
    pub source: ScanSource,
    pub initial_rows_at: Option<Tso>,
    /// That of the first tablet.
    pub removal: Option<PartitionRemoval>,
    /// Scans with one number are paired.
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
    /// `None` for the records themselves.
    pub mode: Option<ChangeMode>,
    pub sees_removed_rows: bool,
    pub windows: &'a [(Arc<Partition>, TsoRange)],
}

impl BinlogRead<'_> {
    /// The scans of each window.
    pub fn scans(&self) -> Vec<Vec<PartitionScan>> {
        match self.mode {
            Some(ChangeMode::MinDelta) => self.net(),
            _ => self.each(),
        }
    }

    /// Only a partition's rows at the two ends of the window matter, so one that came and went
    /// within it is not read.
    fn net(&self) -> Vec<Vec<PartitionScan>> {
        let is_unique = self.table.schema().model == KeyModel::Unique;
        let scans = self.windows.iter().map(|(partition, window)| {
            let mut tablets = self.state.tablets_of(partition);
            let changes = ScanSource::Changes(*window, ChangeMode::MinDelta).into();
            match self.removed_in(partition, *window) {
                Some(_) if window.after == Tso::ZERO => vec![],
                Some(retired) => vec![self.deletes(retired, window.after)],
                None if tablets.any(|(_, it)| it.last_delete > Some(window.after)) => {
                    vec![ScanSource::Deletes(*window).into(), changes]
                }
                None => vec![changes],
            }
        });
        let mut scans: Vec<Vec<PartitionScan>> = scans.collect();

        let is_written = |at: &usize| {
            let (partition, window) = &self.windows[*at];
            let written = self.state.last_write(partition).min(Some(window.through));
            scans[*at]
                .iter()
                .any(|it| it.removal.is_some() || written > Some(window.after))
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

    /// Every record is read. Only an overwrite's deletes and appends are paired, into updates.
    fn each(&self) -> Vec<Vec<PartitionScan>> {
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
        let positions: BTreeMap<PartitionId, usize> = (self.windows.iter().enumerate())
            .map(|(at, (partition, _))| (partition.id, at))
            .collect();
        let mut scans: Vec<_> = (self.windows.iter())
            .map(|(_, window)| vec![PartitionScan::from(source(*window))])
            .collect();
        for (at, (partition, window)) in self.windows.iter().enumerate() {
            let Some(retired) = self.removed_in(partition, *window) else {
                continue;
            };
            let mut deletes = self.deletes(retired, Tso::MAX);
            let successor = retired
                .overwritten_by
                .and_then(|id| positions.get(&id).copied());
            let successor = successor.filter(|next| {
                self.table.schema().model == KeyModel::Unique
                    && self.windows[*next].1.contains(retired.at)
            });
            if let Some(next) = successor {
                let (after, through) = (retired.at.previous(), retired.at);
                deletes.group = Some((at, pairing));
                scans[next][0].source = source(TsoRange {
                    after: through,
                    ..self.windows[next].1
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

    fn removed_in(&self, partition: &Partition, window: TsoRange) -> Option<&RetiredPartition> {
        let retired = self.state.retired_partition(self.table.id, partition.id)?;
        (self.sees_removed_rows && window.contains(retired.at)).then_some(retired)
    }

    /// Of the rows that a retired partition had at a TSO.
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

    /// Divides some of the windows into those whose partitions overlap.
    fn overlap_groups(&self, positions: &[usize]) -> Vec<Vec<usize>> {
        let bounds: Vec<_> = positions
            .iter()
            .map(|at| &self.windows[*at].0.bounds)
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
