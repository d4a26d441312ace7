//! The rows that a stream or `@incr` makes of binlog records.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use itertools::Itertools;

use super::{Commit, Id, Partition, Row, Table};

/// A row of a stream or of `@incr`.
#[derive(Clone)]
pub struct Event {
    pub kind: Kind,
    pub row: Row,
    /// The commit whose TSO it has, if the documentation says which.
    pub commit: Option<Commit>,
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

/// A partition's commits after `start`, up to and including `end`.
pub struct Window<'a> {
    pub partition: &'a Partition,
    pub start: Commit,
    pub end: Commit,
    /// The deletes of the removals up to this commit are left out.
    pub removals_after: Commit,
}

/// A record as one reader sees it.
struct Step<'a> {
    commit: Commit,
    before: Option<&'a Row>,
    after: Option<&'a Row>,
    by_removal: bool,
    /// The same for a partition's records from one removal up to the next.
    generation: (Id, Option<Commit>),
    /// The first removal of its partition in the window, among those that are not left out.
    first_removal: Option<Commit>,
}

/// The events of one key are in order.
pub fn events(table: &Table, windows: &[Window], mode: Mode) -> Vec<Event> {
    let sees_removals = windows.iter().all(|it| it.removals_after < Commit::MAX);
    let steps = windows.iter().flat_map(Window::steps);
    let steps = steps.sorted_by_key(|step| step.commit);
    match mode {
        Mode::Detail => steps.flat_map(|step| step.events()).collect(),
        Mode::AppendOnly => steps
            .flat_map(|step| step.events())
            .filter(|event| event.kind == Kind::Append)
            .collect(),
        Mode::MinDelta if table.unique => {
            let by_key = group(steps, |step| step.row().key());
            let outcome = |steps: Vec<Step>| {
                if sees_removals {
                    return net_change(table, &steps);
                }
                // An append after a removal takes the place of the change that was pending before it.
                let generations = steps.chunk_by(|a, b| a.generation == b.generation);
                let mut changes = generations.map(|steps| net_change(table, steps));
                changes.rfind(|it| !it.is_empty()).unwrap_or_default()
            };
            by_key.flat_map(outcome).collect()
        }
        Mode::MinDelta => {
            // An append after a removal that was left out stays an append.
            let equal_rows = group(steps, |step| {
                let generation = (!sees_removals).then_some(step.generation);
                (table.values(step.row()), generation)
            });
            equal_rows.flat_map(cancel).collect()
        }
    }
}

impl<'a> Window<'a> {
    /// The commit of each record. An overwrite counts each row that it removed and each that it wrote.
    pub fn record_commits(&self) -> Vec<Commit> {
        let commits = self.steps().flat_map(|step| {
            let counts_twice = step.by_removal && step.before.and(step.after).is_some();
            repeat_n(step.commit, 1 + usize::from(counts_twice))
        });
        commits.collect()
    }

    fn steps(&self) -> impl Iterator<Item = Step<'a>> {
        let (partition, commits) = (self.partition, self.start + 1..=self.end);
        let is_seen = |removal: &Commit| *removal > self.removals_after;
        let first_removal = partition.removals(commits.clone()).find(is_seen);
        let records = partition.records(commits);
        let steps = records.map(move |(commit, record)| Step {
            commit,
            before: (record.before.as_ref()).filter(|_| !record.by_removal || is_seen(&commit)),
            after: record.after.as_ref(),
            generation: (partition.id, partition.removals(..=commit).last()),
            by_removal: record.by_removal,
            first_removal,
        });
        steps.filter(|step| step.before.or(step.after).is_some())
    }
}

impl Step<'_> {
    fn row(&self) -> &Row {
        self.after.or(self.before).expect("a step has a row")
    }

    fn events(&self) -> Vec<Event> {
        transition(self.before, self.commit, self.after, self.commit)
    }
}

/// Compares a key before its first step with the key after its last.
fn net_change(table: &Table, steps: &[Step]) -> Vec<Event> {
    let (first, last) = (&steps[0], &steps[steps.len() - 1]);
    let values = |row: Option<&Row>| row.map(|row| table.values(row));
    if values(first.before) == values(last.after) {
        return Vec::new();
    }
    let old_commit = first.first_removal.unwrap_or(match last.after {
        Some(_) => first.commit,
        None => last.commit,
    });
    transition(first.before, old_commit, last.after, last.commit)
}

/// Cancels the appends and deletes of equal rows in pairs. It is open which ones are left.
fn cancel(steps: Vec<Step>) -> Vec<Event> {
    let events = steps.iter().flat_map(|step| {
        let old_commit = step.first_removal.unwrap_or(step.commit);
        transition(step.before, old_commit, step.after, step.commit)
    });
    let (appends, deletes): (Vec<_>, Vec<_>) = events.partition(|it| it.kind == Kind::Append);
    let pairs = appends.len().min(deletes.len());
    let left = [appends, deletes].into_iter();
    left.flat_map(|events| events.into_iter().skip(pairs))
        .update(|event| event.commit = event.commit.filter(|_| pairs == 0))
        .collect()
}

fn transition(
    old: Option<&Row>,
    old_commit: Commit,
    new: Option<&Row>,
    new_commit: Commit,
) -> Vec<Event> {
    let event = |kind, row: &Row, commit| Event {
        kind,
        row: row.clone(),
        commit: Some(commit),
    };
    match (old, new) {
        (None, None) => vec![],
        (None, Some(new)) => vec![event(Kind::Append, new, new_commit)],
        (Some(old), None) => vec![event(Kind::Delete, old, old_commit)],
        (Some(old), Some(new)) => vec![
            event(Kind::UpdateBefore, old, old_commit),
            event(Kind::UpdateAfter, new, new_commit),
        ],
    }
}

/// Unlike a hash map's, these groups come in the same order on every run of a seed.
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
