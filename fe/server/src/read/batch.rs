//! What one reference to a stream reads of each partition, and where that leaves the offsets.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_api::backend::Source;
use freshet_meta::{OffsetMove, Partition, Position, Stream, Table};
use freshet_types::{PartitionId, Result, Tso, Window, bail};

use super::changes::{Changes, Piece};
use super::pending::Windows;
use crate::transaction::{Pin, Redelivery};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Changes,
    Snapshot,
    Reset,
}

pub struct Batch<'a> {
    pub pin: &'a Pin,
    /// As the pin's snapshot has it.
    pub stream: &'a Stream,
    pub table: &'a Table,
    pub windows: &'a Windows,
    /// These overlap a partition whose batch must be repeated, so their changes come after it.
    pub overlapping_delivered: &'a BTreeSet<PartitionId>,
}

impl Batch<'_> {
    /// For each of the windows, in order.
    pub fn read(&self, form: Form) -> Result<Vec<(Vec<Piece>, OffsetMove)>> {
        let state = &self.pin.snapshot.state;
        let (mut reads, mut windows, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        for (partition, from) in &self.windows.starts {
            let after = from.tso().unwrap_or(Tso::ZERO);
            let (mut pieces, mut to) = (Vec::new(), *from);
            match (form, self.end(partition, *from)) {
                (Form::Snapshot, _) => pieces.push(Source::RowsAt(after).into()),
                (_, None) => {}
                (_, Some(through)) => {
                    let end = state
                        .head(partition)
                        .map(|head| head.min(through).max(after));
                    to = Position::caught_up(end);
                    if form == Form::Reset {
                        pieces.extend(self.whole_rows(partition, *from)?);
                    } else if *from == Position::OwesInitialRows {
                        pieces.extend(self.initial_rows(partition, end.unwrap_or_default()));
                    } else {
                        positions.push(reads.len());
                        windows.push((partition.clone(), Window { after, through }));
                    }
                }
            }
            let step = OffsetMove {
                partition: partition.id,
                from: *from,
                to,
            };
            reads.push((pieces, step));
        }
        let changes = Changes {
            state,
            table: self.table,
            mode: Some(self.stream.mode),
            sees_removed_rows: self.stream.sees_removed_rows(),
            windows: &windows,
        };
        for (position, pieces) in positions.into_iter().zip(changes.pieces()) {
            reads[position].0 = pieces;
        }
        Ok(reads)
    }

    /// The last commit of the batch in a partition. `None` if it has nothing of the partition.
    fn end(&self, partition: &Partition, from: Position) -> Option<Tso> {
        let through = self.pin.end.unwrap_or(Tso::MAX);
        match (self.pin.redelivery, self.windows.delivered(partition)) {
            (Redelivery::Only, delivered) | (Redelivery::Also, delivered @ Some(_)) => delivered,
            (Redelivery::Also, None) if self.overlapping_delivered.contains(&partition.id) => None,
            _ if from != Position::OwesInitialRows => Some(through),
            // It has no rows to send. If it stayed owed, a consumer that read them before the removal
            // could still commit them, after the changes that replaced them.
            _ if self.windows.retired(partition).is_some() => Some(Tso::MAX),
            _ => (self.windows.initial_rows_at <= through).then_some(Tso::MAX),
        }
    }

    /// A partition that was removed before its rows were sent has none to send.
    fn initial_rows(&self, partition: &Partition, end: Tso) -> Option<Piece> {
        let is_removed = self
            .windows
            .retired(partition)
            .is_some_and(|it| it.at <= end);
        (!is_removed).then(|| Piece {
            initial_rows_at: Some(end),
            ..Source::RowsAt(end).into()
        })
    }

    fn whole_rows(&self, partition: &Arc<Partition>, from: Position) -> Result<Option<Piece>> {
        if self.windows.retired(partition).is_none() {
            return Ok(Some(Source::Rows { staged: Vec::new() }.into()));
        }
        let mut live = self
            .windows
            .starts
            .iter()
            .filter(|(it, _)| self.windows.retired(it).is_none());
        let has_deletes = self.stream.sees_removed_rows() && from.tso().is_some();
        if has_deletes
            && !self.windows.is_whole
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
