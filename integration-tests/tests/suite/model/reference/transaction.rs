//! What a transaction sees, whether it may commit, and what its commit does.

use std::collections::BTreeMap;

use super::partition::{Write, find};
use super::pin::Pin;
use super::{Batch, Change, Commit, Id, Partition, REV, Read, Reference, Row};

const CONFLICT: &str = "error 1213";

/// A lone statement is a transaction that commits at once.
#[derive(Default)]
pub struct Transaction {
    /// By stream.
    pub pins: BTreeMap<Id, Pin>,
    /// Something happened that must fail its commit, with an error that mentions this.
    pub failure: Option<&'static str>,
    /// Something happened whose effect on it the documentation leaves open.
    pub undefined: bool,
    /// By table and partition, each with the last commit before it began.
    writes: BTreeMap<(Id, Id), (Commit, Write)>,
    guards: Vec<Guard>,
}

/// A row whose state a write relied on.
struct Guard {
    table: Id,
    partition: Id,
    row: Row,
    read_after: Commit,
    stamp: Option<Id>,
    /// Whether a change by another must fail the transaction, rather than only may.
    binding: bool,
}

pub enum Fate {
    Commits,
    /// With an error that mentions one of these.
    Fails(Vec<&'static str>),
    Undefined,
}

impl Transaction {
    /// The partition's committed rows, with this transaction's writes on top.
    pub fn rows(&self, reference: &Reference, table: Id, partition: &Partition) -> Vec<Row> {
        match self.writes.get(&(table, partition.id)) {
            Some((_, write)) => partition.after(write, reference.tables[&table].unique).rows,
            None => partition.contents.rows.clone(),
        }
    }

    pub fn change(&mut self, reference: &Reference, table: Id, change: Change) {
        let partition = reference.tables[&table].partition_of(change.row().key().0);
        let partition = partition.expect("the row was checked").id;
        self.write(reference, table, partition).changes.push(change);
    }

    /// Empties partitions, of its own earlier writes too.
    pub fn remove_rows(&mut self, reference: &Reference, table: Id, partitions: &[Id]) {
        for partition in partitions {
            *self.write(reference, table, *partition) = Write {
                is_removal: true,
                changes: Vec::new(),
            };
        }
        for guard in &mut self.guards {
            guard.binding &= !partitions.contains(&guard.partition);
        }
    }

    fn write(&mut self, reference: &Reference, table: Id, partition: Id) -> &mut Write {
        let start = (reference.last_commit, Write::default());
        &mut self.writes.entry((table, partition)).or_insert(start).1
    }

    /// Notes that `change` was made in the light of its row's state. `by_condition` is for UPDATE,
    /// DELETE and MERGE, for which a conflict is promised.
    pub fn guard(&mut self, reference: &Reference, id: Id, change: &Change, by_condition: bool) {
        let (table, row) = (&reference.tables[&id], change.row());
        let partition = table.partition_of(row.key().0);
        let partition = partition.expect("the row was checked");
        let is_own = |(_, write): &(_, Write)| {
            let mut changes = write.changes.iter();
            write.is_removal || table.unique && changes.any(|own| own.row().key() == row.key())
        };
        let own_row = self.writes.get(&(id, partition.id)).is_some_and(is_own);
        let may_lose = !matches!(change, Change::Delete(_)) && row.cells.contains_key(&REV);
        self.guards.push(Guard {
            table: id,
            partition: partition.id,
            row: row.clone(),
            read_after: reference.last_commit,
            stamp: stored_stamp(partition, row, table.unique),
            binding: by_condition && !own_row && !may_lose,
        });
    }

    /// The batch that a read would get. A plain SELECT does not keep a consumer from one that is repeated.
    pub fn batch(&self, reference: &Reference, read: &Read) -> Batch {
        let (stream, table) = reference.stream(read.stream);
        match self.pins.get(&read.stream) {
            Some(pin) if !pin.consumed.is_empty() => pin.batch.clone(),
            Some(pin) => pin.batch.clone().or_repeated(read),
            None => stream.batch(table, read).or_repeated(read),
        }
    }

    /// Fixes the read's batch, and takes note of what it consumes.
    pub fn pin(&mut self, reference: &Reference, read: &Read) {
        let batch = self.batch(reference, read);
        let pin = Pin::new(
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

    pub fn writes_to(&self, table: Id) -> bool {
        self.writes.keys().any(|(written, _)| *written == table)
    }

    pub fn overwrites(&self, table: Id) -> bool {
        let mut writes = self.writes.iter();
        writes.any(|((written, _), (_, write))| *written == table && write.is_removal)
    }

    /// What COMMIT would do now.
    pub fn fate(&self, reference: &Reference) -> Fate {
        if self.undefined {
            return Fate::Undefined;
        }
        let mut fate = (self.failure).map_or(Fate::Commits, |cause| Fate::Fails(vec![cause]));
        for ((table, partition), (start, write)) in &self.writes {
            let Some(table) = reference.tables.get(table) else {
                return Fate::Fails(vec![""]);
            };
            // An overwrite replaces whatever the partition has at its commit.
            let partition = table.partition(*partition);
            let is_truncated = !write.is_removal && partition.removals(start + 1..).count() > 0;
            if is_truncated || !partition.is_live() {
                fate = fate.and(Fate::Fails(vec![CONFLICT, "dropped"]));
            }
        }
        for guard in &self.guards {
            fate = fate.and(guard.fate(reference));
        }
        for (id, pin) in &self.pins {
            let (stream, table) = reference.stream(*id);
            fate = fate.and(pin.fate(stream, table));
        }
        fate
    }

    pub fn commit(self, reference: &mut Reference) {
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

impl Guard {
    fn fate(&self, reference: &Reference) -> Fate {
        let table = &reference.tables[&self.table];
        let partition = table.partition(self.partition);
        let mut later = partition.versions(self.read_after + 1..);
        if self.binding && self.stamp != stored_stamp(partition, &self.row, table.unique) {
            Fate::Fails(vec![CONFLICT])
        } else if later.any(|version| version.keys_changed.contains(&self.row.key())) {
            Fate::Undefined
        } else {
            Fate::Commits
        }
    }
}

impl Fate {
    /// The fate of a transaction that both apply to.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Commits, fate) | (fate, Self::Commits) => fate,
            (Self::Undefined, Self::Undefined) => Self::Undefined,
            (Self::Fails(these), Self::Fails(those)) => Self::Fails([these, those].concat()),
            _ => Self::Fails(vec![""]),
        }
    }
}

/// Of the committed row that `row` stands for: the one with its key, or in a Duplicate Key table itself.
fn stored_stamp(partition: &Partition, row: &Row, unique: bool) -> Option<Id> {
    let rows = &partition.contents.rows;
    let stored = match unique {
        true => find(rows, row.key()),
        false => rows.iter().find(|stored| stored.stamp == row.stamp),
    };
    stored.map(|stored| stored.stamp)
}
