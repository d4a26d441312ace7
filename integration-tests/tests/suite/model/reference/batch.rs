//! The part of each partition's history that one read of a stream covers, and the rows that it gives.

use std::collections::BTreeMap;

use super::{
    Commit, Event, Form, Id, Kind, Mode, Partition, Progress, Read, Table, Window, events,
};

#[derive(Clone)]
pub struct Batch {
    /// For every partition that the table had, whichever ones the read named.
    pub positions: BTreeMap<Id, Position>,
    /// It may end before the heads.
    pub is_bounded: bool,
}

#[derive(Clone, Copy)]
pub struct Position {
    pub progress: Progress,
    /// None if the partition has no part in a batch that is being repeated.
    pub end: Option<Commit>,
    /// A removal from which the stream reads the partition as a new one, with no deletes and no initial rows.
    pub fresh_start: Option<Commit>,
    pub sees_removals: bool,
}

impl Batch {
    /// A partition that was added after the batch was fixed has none.
    pub fn positions_in(&self, read: &Read) -> impl Iterator<Item = (Id, Position)> {
        let partitions = read.partitions.iter();
        partitions.filter_map(|id| Some((*id, *self.positions.get(id)?)))
    }

    /// Whether the read must get a batch again that was not acknowledged.
    pub fn is_repeated_to(&self, read: &Read) -> bool {
        let mut positions = self.positions_in(read);
        read.consumes_changes() && positions.any(|(_, at)| at.progress.delivered.is_some())
    }

    /// What the first consumer gets.
    pub fn or_repeated(mut self, read: &Read) -> Self {
        if self.is_repeated_to(read) {
            self.is_bounded = true;
            for at in self.positions.values_mut() {
                at.end = at.progress.delivered;
            }
        }
        self
    }

    pub fn rows(&self, table: &Table, mode: Mode, read: &Read) -> Vec<Event> {
        let (mut rows, mut windows) = (Vec::new(), Vec::new());
        for (id, at) in self.positions_in(read) {
            let partition = table.partition(id);
            let whole_rows_at = match read.form {
                Form::Snapshot => at.fresh_start.is_none().then_some(at.progress.offset),
                Form::Reset => at.end,
                Form::Changes => {
                    windows.extend(at.window(partition));
                    at.initial_rows_at()
                }
            };
            rows.extend(
                whole_rows_at
                    .into_iter()
                    .flat_map(|commit| as_appends(partition, commit)),
            );
        }
        rows.extend(events(table, &windows, mode));
        rows
    }

    pub fn has_initial_rows(&self, table: &Table, read: &Read) -> bool {
        self.positions_in(read).any(|(id, at)| {
            let has_rows = |commit| !table.partition(id).rows_at(commit).is_empty();
            at.initial_rows_at().is_some_and(has_rows)
        })
    }

    pub fn owes_initial_rows(&self, read: &Read) -> bool {
        self.positions_in(read)
            .any(|(_, at)| at.progress.owes_initial_rows)
    }
}

impl Position {
    fn initial_rows_at(self) -> Option<Commit> {
        let comes_first = |end: &Commit| self.fresh_start.is_none_or(|removal| *end < removal);
        self.end
            .filter(|end| self.progress.owes_initial_rows && comes_first(end))
    }

    /// None if it gives initial rows, or nothing.
    pub fn window(self, partition: &Partition) -> Option<Window<'_>> {
        let start = self.fresh_start.map(|removal| removal - 1);
        Some(Window {
            partition,
            start: start.unwrap_or(self.progress.offset),
            end: self.end.filter(|_| self.initial_rows_at().is_none())?,
            removals_after: match self.sees_removals {
                true => self.fresh_start.unwrap_or(0),
                false => Commit::MAX,
            },
        })
    }

    /// Its records or initial rows, whatever the stream's type makes of those.
    pub fn size(self, partition: &Partition) -> usize {
        match self.initial_rows_at() {
            Some(commit) => partition.rows_at(commit).len(),
            None => (self.window(partition)).map_or(0, |it| it.record_commits().len()),
        }
    }
}

/// A write that left no record may or may not count as the partition's head, so its TSO is open.
fn as_appends(partition: &Partition, commit: Commit) -> impl Iterator<Item = Event> {
    let rows = partition.rows_at(commit).iter();
    rows.map(move |row| Event {
        kind: Kind::Append,
        row: row.clone(),
        commit: partition.has_records(commit..=commit).then_some(commit),
    })
}
