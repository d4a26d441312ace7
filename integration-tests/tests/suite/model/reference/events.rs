//! The rows that a stream or `@incr` makes of binlog records.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use itertools::Itertools;

use super::{CommitNumber, ModelId, ModelPartition, ModelTable, ReferenceRow};

/// A row of a stream or of `@incr`.
#[derive(Clone)]
pub struct ModelEvent {
    pub kind: ModelEventKind,
    pub row: ReferenceRow,
    /// The commit whose TSO the row carries, if the manual specifies one.
    pub commit: Option<CommitNumber>,
}

/// The numbers are `@incr`'s op codes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelEventKind {
    Append = 0,
    Delete = 1,
    UpdateBefore = 2,
    UpdateAfter = 3,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelStreamType {
    AppendOnly,
    Detail,
    MinDelta,
}

/// A partition's commits after `start`, up to and including `end`.
pub struct CommitRange<'a> {
    pub partition: &'a ModelPartition,
    pub start: CommitNumber,
    pub end: CommitNumber,
    /// The deletes of the removals up to this commit are left out.
    pub removals_after: CommitNumber,
}

/// A record as one reader sees it.
struct VisibleRecord<'a> {
    commit: CommitNumber,
    before: Option<&'a ReferenceRow>,
    after: Option<&'a ReferenceRow>,
    by_removal: bool,
    /// A value that is shared by a partition's records from one removal up to the next.
    generation: (ModelId, Option<CommitNumber>),
    /// The partition's first removal in the range, not counting those whose deletes are left out.
    first_removal: Option<CommitNumber>,
}

/// Turns the records in `ranges` into events. The events of each key are in commit order.
pub fn events(
    table: &ModelTable,
    ranges: &[CommitRange],
    mode: ModelStreamType,
) -> Vec<ModelEvent> {
    let sees_removals = ranges
        .iter()
        .all(|it| it.removals_after < CommitNumber::MAX);
    let records = ranges.iter().flat_map(CommitRange::records);
    let records = records.sorted_by_key(|record| record.commit);
    match mode {
        ModelStreamType::Detail => records.flat_map(|record| record.events()).collect(),
        ModelStreamType::AppendOnly => records
            .flat_map(|record| record.events())
            .filter(|event| event.kind == ModelEventKind::Append)
            .collect(),
        ModelStreamType::MinDelta if table.unique => {
            let by_key = group(records, |record| record.row().key());
            let outcome = |records: Vec<VisibleRecord>| {
                if sees_removals {
                    return net_change(table, &records);
                }
                // An append after a removal takes the place of the change that was pending before
                // it.
                let generations = records.chunk_by(|a, b| a.generation == b.generation);
                let mut changes = generations.map(|records| net_change(table, records));
                changes.rfind(|it| !it.is_empty()).unwrap_or_default()
            };
            by_key.flat_map(outcome).collect()
        }
        ModelStreamType::MinDelta => {
            // An append after a removal that was left out stays an append.
            let equal_rows = group(records, |record| {
                let generation = (!sees_removals).then_some(record.generation);
                (table.values(record.row()), generation)
            });
            equal_rows.flat_map(cancel).collect()
        }
    }
}

impl<'a> CommitRange<'a> {
    /// The commit of each record. An overwrite counts each row that it removed and each that it
    /// wrote.
    pub fn record_commits(&self) -> Vec<CommitNumber> {
        let commits = self.records().flat_map(|record| {
            let counts_twice = record.by_removal && record.before.and(record.after).is_some();
            repeat_n(record.commit, 1 + usize::from(counts_twice))
        });
        commits.collect()
    }

    fn records(&self) -> impl Iterator<Item = VisibleRecord<'a>> {
        let (partition, commits) = (self.partition, self.start + 1..=self.end);
        let is_seen = |removal: &CommitNumber| *removal > self.removals_after;
        let first_removal = partition.removals(commits.clone()).find(is_seen);
        let records = partition.records(commits);
        let records = records.map(move |(commit, record)| VisibleRecord {
            commit,
            before: (record.before.as_ref()).filter(|_| !record.by_removal || is_seen(&commit)),
            after: record.after.as_ref(),
            generation: (partition.id, partition.removals(..=commit).last()),
            by_removal: record.by_removal,
            first_removal,
        });
        records.filter(|record| record.before.or(record.after).is_some())
    }
}

impl VisibleRecord<'_> {
    fn row(&self) -> &ReferenceRow {
        self.after.or(self.before).expect("a step has a row")
    }

    fn events(&self) -> Vec<ModelEvent> {
        transition(self.before, self.commit, self.after, self.commit)
    }
}

/// The net change of one key, from before its first record to after its last.
fn net_change(table: &ModelTable, records: &[VisibleRecord]) -> Vec<ModelEvent> {
    let (first, last) = (&records[0], &records[records.len() - 1]);
    let values = |row: Option<&ReferenceRow>| row.map(|row| table.values(row));
    if values(first.before) == values(last.after) {
        return Vec::new();
    }
    let old_commit = first.first_removal.unwrap_or(match last.after {
        Some(_) => first.commit,
        None => last.commit,
    });
    transition(first.before, old_commit, last.after, last.commit)
}

/// Cancels the appends and deletes of equal rows in pairs. Which ones remain is unspecified.
fn cancel(records: Vec<VisibleRecord>) -> Vec<ModelEvent> {
    let events = records.iter().flat_map(|record| {
        let old_commit = record.first_removal.unwrap_or(record.commit);
        transition(record.before, old_commit, record.after, record.commit)
    });
    let (appends, deletes): (Vec<_>, Vec<_>) =
        events.partition(|it| it.kind == ModelEventKind::Append);
    let pairs = appends.len().min(deletes.len());
    let left = [appends, deletes].into_iter();
    left.flat_map(|events| events.into_iter().skip(pairs))
        .update(|event| event.commit = event.commit.filter(|_| pairs == 0))
        .collect()
}

fn transition(
    old: Option<&ReferenceRow>,
    old_commit: CommitNumber,
    new: Option<&ReferenceRow>,
    new_commit: CommitNumber,
) -> Vec<ModelEvent> {
    let event = |kind, row: &ReferenceRow, commit| ModelEvent {
        kind,
        row: row.clone(),
        commit: Some(commit),
    };
    match (old, new) {
        (None, None) => vec![],
        (None, Some(new)) => vec![event(ModelEventKind::Append, new, new_commit)],
        (Some(old), None) => vec![event(ModelEventKind::Delete, old, old_commit)],
        (Some(old), Some(new)) => vec![
            event(ModelEventKind::UpdateBefore, old, old_commit),
            event(ModelEventKind::UpdateAfter, new, new_commit),
        ],
    }
}

/// Groups items by key. Unlike a hash map, this gives the same order on every run of a seed.
fn group<T, K: Ord>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> impl Iterator<Item = Vec<T>> {
    let mut groups: BTreeMap<K, Vec<T>> = BTreeMap::new();
    for item in items {
        groups.entry(key(&item)).or_default().push(item);
    }
    groups.into_values()
}

impl ModelEventKind {
    pub fn name(self) -> &'static str {
        ["APPEND", "DELETE", "UPDATE_BEFORE", "UPDATE_AFTER"][self as usize]
    }
}

impl ModelStreamType {
    pub const ALL: [Self; 3] = [Self::AppendOnly, Self::Detail, Self::MinDelta];

    pub fn name(self) -> &'static str {
        ["APPEND_ONLY", "DETAIL", "MIN_DELTA"][self as usize]
    }
}
