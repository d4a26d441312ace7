//! What writes do to a partition, and what its history then shows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use super::table::Key;
use super::{Commit, Id, REV, Row, Table, Value};

pub struct Partition {
    pub id: Id,
    pub name: String,
    /// Slot n holds the `part` values 2n and 2n + 1. An unpartitioned table's partition has none.
    pub slot: Option<i64>,
    pub contents: Contents,
    /// One for each commit that wrote here, to any effect or none.
    pub versions: Vec<Version>,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub rows: Vec<Row>,
    /// The sequence value of the delete sign that removed each key.
    deleted_at: BTreeMap<Key, Value>,
}

pub struct Version {
    pub commit: Commit,
    pub rows: Vec<Row>,
    pub records: Vec<Record>,
    pub keys_written: BTreeSet<Key>,
}

pub struct Record {
    pub before: Option<Row>,
    pub after: Option<Row>,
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

/// A row of a stream or of `@incr`.
#[derive(Clone)]
pub struct Event {
    pub kind: Kind,
    pub row: Row,
    pub commit: Commit,
}

/// The numbers are `@incr`'s op codes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Append = 0,
    Delete = 1,
    UpdateBefore = 2,
    UpdateAfter = 3,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    AppendOnly,
    Detail,
    MinDelta,
}

impl Partition {
    pub fn new(id: Id, name: String, slot: Option<i64>) -> Self {
        Self {
            id,
            name,
            slot,
            contents: Contents::default(),
            versions: Vec::new(),
        }
    }

    pub fn holds(&self, part: Value) -> bool {
        self.slot.is_none() || self.slot == part.map(|part| part / 2)
    }

    /// Applies all that one transaction wrote here.
    pub fn commit(&mut self, commit: Commit, changes: &[&Change], unique: bool, recorded: bool) {
        let before = self.contents.clone();
        changes
            .iter()
            .for_each(|change| self.contents.apply(change, unique));
        let keys_written: BTreeSet<_> = changes.iter().map(|change| change.row().key()).collect();
        let mut records = Vec::new();
        if unique {
            records.extend(keys_written.iter().filter_map(|&key| {
                let [before, after] =
                    [&before, &self.contents].map(|side| find(&side.rows, key).cloned());
                let stamp = |row: &Option<Row>| row.as_ref().map(|row| row.stamp);
                (stamp(&before) != stamp(&after)).then_some(Record { before, after })
            }));
        } else {
            for change in changes {
                match change {
                    Change::Delete(gone) => {
                        for version in &mut self.versions {
                            version.rows.retain(|row| row.stamp != gone.stamp);
                        }
                    }
                    added => records.push(Record {
                        before: None,
                        after: Some(added.row().clone()),
                    }),
                }
            }
        }
        if !recorded {
            records.clear();
        }
        self.versions.push(Version {
            commit,
            rows: self.contents.rows.clone(),
            records,
            keys_written,
        });
    }

    /// The last commit that wrote here, or 0.
    pub fn head(&self) -> Commit {
        self.versions.last().map_or(0, |version| version.commit)
    }

    pub fn rows_at(&self, commit: Commit) -> &[Row] {
        let version = self
            .versions
            .iter()
            .rfind(|version| version.commit <= commit);
        version.map_or(&[], |version| &version.rows)
    }

    pub fn records(
        &self,
        commits: impl RangeBounds<Commit>,
    ) -> impl Iterator<Item = (Commit, &Record)> {
        self.versions
            .iter()
            .filter(move |version| commits.contains(&version.commit))
            .flat_map(|version| {
                version
                    .records
                    .iter()
                    .map(|record| (version.commit, record))
            })
    }

    pub fn has_records(&self, commits: impl RangeBounds<Commit>) -> bool {
        self.records(commits).next().is_some()
    }

    /// The changes after commit `start`, up to and including `end`. Those of one key are in order.
    pub fn events(&self, table: &Table, mode: Mode, start: Commit, end: Commit) -> Vec<Event> {
        let records: Vec<_> = self.records(start + 1..=end).collect();
        if mode == Mode::MinDelta && table.unique {
            let mut spans = BTreeMap::new();
            for (commit, record) in records {
                spans.entry(record.key()).or_insert((commit, commit)).1 = commit;
            }
            let net_change = |(key, (first, last))| {
                let [old, new] = [start, end].map(|commit| find(self.rows_at(commit), key));
                let values = |row: Option<&Row>| row.map(|row| table.values(row));
                (values(old) != values(new)).then(|| transition(old, new, first, last))
            };
            return spans.into_iter().filter_map(net_change).flatten().collect();
        }
        records
            .into_iter()
            .flat_map(|(commit, record)| {
                transition(
                    record.before.as_ref(),
                    record.after.as_ref(),
                    commit,
                    commit,
                )
            })
            .filter(|event| mode != Mode::AppendOnly || event.kind == Kind::Append)
            .collect()
    }
}

impl Contents {
    pub fn apply(&mut self, change: &Change, unique: bool) {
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

    fn key(&self) -> Key {
        self.row().key()
    }
}

impl Change {
    pub fn row(&self) -> &Row {
        let (Self::Put(row) | Self::Patch(row) | Self::DeleteSign(row) | Self::Delete(row)) = self;
        row
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["APPEND", "DELETE", "UPDATE_BEFORE", "UPDATE_AFTER"][self as usize]
    }
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::AppendOnly, Self::Detail, Self::MinDelta];

    pub fn name(self) -> &'static str {
        ["APPEND_ONLY", "DETAIL", "MIN_DELTA"][self as usize]
    }
}

pub fn find(rows: &[Row], key: Key) -> Option<&Row> {
    rows.iter().find(|row| row.key() == key)
}

/// How a key's way from `old` to `new`, over the commits `first` to `last`, is reported.
fn transition(old: Option<&Row>, new: Option<&Row>, first: Commit, last: Commit) -> Vec<Event> {
    let event = |kind, row: &Row, commit| Event {
        kind,
        row: row.clone(),
        commit,
    };
    match (old, new) {
        (None, None) => vec![],
        (None, Some(new)) => vec![event(Kind::Append, new, last)],
        (Some(old), None) => vec![event(Kind::Delete, old, last)],
        (Some(old), Some(new)) => vec![
            event(Kind::UpdateBefore, old, first),
            event(Kind::UpdateAfter, new, last),
        ],
    }
}
