//! Tests that each checker can fail, by corrupting a valid history in one way at a time.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

use super::checkers::CHECKERS;
use super::history::WorkloadTable::{Accounts, Delivered, Events, Mirror, Registers};
use super::history::{
    ClientAction, ClientOperation, EventsRead, FinalState, OperationHistory, OperationId,
    OperationOutcome, RawTso, SETUP, WorkloadRow, WorkloadTable, first_tso_of,
};
use crate::servers::trial;

/// A checker's name, a flaw's name, a part of the expected error, and a function that adds the
/// flaw.
type HistoryFlaw = (
    &'static str,
    &'static str,
    &'static str,
    fn(&mut ExampleHistory),
);

#[rustfmt::skip]
const FLAWS: &[HistoryFlaw] = &[
    ("durable", "a_lost_write", "4 is undone", |case| case.erase(Registers, 4, 1)),
    ("durable", "a_lost_batch", "5 is undone", |case| case.erase(Delivered, 5, 2)),
    ("durable", "a_lost_table", "9 is undone", |case| case.final_state.objects.clear()),
    ("durable", "a_drop_undone", "9 is undone", |case| case.at(9).action = ClientAction::Drop("t".into())),
    ("durable", "a_write_lost_after_it_was_read", "3 is undone", |case| {
        case.at(2).outcome = OperationOutcome::Unknown(String::new());
        case.erase(Events, 2, 1);
        case.erase(Accounts, 2, 2);
    }),
    ("atomic", "half_a_write", "1 left", |case| case.erase(Events, 1, 1)),
    ("atomic", "half_a_transaction", "2 left", |case| case.erase(Accounts, 2, 2)),
    ("atomic", "a_failed_write_that_lasts", "1 left", |case| case.at(1).outcome = OperationOutcome::Failed(String::new())),
    ("atomic", "a_write_at_two_tsos", "1 left", |case| case.records(Events)[0].0 -= 1),
    ("atomic", "a_record_without_its_row", "against its binlog", |case| drop(case.final_state.rows.insert(Mirror, vec![]))),
    ("atomic", "a_read_of_half_a_write", "3 shows part", |case| _ = case.read(3).rows_seen.insert(1, 1)),
    ("atomic", "a_wrong_total", "10 shows part", |case| case.at(10).action = ClientAction::ReadTotals(vec![0, 5])),
    ("atomic", "a_lost_update", "to a balance of 0", |case| case.at(2).action = ClientAction::Transfer([(0, -6), (1, 6)].into())),
    ("ordered", "a_falling_tso", "has a higher TSO", |case| case.records(Registers)[0].0 = tso(1) - 1),
    ("ordered", "a_shared_tso", "shares TSO", |case| case.records(Registers)[0].0 = tso(2)),
    ("ordered", "a_tso_from_a_wrong_clock", "has the time", |case| case.records(Mirror)[0].0 = tso(1_000_000)),
    ("ordered", "a_commit_inside_a_window_read", "8 read up to", |case| case.read(8).before = Some(tso(3))),
    ("ordered", "a_read_with_a_hole", "3 read up to", |case| _ = case.read(3).rows_seen.remove(&1)),
    ("exactly_once", "a_gap", "0 times, not 1", |case| case.erase(Delivered, 5, 1)),
    ("exactly_once", "an_overlap", "2 times, not 1", |case| case.write(Delivered, 6, 10, tso(1))),
    ("exactly_once", "a_commit_split_between_batches", "after offset", |case| case.records(Delivered)[1].0 = tso(6)),
    ("exactly_once", "a_change_mirrored_twice", "mirrored twice", |case| case.write(Mirror, 11, 0, 4)),
    ("exactly_once", "a_change_not_mirrored", "the mirror", |case| case.erase(Mirror, 7, 1)),
    ("fresh", "a_stale_read", "3 missed [2]", |case| _ = case.read(3).rows_seen.remove(&2)),
    ("fresh", "a_read_behind_an_earlier_one", "8 missed [2]", |case| {
        case.at(2).outcome = OperationOutcome::Unknown(String::new());
        case.read(8).before = None;
    }),
];

pub fn trials() -> Vec<Trial> {
    let rejects = |&(name, flaw, complaint, add_flaw): &'static HistoryFlaw| {
        trial(&format!("checkers::{name}::rejects_{flaw}"), move || {
            let mut case = ExampleHistory::valid();
            case.check(name)?;
            add_flaw(&mut case);
            let error = case.check(name).err().context("it passed")?;
            ensure!(format!("{error:#}").contains(complaint), "{error:#}");
            Ok(())
        })
    };
    FLAWS.iter().map(rejects).collect()
}

#[derive(Default)]
struct ExampleHistory {
    history: OperationHistory,
    final_state: FinalState,
}

/// Operations run one after the other, 10 ms apart.
fn start(id: OperationId) -> i64 {
    id * 10_000
}

fn tso(id: OperationId) -> RawTso {
    first_tso_of(start(id))
}

impl ExampleHistory {
    fn valid() -> Self {
        let read = |before, seen: &[(OperationId, usize)]| EventsRead {
            from: 1,
            before,
            rows_seen: seen.iter().copied().collect(),
        };
        let actions = [
            ClientAction::Write(Events, 2),
            ClientAction::Transfer([(0, -5), (1, 5)].into()),
            ClientAction::Read(read(None, &[(1, 2), (2, 1)])),
            ClientAction::Write(Registers, 1),
            ClientAction::Consume(Delivered, Some(2)),
            ClientAction::Consume(Delivered, Some(1)),
            ClientAction::Consume(Mirror, Some(1)),
            ClientAction::Read(read(Some(tso(2)), &[(1, 2)])),
            ClientAction::Create("t".into()),
            ClientAction::ReadTotals(vec![0, 0]),
        ];
        let mut case = Self::default();
        for (id, action) in (1..).zip(actions) {
            let operation = ClientOperation {
                frontend: 0,
                began: start(id),
                ended: start(id) + 1,
                action,
                outcome: OperationOutcome::Acknowledged,
            };
            case.history.insert(id, operation);
        }
        for (table, op, k, v) in [
            (Events, 1, 10, 0),
            (Events, 1, 11, 0),
            (Events, 2, 20, 0),
            (Accounts, 2, 0, -5),
            (Accounts, 2, 1, 5),
            (Registers, 4, 0, 4),
            (Delivered, 5, 10, tso(1)),
            (Delivered, 5, 11, tso(1)),
            (Delivered, 6, 20, tso(2)),
            (Mirror, 7, 0, 4),
        ] {
            case.write(table, op, k, v);
        }
        let (k, op, v) = (0, SETUP, 0);
        case.records(Accounts)
            .insert(0, (0, WorkloadRow { k, op, v }));
        case.final_state.objects.insert("t".into());
        case
    }

    fn check(&self, name: &str) -> Result<()> {
        let checker = CHECKERS.iter().find(|checker| checker.0 == name);
        checker.context("no such checker")?.1(&self.history, &self.final_state)
    }

    fn write(&mut self, table: WorkloadTable, op: OperationId, k: i64, v: i64) {
        let row = WorkloadRow { k, op, v };
        self.final_state.rows.entry(table).or_default().push(row);
        self.records(table).push((tso(op), row));
    }

    /// Removes some of an operation's rows, with their records.
    fn erase(&mut self, table: WorkloadTable, op: OperationId, count: usize) {
        let records = self.records(table).extract_if(.., |(_, row)| row.op == op);
        let erased: Vec<_> = records.take(count).map(|(_, row)| row).collect();
        let rows = self.final_state.rows.entry(table).or_default();
        rows.retain(|row| !erased.contains(row));
    }

    fn records(&mut self, table: WorkloadTable) -> &mut Vec<(RawTso, WorkloadRow)> {
        self.final_state.records.entry(table).or_default()
    }

    fn at(&mut self, id: OperationId) -> &mut ClientOperation {
        self.history.get_mut(&id).expect("it is in the history")
    }

    fn read(&mut self, id: OperationId) -> &mut EventsRead {
        match &mut self.at(id).action {
            ClientAction::Read(read) => read,
            other => panic!("{other:?} is no read"),
        }
    }
}
