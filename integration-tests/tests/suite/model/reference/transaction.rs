//! What a transaction sees, whether it may commit, and what its commit does.

use std::collections::BTreeMap;

use super::partition::{ModelPartitionWrite, find};
use super::pinned_batch::ModelPinnedBatch;
use super::{
    CommitNumber, ModelBatch, ModelChange, ModelId, ModelPartition, ModelRead, REV, ReferenceModel,
    ReferenceRow,
};

const CONFLICT: &str = "error 1213";

/// An open transaction. A statement in autocommit mode is one that commits at once.
#[derive(Default)]
pub struct ModelTransaction {
    /// The batch that is pinned for each stream.
    pub pins: BTreeMap<ModelId, ModelPinnedBatch>,
    /// Set once something has happened that must fail the commit. The error must contain this text.
    pub failure: Option<&'static str>,
    /// Set once something has happened whose effect on the transaction the manual does not specify.
    pub undefined: bool,
    /// The writes by table and partition, each with the last commit before the write began.
    writes: BTreeMap<(ModelId, ModelId), (CommitNumber, ModelPartitionWrite)>,
    dependencies: Vec<RowDependency>,
}

/// A row whose state a write relied on.
struct RowDependency {
    table: ModelId,
    partition: ModelId,
    row: ReferenceRow,
    read_after: CommitNumber,
    stamp: Option<ModelId>,
    /// Whether another transaction's change to the row must fail this one. If not, it only may.
    binding: bool,
}

pub enum CommitExpectation {
    Commits,
    /// The commit fails, with an error that contains one of these texts.
    Fails(Vec<&'static str>),
    Undefined,
}

impl ModelTransaction {
    /// The partition's committed rows, with this transaction's writes on top.
    pub fn rows(
        &self,
        reference: &ReferenceModel,
        table: ModelId,
        partition: &ModelPartition,
    ) -> Vec<ReferenceRow> {
        match self.writes.get(&(table, partition.id)) {
            Some((_, write)) => partition.after(write, reference.tables[&table].unique).rows,
            None => partition.contents.rows.clone(),
        }
    }

    pub fn change(&mut self, reference: &ReferenceModel, table: ModelId, change: ModelChange) {
        let partition = reference.tables[&table].partition_of(change.row().key().0);
        let partition = partition.expect("the row was checked").id;
        self.write(reference, table, partition).changes.push(change);
    }

    /// Empties partitions, which also discards the transaction's own earlier writes to them.
    pub fn remove_rows(
        &mut self,
        reference: &ReferenceModel,
        table: ModelId,
        partitions: &[ModelId],
    ) {
        for partition in partitions {
            *self.write(reference, table, *partition) = ModelPartitionWrite {
                is_removal: true,
                changes: Vec::new(),
            };
        }
        for dependency in &mut self.dependencies {
            dependency.binding &= !partitions.contains(&dependency.partition);
        }
    }

    fn write(
        &mut self,
        reference: &ReferenceModel,
        table: ModelId,
        partition: ModelId,
    ) -> &mut ModelPartitionWrite {
        let start = (reference.last_commit, ModelPartitionWrite::default());
        &mut self.writes.entry((table, partition)).or_insert(start).1
    }

    /// Notes that `change` depends on the current state of its row. `by_condition` is true for
    /// UPDATE, DELETE and MERGE, for which the manual promises a conflict.
    pub fn add_dependency(
        &mut self,
        reference: &ReferenceModel,
        id: ModelId,
        change: &ModelChange,
        by_condition: bool,
    ) {
        let (table, row) = (&reference.tables[&id], change.row());
        let partition = table.partition_of(row.key().0);
        let partition = partition.expect("the row was checked");
        let is_own = |(_, write): &(_, ModelPartitionWrite)| {
            let mut changes = write.changes.iter();
            write.is_removal || table.unique && changes.any(|own| own.row().key() == row.key())
        };
        let own_row = self.writes.get(&(id, partition.id)).is_some_and(is_own);
        let may_lose = !matches!(change, ModelChange::Delete(_)) && row.cells.contains_key(&REV);
        self.dependencies.push(RowDependency {
            table: id,
            partition: partition.id,
            row: row.clone(),
            read_after: reference.last_commit,
            stamp: stored_stamp(partition, row, table.unique),
            binding: by_condition && !own_row && !may_lose,
        });
    }

    /// The batch that a read would get. An earlier plain SELECT does not stop a consuming read from
    /// getting the batch that awaits repeating.
    pub fn batch(&self, reference: &ReferenceModel, read: &ModelRead) -> ModelBatch {
        let (stream, table) = reference.stream(read.stream);
        match self.pins.get(&read.stream) {
            Some(pin) if !pin.consumed.is_empty() => pin.batch.clone(),
            Some(pin) => pin.batch.clone().or_repeated(read),
            None => stream.batch(table, read).or_repeated(read),
        }
    }

    /// Pins the read's batch, and notes which partitions it consumes.
    pub fn pin(&mut self, reference: &ReferenceModel, read: &ModelRead) {
        let batch = self.batch(reference, read);
        let pin = ModelPinnedBatch::new(
            &reference.streams[&read.stream],
            batch.clone(),
            reference.last_commit,
        );
        let pin = self.pins.entry(read.stream).or_insert(pin);
        if read.consumes {
            pin.resets_all |= read.resets_all();
            pin.consumed
                .extend(batch.positions_in(read).map(|(id, _)| id));
        }
        pin.batch = batch;
    }

    pub fn writes_to(&self, table: ModelId) -> bool {
        self.writes.keys().any(|(written, _)| *written == table)
    }

    pub fn overwrites(&self, table: ModelId) -> bool {
        let mut writes = self.writes.iter();
        writes.any(|((written, _), (_, write))| *written == table && write.is_removal)
    }

    /// What COMMIT would do now.
    pub fn expectation(&self, reference: &ReferenceModel) -> CommitExpectation {
        if self.undefined {
            return CommitExpectation::Undefined;
        }
        let mut expectation = (self.failure).map_or(CommitExpectation::Commits, |cause| {
            CommitExpectation::Fails(vec![cause])
        });
        for ((table, partition), (start, write)) in &self.writes {
            let Some(table) = reference.tables.get(table) else {
                return CommitExpectation::Fails(vec![""]);
            };
            // An overwrite replaces whatever the partition has at its commit.
            let partition = table.partition(*partition);
            let is_truncated = !write.is_removal && partition.removals(start + 1..).count() > 0;
            if is_truncated || !partition.is_live() {
                expectation = expectation.and(CommitExpectation::Fails(vec![CONFLICT, "dropped"]));
            }
        }
        for dependency in &self.dependencies {
            expectation = expectation.and(dependency.expectation(reference));
        }
        for (id, pin) in &self.pins {
            let (stream, table) = reference.stream(*id);
            expectation = expectation.and(pin.expectation(stream, table));
        }
        expectation
    }

    pub fn commit(self, reference: &mut ReferenceModel) {
        reference.last_commit += 1;
        for (id, pin) in self.pins {
            pin.commit(reference.stream_mut(id));
        }
        for ((id, partition), (_, write)) in self.writes {
            let commit = reference.last_commit;
            let table = reference.table_mut(id);
            let (unique, recorded) = (table.unique, table.binlog.is_some());
            let partition = table.partition_mut(partition);
            partition.commit(commit, &write, unique, recorded);
            if write.is_removal {
                for stream in reference.streams_on(id) {
                    reference.stream_mut(stream).note_removal();
                }
            }
        }
    }
}

impl RowDependency {
    fn expectation(&self, reference: &ReferenceModel) -> CommitExpectation {
        let table = &reference.tables[&self.table];
        let partition = table.partition(self.partition);
        let mut later = partition.versions(self.read_after + 1..);
        if self.binding && self.stamp != stored_stamp(partition, &self.row, table.unique) {
            CommitExpectation::Fails(vec![CONFLICT])
        } else if later.any(|version| version.keys_changed.contains(&self.row.key())) {
            CommitExpectation::Undefined
        } else {
            CommitExpectation::Commits
        }
    }
}

impl CommitExpectation {
    /// Combines two expectations that apply to the same transaction.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Commits, expectation) | (expectation, Self::Commits) => expectation,
            (Self::Undefined, Self::Undefined) => Self::Undefined,
            (Self::Fails(these), Self::Fails(those)) => Self::Fails([these, those].concat()),
            _ => Self::Fails(vec![""]),
        }
    }
}

/// The stamp of the committed row that `row` refers to: the one with the same key or, in a
/// Duplicate Key table, the same stamp.
fn stored_stamp(partition: &ModelPartition, row: &ReferenceRow, unique: bool) -> Option<ModelId> {
    let rows = &partition.contents.rows;
    let stored = match unique {
        true => find(rows, row.key()),
        false => rows.iter().find(|stored| stored.stamp == row.stamp),
    };
    stored.map(|stored| stored.stamp)
}
