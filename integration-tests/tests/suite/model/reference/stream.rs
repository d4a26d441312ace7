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

impl Form {
    pub fn suffix(self) -> &'static str {
        ["", "@snapshot()", "@reset()"][self as usize]
    }
}
