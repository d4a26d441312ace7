//! What writes do to a partition, and the records that they leave.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::{Range, RangeBounds};

use super::table::ModelKey;
use super::{CommitNumber, ModelId, ModelValue, REV, ReferenceRow};

pub struct ModelPartition {
    pub id: ModelId,
    pub name: String,
    /// The values of the column `part` that the partition holds.
    pub parts: Range<i64>,
    pub status: ModelPartitionStatus,
    pub contents: PartitionContents,
    /// One version for each commit that wrote to the partition, even if it changed nothing.
    versions: Vec<ModelVersion>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelPartitionStatus {
    Live,
    InRecycleBin,
    /// Dropped, and no longer recoverable.
    Dropped,
}

#[derive(Clone, Default)]
pub struct PartitionContents {
    pub rows: Vec<ReferenceRow>,
    /// The sequence value of the delete sign that removed each key.
    deleted_at: BTreeMap<ModelKey, ModelValue>,
}

pub struct ModelVersion {
    pub commit: CommitNumber,
    rows: Vec<ReferenceRow>,
    records: Vec<ReferenceRecord>,
    is_removal: bool,
    has_changes: bool,
    /// The keys of the stored rows that the commit targeted, whether or not it changed them.
    pub keys_changed: BTreeSet<ModelKey>,
}

pub struct ReferenceRecord {
    pub before: Option<ReferenceRow>,
    pub after: Option<ReferenceRow>,
    /// Whether the old row was deleted by a removal.
    pub by_removal: bool,
}

/// All that one transaction does to a partition.
#[derive(Default)]
pub struct ModelPartitionWrite {
    /// Whether it first removes every row, as TRUNCATE, INSERT OVERWRITE and DROP PARTITION do.
    pub is_removal: bool,
    pub changes: Vec<ModelChange>,
}

#[derive(Clone, Debug)]
pub enum ModelChange {
    Put(ReferenceRow),
    /// A partial update, which sets only the cells that the row has.
    Patch(ReferenceRow),
    DeleteSign(ReferenceRow),
    /// Removes a row that was read from the table.
    Delete(ReferenceRow),
}

impl ModelPartition {
    pub fn new(id: ModelId, name: String, parts: Range<i64>) -> Self {
        Self {
            id,
            name,
            parts,
            status: ModelPartitionStatus::Live,
            contents: PartitionContents::default(),
            versions: Vec::new(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.status == ModelPartitionStatus::Live
    }

    pub fn holds(&self, part: ModelValue) -> bool {
        part.is_some_and(|part| self.parts.contains(&part))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.parts.clone().any(|part| other.holds(Some(part)))
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.parts.clone().all(|part| self.holds(Some(part)))
    }

    /// What the partition would hold if `write` committed now.
    pub fn after(&self, write: &ModelPartitionWrite, unique: bool) -> PartitionContents {
        let mut contents = match write.is_removal {
            true => PartitionContents::default(),
            false => self.contents.clone(),
        };
        for change in &write.changes {
            contents.apply(change, unique);
        }
        contents
    }

    pub fn commit(
        &mut self,
        commit: CommitNumber,
        write: &ModelPartitionWrite,
        unique: bool,
        recorded: bool,
    ) {
        let after = self.after(write, unique);
        let before = mem::replace(&mut self.contents, after).rows;
        let rows = self.contents.rows.clone();
        let records = match (recorded, unique) {
            (false, _) => Vec::new(),
            (true, true) => records_by_key(&before, &rows, write.is_removal),
            (true, false) => records_by_row(&before, write),
        };
        let changes = write.changes.iter();
        let changes = changes.filter(|change| unique || matches!(change, ModelChange::Delete(_)));
        self.versions.push(ModelVersion {
            commit,
            rows,
            records,
            is_removal: write.is_removal,
            has_changes: !write.changes.is_empty(),
            keys_changed: changes.map(|change| change.row().key()).collect(),
        });
    }

    /// The partition's last write, or the first removal after it. 0 if it was never written.
    pub fn head(&self) -> CommitNumber {
        let last_write = self.last_write();
        let removal = self.removals(last_write + 1..).next();
        removal.filter(|_| last_write > 0).unwrap_or(last_write)
    }

    pub fn last_write(&self) -> CommitNumber {
        let version = self.versions.iter().rfind(|version| version.has_changes);
        version.map_or(0, |version| version.commit)
    }

    pub fn dropped_at(&self) -> Option<CommitNumber> {
        self.removals(..).last().filter(|_| !self.is_live())
    }

    pub fn rows_at(&self, commit: CommitNumber) -> &[ReferenceRow] {
        let version = self
            .versions
            .iter()
            .rfind(|version| version.commit <= commit);
        version.map_or(&[], |version| &version.rows)
    }

    pub fn versions(
        &self,
        commits: impl RangeBounds<CommitNumber>,
    ) -> impl Iterator<Item = &ModelVersion> {
        let versions = self.versions.iter();
        versions.filter(move |version| commits.contains(&version.commit))
    }

    /// The commits that truncated, overwrote or dropped the partition.
    pub fn removals(
        &self,
        commits: impl RangeBounds<CommitNumber>,
    ) -> impl Iterator<Item = CommitNumber> {
        let removals = self.versions(commits).filter(|version| version.is_removal);
        removals.map(|version| version.commit)
    }

    pub fn records(
        &self,
        commits: impl RangeBounds<CommitNumber>,
    ) -> impl Iterator<Item = (CommitNumber, &ReferenceRecord)> {
        self.versions(commits)
            .flat_map(|it| it.records.iter().map(|record| (it.commit, record)))
    }

    pub fn has_records(&self, commits: impl RangeBounds<CommitNumber>) -> bool {
        self.records(commits).next().is_some()
    }
}

impl PartitionContents {
    fn apply(&mut self, change: &ModelChange, unique: bool) {
        let row = change.row();
        if !unique {
            match change {
                ModelChange::Delete(_) => self.rows.retain(|stored| stored.stamp != row.stamp),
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
        if !matches!(change, ModelChange::Delete(_))
            && sequence.is_some_and(|value| value < to_reach)
        {
            return;
        }
        self.rows.retain(|stored| stored.key() != key);
        self.deleted_at.remove(&key);
        match change {
            ModelChange::Put(_) => self.rows.push(row.clone()),
            ModelChange::Patch(_) => {
                let mut cells = stored.map(|stored| stored.cells).unwrap_or_default();
                cells.extend(&row.cells);
                self.rows.push(ReferenceRow { cells, ..*row });
            }
            ModelChange::DeleteSign(_) => _ = self.deleted_at.insert(key, sequence.flatten()),
            ModelChange::Delete(_) => {}
        }
    }
}

impl ReferenceRecord {
    /// The new row, or the old one of a delete.
    pub fn row(&self) -> &ReferenceRow {
        self.after
            .as_ref()
            .or(self.before.as_ref())
            .expect("a record has a row")
    }
}

impl ModelChange {
    pub fn row(&self) -> &ReferenceRow {
        let (Self::Put(row) | Self::Patch(row) | Self::DeleteSign(row) | Self::Delete(row)) = self;
        row
    }
}

pub fn find(rows: &[ReferenceRow], key: ModelKey) -> Option<&ReferenceRow> {
    rows.iter().find(|row| row.key() == key)
}

/// A Unique Key table records each key that the commit wrote or deleted, once.
fn records_by_key(
    before: &[ReferenceRow],
    after: &[ReferenceRow],
    is_removal: bool,
) -> Vec<ReferenceRecord> {
    let keys: BTreeSet<_> = before.iter().chain(after).map(ReferenceRow::key).collect();
    let records = keys.into_iter().filter_map(|key| {
        let [before, after] = [before, after].map(|rows| find(rows, key).cloned());
        let stamp = |row: &Option<ReferenceRow>| row.as_ref().map(|row| row.stamp);
        (stamp(&before) != stamp(&after)).then_some(ReferenceRecord {
            by_removal: is_removal && before.is_some(),
            before,
            after,
        })
    });
    records.collect()
}

/// A Duplicate Key table records each row that is inserted, and each that is deleted.
fn records_by_row(before: &[ReferenceRow], write: &ModelPartitionWrite) -> Vec<ReferenceRecord> {
    let record =
        |before: Option<&ReferenceRow>, after: Option<&ReferenceRow>, by_removal| ReferenceRecord {
            before: before.cloned(),
            after: after.cloned(),
            by_removal,
        };
    let removed = before.iter().filter(|_| write.is_removal);
    let removed = removed.map(|row| record(Some(row), None, true));
    let changed = write.changes.iter().map(|change| match change {
        ModelChange::Delete(row) => record(Some(row), None, false),
        _ => record(None, Some(change.row()), false),
    });
    removed.chain(changed).collect()
}
