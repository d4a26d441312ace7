//! A stream's offsets, and the batch that a read of it gets.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{
    CommitNumber, ModelBatch, ModelId, ModelPartition, ModelPosition, ModelStreamType, ModelTable,
};

pub struct ModelStream {
    pub name: String,
    pub table: ModelId,
    pub mode: ModelStreamType,
    pub on_truncate: ModelOnTruncate,
    pub created_after: CommitNumber,
    pub is_stale: bool,
    /// Increases with each SEEK, and each time that the stream becomes stale. Either fails the
    /// transactions that are consuming it.
    pub epoch: u64,
    /// The progress of each partition. One that is absent has the default.
    pub progress: BTreeMap<ModelId, ModelProgress>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelOnTruncate {
    Delete,
    Ignore,
    Stale,
}

#[derive(Clone, Copy, Default)]
pub struct ModelProgress {
    /// The last consumed commit, or 0 if there is none.
    pub offset: CommitNumber,
    pub initial_rows_pending: bool,
    /// The end of a batch that was sent and not acknowledged, and that must be repeated.
    pub delivered: Option<CommitNumber>,
    pub ever_consumed: bool,
}

/// What a statement asks of a stream.
pub struct ModelRead {
    pub stream: ModelId,
    pub form: ModelReadForm,
    /// The partitions that are read, including dropped ones.
    pub partitions: Vec<ModelId>,
    /// Whether the read has no PARTITION clause.
    pub is_whole: bool,
    /// The `max_rows` parameter of `@next`.
    pub max_rows: Option<usize>,
    pub consumes: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelReadForm {
    Changes,
    Snapshot,
    Reset,
}

impl ModelStream {
    pub fn progress(&self, partition: ModelId) -> ModelProgress {
        self.progress.get(&partition).copied().unwrap_or_default()
    }

    /// The position from which a read would get all of a partition's pending changes.
    pub fn position(&self, table: &ModelTable, partition: &ModelPartition) -> ModelPosition {
        let progress = self.progress(partition.id);
        // Initial rows that were never sent need no deletes, and retention purges the deletes that
        // no stream needs.
        let (start, unsent) = match progress.initial_rows_pending {
            true => (
                self.created_after,
                partition.removals(self.created_after + 1..).next(),
            ),
            false => (progress.offset, None),
        };
        let purged = partition.removals(start + 1..table.first_kept());
        ModelPosition {
            progress,
            end: Some(partition.head().max(progress.offset)),
            fresh_start: unsent.max(purged.last()),
            sees_removals: self.on_truncate != ModelOnTruncate::Ignore,
        }
    }

    /// The batch for a read whose transaction has pinned none, provided that none awaits repeating.
    pub fn batch(&self, table: &ModelTable, read: &ModelRead) -> ModelBatch {
        let limit = self.next_end(table, read);
        let position = |partition: &ModelPartition| {
            let mut at = self.position(table, partition);
            if let Some(limit) = limit {
                at.end = at.end.min(Some(limit.max(at.progress.offset)));
            }
            (partition.id, at)
        };
        ModelBatch {
            positions: table.partitions.iter().map(position).collect(),
            is_bounded: limit.is_some(),
        }
    }

    /// The last commit of an `@next` batch, if it ends before the heads.
    fn next_end(&self, table: &ModelTable, read: &ModelRead) -> Option<CommitNumber> {
        let partitions = read.partitions.iter().map(|id| table.partition(*id));
        let ranges = partitions.filter_map(|it| self.position(table, it).range(it));
        let commits = ranges.flat_map(|range| range.record_commits());
        let commits = commits.sorted().collect_vec();
        let left_out = *commits.get(read.max_rows?)?;
        let within = commits.iter().rfind(|commit| **commit < left_out);
        Some(*within.unwrap_or(&left_out)).filter(|end| Some(end) < commits.last())
    }

    /// Notes that `FOR UPDATE` has sent a row of the batch.
    pub fn deliver(&mut self, table: &ModelTable, batch: &ModelBatch, read: &ModelRead) {
        if self.mode != ModelStreamType::MinDelta && !batch.has_initial_rows(table, read) {
            return;
        }
        for (id, at) in batch.positions_in(read) {
            if at.end > Some(at.progress.offset) {
                self.progress.entry(id).or_default().delivered = at.end;
            }
        }
    }

    pub fn seek(&mut self, table: &ModelTable, commit: CommitNumber) {
        for partition in &table.partitions {
            let progress = ModelProgress {
                offset: commit.min(partition.head()),
                ever_consumed: self.progress(partition.id).ever_consumed,
                ..ModelProgress::default()
            };
            self.progress.insert(partition.id, progress);
        }
        self.is_stale = false;
        self.epoch += 1;
    }

    /// Called when a commit truncates, overwrites or drops a partition of its table.
    pub fn note_removal(&mut self) {
        if self.on_truncate == ModelOnTruncate::Stale {
            self.is_stale = true;
            self.epoch += 1;
        }
    }

    pub fn refuses_as_stale(&self, read: &ModelRead) -> bool {
        self.is_stale && !read.resets_all()
    }
}

impl ModelRead {
    pub fn consumes_changes(&self) -> bool {
        self.consumes && self.form == ModelReadForm::Changes
    }

    pub fn resets_all(&self) -> bool {
        self.form == ModelReadForm::Reset && self.is_whole
    }
}

impl ModelOnTruncate {
    pub fn name(self) -> &'static str {
        ["delete", "ignore", "stale"][self as usize]
    }
}
