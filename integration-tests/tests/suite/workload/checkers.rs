//! One checker for each guarantee. A checker compares the history of operations with the database's
//! final state, and knows nothing of the faults.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::history::{
    ClientAction, ClientOperation, EventsRead, FinalState, OperationHistory, OperationId, RawTso,
    SETUP, WorkloadTable, first_tso_of,
};

/// How far a TSO may be from real time, in microseconds. A leader's clock may differ from a
/// majority's by one second, and that is measured over a network.
const CLOCK_ERROR_MAX: i64 = 2_000_000;

pub type HistoryChecker = fn(&OperationHistory, &FinalState) -> Result<()>;

pub const CHECKERS: [(&str, HistoryChecker); 5] = [
    ("durable", durable),
    ("atomic", atomic),
    ("ordered", ordered),
    ("exactly_once", exactly_once),
    ("fresh", fresh),
];

/// Whatever was acknowledged, or was seen by a read, is still there.
fn durable(history: &OperationHistory, final_state: &FinalState) -> Result<()> {
    let commits = final_state.commits();
    let may_be_dropped = |name: &String| {
        let drops =
            |other: &ClientOperation| matches!(&other.action, ClientAction::Drop(it) if it == name);
        let mut others = history.values();
        others.any(|other| drops(other) && !other.has_failed())
    };
    for (id, operation) in history.iter().filter(|(_, it)| it.is_acknowledged()) {
        let has_lasted = match &operation.action {
            ClientAction::Create(name) => {
                final_state.objects.contains(name) || may_be_dropped(name)
            }
            ClientAction::Drop(name) => !final_state.objects.contains(name),
            ClientAction::Read(read) => read.rows_seen.keys().all(|id| commits.contains_key(id)),
            _ => commits.contains_key(id) || operation.intended_rows() == Some(BTreeMap::new()),
        };
        ensure!(has_lasted, "{id} is undone: {operation:?}");
    }
    Ok(())
}

/// An operation takes effect whole, once and at one TSO, or not at all, and nobody sees a part.
fn atomic(history: &OperationHistory, final_state: &FinalState) -> Result<()> {
    for (id, commit) in final_state.commits() {
        let operation = history.get(&id).context(format!("nobody wrote {id}"))?;
        let is_whole = (operation.intended_rows()).is_none_or(|rows| rows == commit.rows);
        ensure!(
            is_whole && commit.tsos.len() == 1 && !operation.has_failed(),
            "{id} left {commit:?}: {operation:?}"
        );
    }
    for (id, operation) in history {
        let is_valid = match &operation.action {
            ClientAction::Create(name) => {
                !(operation.has_failed() && final_state.objects.contains(name))
            }
            ClientAction::ReadTotals(totals) => totals.iter().all(|total| *total == 0),
            ClientAction::Read(read) => read.rows_seen.iter().all(|(writer, seen)| {
                let intended = history.get(writer).and_then(ClientOperation::intended_rows);
                intended.is_some_and(|rows| rows.get(&WorkloadTable::Events) == Some(seen))
            }),
            _ => true,
        };
        ensure!(is_valid, "{id} shows part of a commit: {operation:?}");
    }
    rows_follow_from_records(final_state)?;
    no_transfer_is_overwritten(history, final_state)
}

fn rows_follow_from_records(final_state: &FinalState) -> Result<()> {
    for (table, records) in &final_state.records {
        let mut replayed = records.iter().rev().map(|(_, row)| *row).collect_vec();
        if *table != WorkloadTable::Delivered {
            replayed = replayed.into_iter().unique_by(|row| row.k).collect();
        }
        let rows = final_state.rows[table].iter().copied();
        same(rows, replayed).context(format!("the rows of {table:?}, against its binlog"))?;
    }
    Ok(())
}

fn no_transfer_is_overwritten(history: &OperationHistory, final_state: &FinalState) -> Result<()> {
    let mut balances = BTreeMap::new();
    for (_, row) in &final_state.records[&WorkloadTable::Accounts] {
        let before = balances.insert(row.k, row.v).unwrap_or(0);
        let amount = match history.get(&row.op).map(|operation| &operation.action) {
            Some(ClientAction::Transfer(moves)) => moves.get(&row.k).copied(),
            _ => (row.op == SETUP).then_some(0),
        };
        ensure!(
            amount == Some(row.v - before),
            "adding {amount:?} to a balance of {before} gave {row:?}"
        );
    }
    Ok(())
}

/// TSOs rise in real time and stay near it. A read sees all commits up to some TSO and no others,
/// so none appears later inside what it read.
fn ordered(history: &OperationHistory, final_state: &FinalState) -> Result<()> {
    let commits = final_state.commits();
    let in_order = commits.iter().map(|(id, commit)| (commit.tso(), *id));
    let mut previous = None;
    let mut latest_start = (i64::MIN, SETUP);
    for (tso, id) in in_order.sorted() {
        let Some(operation) = history.get(&id) else {
            continue;
        };
        ensure!(previous.replace(tso) != Some(tso), "{id} shares TSO {tso}");
        let is_timely = tso >= first_tso_of(operation.began - CLOCK_ERROR_MAX)
            && (tso <= first_tso_of(operation.ended + CLOCK_ERROR_MAX)
                || !operation.is_acknowledged());
        ensure!(is_timely, "{id} has the time of TSO {tso}: {operation:?}");
        let (start, starter) = latest_start;
        ensure!(
            operation.ended > start || !operation.is_acknowledged(),
            "{id} was acknowledged before {starter} began, but has a higher TSO"
        );
        latest_start = latest_start.max((operation.began, id));
    }

    let events = event_tsos(final_state);
    for (id, _, read) in reads(history) {
        let seen = read.rows_seen.keys().filter_map(|id| events.get(id));
        let end = read.before.or(seen.max().map(|last| last + 1));
        for (writer, tso) in events.range(read.from..) {
            ensure!(
                read.rows_seen.contains_key(writer) == (Some(*tso) < end),
                "{id} read up to TSO {end:?}, and is wrong about {writer} at {tso}: {read:?}"
            );
        }
    }
    Ok(())
}

/// The committed batches cover the table's history in order, with no gap and no overlap.
fn exactly_once(_: &OperationHistory, final_state: &FinalState) -> Result<()> {
    let records = |table| final_state.records[&table].iter();
    let written = records(WorkloadTable::Events).map(|(tso, row)| (row.k, *tso));
    let delivered = records(WorkloadTable::Delivered).map(|(_, row)| (row.k, row.v));
    same(delivered, written).context("the keys and TSOs delivered, against those written")?;

    let mut offset = 0;
    for (tso, batch) in &records(WorkloadTable::Delivered).chunk_by(|(tso, _)| *tso) {
        let span = batch.map(|(_, row)| row.v).minmax().into_option();
        let (first, last) = span.expect("a batch has a row");
        ensure!(
            offset < first && last < tso,
            "after offset {offset}, TSO {tso} consumed from {first} to {last}"
        );
        offset = last;
    }

    let mirrored = records(WorkloadTable::Mirror).map(|(_, row)| (row.k, row.v));
    if let Some(change) = mirrored.duplicates().next() {
        bail!("the change {change:?} was mirrored twice");
    }
    let values = |table| final_state.rows[&table].iter().map(|row| (row.k, row.v));
    same(
        values(WorkloadTable::Mirror),
        values(WorkloadTable::Registers),
    )
    .context("the mirror, against its table")
}

/// A read sees every commit that was acknowledged, or that another read had seen, before it began.
fn fresh(history: &OperationHistory, final_state: &FinalState) -> Result<()> {
    let events = event_tsos(final_state);
    let acknowledged = history.iter().filter(|(_, it)| it.is_acknowledged());
    let acknowledged = acknowledged.map(|(id, operation)| (*id, operation.ended));
    let seen = reads(history)
        .flat_map(|(_, reader, read)| read.rows_seen.keys().map(|id| (*id, reader.ended)));
    let known_since = acknowledged.chain(seen).into_grouping_map().min();

    for (id, reader, read) in reads(history).filter(|(_, _, read)| read.before.is_none()) {
        let is_due = |id: &&OperationId| known_since.get(id).is_some_and(|at| *at < reader.began);
        let due = events.range(read.from..).map(|(id, _)| id).filter(is_due);
        let missed = due.filter(|id| !read.rows_seen.contains_key(id));
        let missed = missed.collect_vec();
        ensure!(missed.is_empty(), "{id} missed {missed:?}: {reader:?}");
    }
    Ok(())
}

fn reads(
    history: &OperationHistory,
) -> impl Iterator<Item = (OperationId, &ClientOperation, &EventsRead)> {
    let answered = history.iter().filter(|(_, it)| it.is_acknowledged());
    answered.filter_map(|(id, operation)| match &operation.action {
        ClientAction::Read(read) => Some((*id, operation, read)),
        _ => None,
    })
}

fn event_tsos(final_state: &FinalState) -> BTreeMap<OperationId, RawTso> {
    let records = final_state.records[&WorkloadTable::Events].iter();
    records.map(|(tso, row)| (row.op, *tso)).collect()
}

/// Checks that the two have the same items, each the same number of times.
fn same<T: Ord + std::hash::Hash + std::fmt::Debug>(
    found: impl IntoIterator<Item = T>,
    expected: impl IntoIterator<Item = T>,
) -> Result<()> {
    let (found, expected) = (found.into_iter().counts(), expected.into_iter().counts());
    for item in BTreeSet::from_iter(found.keys().chain(expected.keys())) {
        let [found, expected] = [&found, &expected].map(|counts| counts.get(item).unwrap_or(&0));
        ensure!(
            found == expected,
            "{item:?} is there {found} times, not {expected}"
        );
    }
    Ok(())
}
