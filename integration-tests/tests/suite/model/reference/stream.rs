//! A stream's offsets, and the batch that a read of it gets.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Batch, Commit, Id, Mode, Partition, Position, Table};

pub struct Stream {
    pub name: String,
    pub table: Id,
    pub mode: Mode,
    pub on_truncate: OnTruncate,
    pub created_after: Commit,
    pub is_stale: bool,
    /// Rises with each SEEK and each time that it turns stale. Either fails its open consumers.
    pub epoch: u64,
    /// By partition. One that is not here has the default.
    pub progress: BTreeMap<Id, Progress>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnTruncate {
    Delete,
    Ignore,
    Stale,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// 0 if there is none.
    pub offset: Commit,
    pub owes_initial_rows: bool,
    /// The end of a batch that was sent and not acknowledged, and that must be repeated.
    pub delivered: Option<Commit>,
    pub ever_consumed: bool,
}

/// What a statement asks of a stream.
pub struct Read {
    pub stream: Id,
    pub form: Form,
    /// Dropped ones too.
    pub partitions: Vec<Id>,
    /// It has no PARTITION clause.
    pub is_whole: bool,
    /// Of `@next`.
    pub max_rows: Option<usize>,
    pub consumes: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Changes,
    Snapshot,
    Reset,
}

impl Stream {
    pub fn progress(&self, partition: Id) -> Progress {
        self.progress.get(&partition).copied().unwrap_or_default()
    }

    /// The whole window of a partition.
    pub fn position(&self, table: &Table, partition: &Partition) -> Position {
        let progress = self.progress(partition.id);
        // Rows that were never sent need no deletes, and retention takes the deletes that no stream wants.
        let (start, unsent) = match progress.owes_initial_rows {
            true => (
                self.created_after,
                partition.removals(self.created_after + 1..).next(),
            ),
            false => (progress.offset, None),
        };
        let cleaned = partition.removals(start + 1..table.first_kept());
        Position {
            progress,
            end: Some(partition.head().max(progress.offset)),
            fresh_start: unsent.max(cleaned.last()),
            sees_removals: self.on_truncate != OnTruncate::Ignore,
        }
    }

    /// The batch for a read whose transaction has fixed none, if none is to be repeated.
    pub fn batch(&self, table: &Table, read: &Read) -> Batch {
        let limit = self.next_end(table, read);
        let position = |partition: &Partition| {
            let mut at = self.position(table, partition);
            if let Some(limit) = limit {
                at.end = at.end.min(Some(limit.max(at.progress.offset)));
            }
            (partition.id, at)
        };
        Batch {
            positions: table.partitions.iter().map(position).collect(),
            is_bounded: limit.is_some(),
        }
    }

    /// The last commit of an `@next` batch, if it ends before the heads.
    fn next_end(&self, table: &Table, read: &Read) -> Option<Commit> {
        let partitions = read.partitions.iter().map(|id| table.partition(*id));
        let windows = partitions.filter_map(|it| self.position(table, it).window(it));
        let commits = windows.flat_map(|window| window.record_commits());
        let commits = commits.sorted().collect_vec();
        let left_out = *commits.get(read.max_rows?)?;
        let within = commits.iter().rfind(|commit| **commit < left_out);
        Some(*within.unwrap_or(&left_out)).filter(|end| Some(end) < commits.last())
    }

    /// Notes that `FOR UPDATE` has sent a row of the batch.
    pub fn deliver(&mut self, table: &Table, batch: &Batch, read: &Read) {
        if self.mode != Mode::MinDelta && !batch.has_initial_rows(table, read) {
            return;
        }
        for (id, at) in batch.positions_in(read) {
            if at.end > Some(at.progress.offset) {
                self.progress.entry(id).or_default().delivered = at.end;
            }
        }
    }

    pub fn seek(&mut self, table: &Table, commit: Commit) {
        for partition in &table.partitions {
            let progress = Progress {
                offset: commit.min(partition.head()),
                ever_consumed: self.progress(partition.id).ever_consumed,
                ..Progress::default()
            };
            self.progress.insert(partition.id, progress);
        }
        self.is_stale = false;
        self.epoch += 1;
    }

    /// Called when a commit truncates, overwrites or drops a partition of its table.
    pub fn note_removal(&mut self) {
        if self.on_truncate == OnTruncate::Stale {
            self.is_stale = true;
            self.epoch += 1;
        }
    }

    pub fn refuses_as_stale(&self, read: &Read) -> bool {
        self.is_stale && !read.resets_all()
    }
}

impl Read {
    pub fn consumes_changes(&self) -> bool {
        self.consumes && self.form == Form::Changes
    }

    pub fn resets_all(&self) -> bool {
        self.form == Form::Reset && self.is_whole
    }
}

impl OnTruncate {
    pub fn name(self) -> &'static str {
        ["delete", "ignore", "stale"][self as usize]
    }
}
