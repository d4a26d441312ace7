//! What writes do to a partition, and the records that they leave.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::{Range, RangeBounds};

use super::table::Key;
use super::{Commit, Id, REV, Row, Value};

pub struct Partition {
    pub id: Id,
    pub name: String,
    /// The values of `part` that it holds.
    pub parts: Range<i64>,
    pub status: Status,
    pub contents: Contents,
    /// One for each commit that wrote here, to any effect or none.
    versions: Vec<Version>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Live,
    InRecycleBin,
    /// And not to be recovered.
    Dropped,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub rows: Vec<Row>,
    /// The sequence value of the delete sign that removed each key.
    deleted_at: BTreeMap<Key, Value>,
}

pub struct Version {
    pub commit: Commit,
    rows: Vec<Row>,
    records: Vec<Record>,
    is_removal: bool,
    has_changes: bool,
    /// The keys of the stored rows that the commit aimed at, whether or not it changed them.
    pub keys_changed: BTreeSet<Key>,
}

pub struct Record {
    pub before: Option<Row>,
    pub after: Option<Row>,
    /// Whether it was a removal that took the old row.
    pub by_removal: bool,
}

/// All that one transaction does to a partition.
#[derive(Default)]
pub struct Write {
    /// Whether it first removes every row, as TRUNCATE, INSERT OVERWRITE and DROP PARTITION do.
    pub is_removal: bool,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug)]
pub enum Change {
    Put(Row),
    /// Sets only the row's own cells.
    Patch(Row),
    DeleteSign(Row),
    /// Removes a row that was read from the table.
    Delete(Row),
}

impl Partition {
    pub fn new(id: Id, name: String, parts: Range<i64>) -> Self {
        Self {
            id,
            name,
            parts,
            status: Status::Live,
            contents: Contents::default(),
            versions: Vec::new(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.status == Status::Live
    }

    pub fn holds(&self, part: Value) -> bool {
        part.is_some_and(|part| self.parts.contains(&part))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.parts.clone().any(|part| other.holds(Some(part)))
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.parts.clone().all(|part| self.holds(Some(part)))
    }

    /// What it would hold if the write committed now.
    pub fn after(&self, write: &Write, unique: bool) -> Contents {
        let mut contents = match write.is_removal {
            true => Contents::default(),
            false => self.contents.clone(),
        };
        for change in &write.changes {
            contents.apply(change, unique);
        }
        contents
    }

    pub fn commit(&mut self, commit: Commit, write: &Write, unique: bool, recorded: bool) {
        let after = self.after(write, unique);
        let before = mem::replace(&mut self.contents, after).rows;
        let rows = self.contents.rows.clone();
        let records = match (recorded, unique) {
            (false, _) => Vec::new(),
            (true, true) => records_by_key(&before, &rows, write.is_removal),
            (true, false) => records_by_row(&before, write),
        };
        let changes = write.changes.iter();
        let changes = changes.filter(|change| unique || matches!(change, Change::Delete(_)));
        self.versions.push(Version {
            commit,
            rows,
            records,
            is_removal: write.is_removal,
            has_changes: !write.changes.is_empty(),
            keys_changed: changes.map(|change| change.row().key()).collect(),
        });
    }

    /// The last commit that wrote here, or that removed what had been written. 0 if there is none.
    pub fn head(&self) -> Commit {
        let last_write = self.last_write();
        let removal = self.removals(last_write + 1..).next();
        removal.filter(|_| last_write > 0).unwrap_or(last_write)
    }

    pub fn last_write(&self) -> Commit {
        let version = self.versions.iter().rfind(|version| version.has_changes);
        version.map_or(0, |version| version.commit)
    }

    pub fn dropped_at(&self) -> Option<Commit> {
        self.removals(..).last().filter(|_| !self.is_live())
    }

    pub fn rows_at(&self, commit: Commit) -> &[Row] {
        let version = self
            .versions
            .iter()
            .rfind(|version| version.commit <= commit);
        version.map_or(&[], |version| &version.rows)
    }

    pub fn versions(&self, commits: impl RangeBounds<Commit>) -> impl Iterator<Item = &Version> {
        let versions = self.versions.iter();
        versions.filter(move |version| commits.contains(&version.commit))
    }

    /// The commits that truncated, overwrote or dropped it.
    pub fn removals(&self, commits: impl RangeBounds<Commit>) -> impl Iterator<Item = Commit> {
        let removals = self.versions(commits).filter(|version| version.is_removal);
        removals.map(|version| version.commit)
    }

    pub fn records(
        &self,
        commits: impl RangeBounds<Commit>,
    ) -> impl Iterator<Item = (Commit, &Record)> {
        self.versions(commits)
            .flat_map(|it| it.records.iter().map(|record| (it.commit, record)))
    }

    pub fn has_records(&self, commits: impl RangeBounds<Commit>) -> bool {
        self.records(commits).next().is_some()
    }
}

impl Contents {
    fn apply(&mut self, change: &Change, unique: bool) {
        let row = change.row();
        if !unique {
            match change {
                Change::Delete(_) => self.rows.retain(|stored| stored.stamp != row.stamp),
                _ => self.rows.push(row.clone()),
            }
            return;
        }
        let key = row.key();
        let stored = find(&self.rows, key).cloned();
        let sequence = row.cells.get(&REV).copied();
        let to_reach = match &stored {
            Some(stored) => stored.cells.get(&REV).copied().flatten(),
            None => self.deleted_at.get(&key).copied().flatten(),
        };
        if !matches!(change, Change::Delete(_)) && sequence.is_some_and(|value| value < to_reach) {
            return;
        }
        self.rows.retain(|stored| stored.key() != key);
        self.deleted_at.remove(&key);
        match change {
            Change::Put(_) => self.rows.push(row.clone()),
            Change::Patch(_) => {
                let mut cells = stored.map(|stored| stored.cells).unwrap_or_default();
                cells.extend(&row.cells);
                self.rows.push(Row { cells, ..*row });
            }
            Change::DeleteSign(_) => _ = self.deleted_at.insert(key, sequence.flatten()),
            Change::Delete(_) => {}
        }
    }
}

impl Record {
    /// The new row, or the old one of a delete.
    pub fn row(&self) -> &Row {
        self.after
            .as_ref()
            .or(self.before.as_ref())
            .expect("a record has a row")
    }
}

impl Change {
    pub fn row(&self) -> &Row {
        let (Self::Put(row) | Self::Patch(row) | Self::DeleteSign(row) | Self::Delete(row)) = self;
        row
    }
}

pub fn find(rows: &[Row], key: Key) -> Option<&Row> {
    rows.iter().find(|row| row.key() == key)
}

/// A Unique Key table records each key that the commit wrote or deleted, once.
fn records_by_key(before: &[Row], after: &[Row], is_removal: bool) -> Vec<Record> {
    let keys: BTreeSet<_> = before.iter().chain(after).map(Row::key).collect();
    let records = keys.into_iter().filter_map(|key| {
        let [before, after] = [before, after].map(|rows| find(rows, key).cloned());
        let stamp = |row: &Option<Row>| row.as_ref().map(|row| row.stamp);
        (stamp(&before) != stamp(&after)).then_some(Record {
            by_removal: is_removal && before.is_some(),
            before,
            after,
        })
    });
    records.collect()
}

/// A Duplicate Key table records each row that comes, and each that goes.
fn records_by_row(before: &[Row], write: &Write) -> Vec<Record> {
    let record = |before: Option<&Row>, after: Option<&Row>, by_removal| Record {
        before: before.cloned(),
        after: after.cloned(),
        by_removal,
    };
    let removed = before.iter().filter(|_| write.is_removal);
    let removed = removed.map(|row| record(Some(row), None, true));
    let changed = write.changes.iter().map(|change| match change {
        Change::Delete(row) => record(Some(row), None, false),
        _ => record(None, Some(change.row()), false),
    });
    removed.chain(changed).collect()
}
