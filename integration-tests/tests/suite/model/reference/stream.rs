//! A stream's offsets, and the rows that each form of it gives.

use std::collections::BTreeMap;

use super::{Commit, Event, Id, Kind, Mode, Partition, Table};

pub struct Stream {
    pub name: String,
    pub table: Id,
    pub mode: Mode,
    /// By partition. One that is not here has the default.
    pub progress: BTreeMap<Id, Progress>,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// 0 if there is none.
    pub offset: Commit,
    pub owes_initial_rows: bool,
    pub ever_consumed: bool,
}

/// What a reader sees of one partition.
#[derive(Clone, Copy)]
pub struct Position {
    pub progress: Progress,
    pub head: Commit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Changes,
    Snapshot,
    Reset,
}

impl Stream {
    pub fn new(name: String, id: Id, table: &Table, mode: Mode, initial_rows: bool) -> Self {
        let start = |partition: &Partition| Progress {
            offset: if initial_rows { 0 } else { partition.head() },
            owes_initial_rows: initial_rows,
            ever_consumed: false,
        };
        Self {
            name,
            table: id,
            mode,
            progress: table.partitions.iter().map(|p| (p.id, start(p))).collect(),
        }
    }

    pub fn position(&self, partition: &Partition) -> Position {
        Position {
            progress: self
                .progress
                .get(&partition.id)
                .copied()
                .unwrap_or_default(),
            head: partition.head(),
        }
    }

    /// The last commit of an `@next` batch, if it ends before the heads.
    pub fn batch_end(&self, table: &Table, partitions: &[Id], max_rows: usize) -> Option<Commit> {
        let partitions = partitions.iter().filter_map(|id| table.partition(*id));
        let records = partitions.flat_map(|p| p.records(self.position(p).progress.offset + 1..));
        let mut commits: Vec<_> = records.map(|(commit, _)| commit).collect();
        commits.sort();
        let left_out = *commits.get(max_rows)?;
        let within = commits.iter().rfind(|commit| **commit < left_out);
        Some(*within.unwrap_or(&left_out)).filter(|end| Some(end) < commits.last())
    }

    pub fn seek(&mut self, table: &Table, commit: Commit) {
        for partition in &table.partitions {
            let progress = self.progress.entry(partition.id).or_default();
            (progress.offset, progress.owes_initial_rows) = (commit.min(partition.head()), false);
        }
    }

    pub fn read(
        &self,
        table: &Table,
        partition: &Partition,
        at: Position,
        form: Form,
    ) -> Vec<Event> {
        let commit = match form {
            Form::Changes if !at.progress.owes_initial_rows => {
                return partition.events(table, self.mode, at.progress.offset, at.head);
            }
            Form::Changes | Form::Reset => at.head,
            Form::Snapshot => at.progress.offset,
        };
        let rows = partition.rows_at(commit).iter().cloned();
        let kind = Kind::Append;
        rows.map(|row| Event { kind, row, commit }).collect()
    }
}

impl Position {
    /// As a batch sees it that ends at `end`.
    pub fn until(self, end: Option<Commit>) -> Self {
        let head = self.head.min(end.unwrap_or(Commit::MAX));
        Self {
            head: head.max(self.progress.offset),
            ..self
        }
    }
}

impl Form {
    pub fn suffix(self) -> &'static str {
        ["", "@snapshot()", "@reset()"][self as usize]
    }
}
