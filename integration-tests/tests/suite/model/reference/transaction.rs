//! What a transaction sees, whether it may commit, and what its commit does.

use std::collections::{BTreeMap, BTreeSet};

use super::partition::find;
use super::table::Key;
use super::{Change, Commit, Id, Partition, Position, Progress, REV, Reference, Row};

/// A lone statement is a transaction that commits at once.
#[derive(Default)]
pub struct Transaction {
    /// With their tables, in order.
    pub changes: Vec<(Id, Change)>,
    /// By stream.
    pub pins: BTreeMap<Id, Pin>,
    pub consume_failed: bool,
    /// Something happened whose effect on it the documentation leaves open.
    pub undefined: bool,
    guards: Vec<Guard>,
}

pub struct Pin {
    /// By partition.
    pub positions: BTreeMap<Id, Position>,
    pub consumed: BTreeSet<Id>,
    /// It was consumed through `@reset()`, with no partition named.
    pub resets_all: bool,
    pub is_shortened: bool,
    /// SEEK has moved the stream since.
    pub is_void: bool,
}

/// A key whose state a write relied on.
struct Guard {
    table: Id,
    key: Key,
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
        let mut contents = partition.contents.clone();
        for change in self.changes_to(table, partition) {
            contents.apply(change, reference.tables[&table].unique);
        }
        contents.rows
    }

    /// The stream's pin, which the first call takes.
    pub fn pin(&mut self, reference: &Reference, id: Id, end: Option<Commit>) -> &mut Pin {
        let stream = &reference.streams[&id];
        let partitions = reference.tables[&stream.table].partitions.iter();
        self.pins.entry(id).or_insert_with(|| Pin {
            positions: partitions
                .map(|p| (p.id, stream.position(p).until(end)))
                .collect(),
            consumed: BTreeSet::new(),
            resets_all: false,
            is_shortened: end.is_some(),
            is_void: false,
        })
    }

    /// Notes that `change` was made in the light of its key's state. `by_condition` is for UPDATE,
    /// DELETE and MERGE, for which a conflict is promised.
    pub fn guard(&mut self, reference: &Reference, id: Id, change: &Change, by_condition: bool) {
        let table = &reference.tables[&id];
        let key = change.row().key();
        let partition = table.partition_of(key.0).expect("the row was checked");
        let own_row = self
            .changes_to(id, partition)
            .any(|own| own.row().key() == key);
        let may_lose =
            !matches!(change, Change::Delete(_)) && change.row().cells.contains_key(&REV);
        self.guards.push(Guard {
            table: id,
            key,
            read_after: reference.last_commit,
            stamp: find(&partition.contents.rows, key).map(|row| row.stamp),
            binding: by_condition && table.unique && !own_row && !may_lose,
        });
    }

    pub fn involves(&self, reference: &Reference, table: Id) -> bool {
        self.changes.iter().any(|(written, _)| *written == table)
            || self.pins_table(reference, table)
    }

    pub fn pins_table(&self, reference: &Reference, table: Id) -> bool {
        let mut streams = self.pins.keys().filter_map(|id| reference.streams.get(id));
        streams.any(|stream| stream.table == table)
    }

    /// What COMMIT would do now.
    pub fn fate(&self, reference: &Reference) -> Fate {
        if self.undefined {
            return Fate::Undefined;
        }
        let mut causes = Vec::new();
        let mut undefined = false;
        if self.consume_failed {
            causes.push("");
        }
        for guard in &self.guards {
            let partition = reference.tables[&guard.table].partition_of(guard.key.0);
            let partition = partition.expect("dropping it leaves the transaction undefined");
            let mut later = partition
                .versions
                .iter()
                .filter(|v| v.commit > guard.read_after);
            let stamp = find(&partition.contents.rows, guard.key).map(|row| row.stamp);
            if guard.binding && stamp != guard.stamp {
                causes.push("error 1213");
            } else {
                undefined |= later.any(|version| version.keys_written.contains(&guard.key));
            }
        }
        for (id, pin) in &self.pins {
            if pin.is_void {
                undefined |= pin.consumed.is_empty();
                causes.extend(pin.consumed.first().map(|_| "SEEK"));
                continue;
            }
            let stream = &reference.streams[id];
            let partitions = reference.tables[&stream.table].partitions.iter();
            let mut added = partitions
                .clone()
                .filter(|it| !pin.positions.contains_key(&it.id));
            if pin.resets_all && added.any(|it| stream.position(it).progress.offset > 0) {
                causes.push("target offset already consumed");
            }
            for partition in partitions.filter(|partition| pin.consumed.contains(&partition.id)) {
                let read = pin.positions[&partition.id].progress;
                let now = stream.position(partition).progress;
                if partition.has_records(read.offset + 1..=now.offset) {
                    causes.push("target offset already consumed");
                } else {
                    undefined |= (read.offset, read.owes_initial_rows)
                        != (now.offset, now.owes_initial_rows);
                }
            }
        }
        match (undefined, causes.is_empty()) {
            (false, true) => Fate::Commits,
            (true, true) => Fate::Undefined,
            (false, false) => Fate::Fails(causes),
            (true, false) => Fate::Fails(vec![""]),
        }
    }

    pub fn commit(self, reference: &mut Reference) {
        reference.last_commit += 1;
        for (&id, table) in &mut reference.tables {
            for partition in &mut table.partitions {
                let changes: Vec<_> = self.changes_to(id, partition).collect();
                if !changes.is_empty() {
                    let recorded = table.binlog.is_some();
                    partition.commit(reference.last_commit, &changes, table.unique, recorded);
                }
            }
        }
        for (id, pin) in self.pins {
            let stream = reference.streams.get_mut(&id).expect("the stream exists");
            for partition in pin.consumed {
                let progress = Progress {
                    offset: pin.positions[&partition].head,
                    owes_initial_rows: false,
                    ever_consumed: true,
                };
                stream.progress.insert(partition, progress);
            }
        }
    }

    fn changes_to<'a>(
        &'a self,
        table: Id,
        partition: &Partition,
    ) -> impl Iterator<Item = &'a Change> {
        let here = move |(id, change): &&(Id, Change)| {
            *id == table && partition.holds(change.row().key().0)
        };
        self.changes.iter().filter(here).map(|(_, change)| change)
    }
}
