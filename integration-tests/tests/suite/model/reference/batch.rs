//! The part of each partition's history that one read of a stream covers, and the rows that it
//! gives.

use std::collections::BTreeMap;

use super::{
    CommitNumber, CommitRange, ModelEvent, ModelEventKind, ModelId, ModelPartition, ModelProgress,
    ModelRead, ModelReadForm, ModelStreamType, ModelTable, events,
};

#[derive(Clone)]
pub struct ModelBatch {
    /// A position for every partition that the table had, including those that the read did not
    /// name.
    pub positions: BTreeMap<ModelId, ModelPosition>,
    /// Whether the batch may end before the partitions' latest commits.
    pub is_bounded: bool,
}

#[derive(Clone, Copy)]
pub struct ModelPosition {
    pub progress: ModelProgress,
    /// The batch's last commit in this partition. `None` if the batch is being repeated and did not
    /// include the partition.
    pub end: Option<CommitNumber>,
    /// A removal after which the stream treats the partition as new: it gives neither deletes nor
    /// initial rows for what came before.
    pub fresh_start: Option<CommitNumber>,
    pub sees_removals: bool,
}

impl ModelBatch {
    /// The positions of the read's partitions. One that was added after the batch was pinned has
    /// none.
    pub fn positions_in(&self, read: &ModelRead) -> impl Iterator<Item = (ModelId, ModelPosition)> {
        let partitions = read.partitions.iter();
        partitions.filter_map(|id| Some((*id, *self.positions.get(id)?)))
    }

    /// Whether the read must repeat a batch that was delivered and not acknowledged.
    pub fn is_repeated_to(&self, read: &ModelRead) -> bool {
        let mut positions = self.positions_in(read);
        read.consumes_changes() && positions.any(|(_, at)| at.progress.delivered.is_some())
    }

    /// The batch that a transaction's first consuming read gets: the unacknowledged one if there is
    /// one, and otherwise this one.
    pub fn or_repeated(mut self, read: &ModelRead) -> Self {
        if self.is_repeated_to(read) {
            self.is_bounded = true;
            for at in self.positions.values_mut() {
                at.end = at.progress.delivered;
            }
        }
        self
    }

    pub fn rows(
        &self,
        table: &ModelTable,
        mode: ModelStreamType,
        read: &ModelRead,
    ) -> Vec<ModelEvent> {
        let (mut rows, mut ranges) = (Vec::new(), Vec::new());
        for (id, at) in self.positions_in(read) {
            let partition = table.partition(id);
            let whole_rows_at = match read.form {
                ModelReadForm::Snapshot => at.fresh_start.is_none().then_some(at.progress.offset),
                ModelReadForm::Reset => at.end,
                ModelReadForm::Changes => {
                    ranges.extend(at.range(partition));
                    at.initial_rows_at()
                }
            };
            rows.extend(
                whole_rows_at
                    .into_iter()
                    .flat_map(|commit| as_appends(partition, commit)),
            );
        }
        rows.extend(events(table, &ranges, mode));
        rows
    }

    pub fn has_initial_rows(&self, table: &ModelTable, read: &ModelRead) -> bool {
        self.positions_in(read).any(|(id, at)| {
            let has_rows = |commit| !table.partition(id).rows_at(commit).is_empty();
            at.initial_rows_at().is_some_and(has_rows)
        })
    }

    pub fn initial_rows_pending(&self, read: &ModelRead) -> bool {
        self.positions_in(read)
            .any(|(_, at)| at.progress.initial_rows_pending)
    }
}

impl ModelPosition {
    fn initial_rows_at(self) -> Option<CommitNumber> {
        let comes_first =
            |end: &CommitNumber| self.fresh_start.is_none_or(|removal| *end < removal);
        self.end
            .filter(|end| self.progress.initial_rows_pending && comes_first(end))
    }

    /// The commits whose changes the batch gives. `None` if it gives initial rows, or nothing.
    pub fn range(self, partition: &ModelPartition) -> Option<CommitRange<'_>> {
        let start = self.fresh_start.map(|removal| removal - 1);
        Some(CommitRange {
            partition,
            start: start.unwrap_or(self.progress.offset),
            end: self.end.filter(|_| self.initial_rows_at().is_none())?,
            removals_after: match self.sees_removals {
                true => self.fresh_start.unwrap_or(0),
                false => CommitNumber::MAX,
            },
        })
    }

    /// The number of binlog records or initial rows, before the stream's type is applied to them.
    pub fn size(self, partition: &ModelPartition) -> usize {
        match self.initial_rows_at() {
            Some(commit) => partition.rows_at(commit).len(),
            None => (self.range(partition)).map_or(0, |it| it.record_commits().len()),
        }
    }
}

/// The partition's rows at `commit`, as APPEND events. A write that left no record may or may not
/// count as the head, so the events' TSO is unspecified then.
fn as_appends(
    partition: &ModelPartition,
    commit: CommitNumber,
) -> impl Iterator<Item = ModelEvent> {
    let rows = partition.rows_at(commit).iter();
    rows.map(move |row| ModelEvent {
        kind: ModelEventKind::Append,
        row: row.clone(),
        commit: partition.has_records(commit..=commit).then_some(commit),
    })
}
