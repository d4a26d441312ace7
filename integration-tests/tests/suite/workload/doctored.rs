//! Shows that each checker can fail: a sound history is doctored in one way at a time.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;

use super::checkers::CHECKERS;
use super::history::Table::{Accounts, Delivered, Events, Mirror, Registers};
use super::history::{
    Action, Evidence, History, Id, Operation, Outcome, Read, Row, SETUP, Table, Tso, first_tso_of,
};
use crate::servers::trial;

/// A checker, a flaw, what the checker must say of it, and how it is made.
type Flaw = (&'static str, &'static str, &'static str, fn(&mut Case));

#[rustfmt::skip]
const FLAWS: &[Flaw] = &[
    ("durable", "a_lost_write", "4 is undone", |case| case.erase(Registers, 4, 1)),
    ("durable", "a_lost_batch", "5 is undone", |case| case.erase(Delivered, 5, 2)),
    ("durable", "a_lost_table", "9 is undone", |case| case.evidence.objects.clear()),
    ("durable", "a_drop_undone", "9 is undone", |case| case.at(9).action = Action::Drop("t".into())),
    ("durable", "a_write_lost_after_it_was_read", "3 is undone", |case| {
        case.at(2).outcome = Outcome::Unknown(String::new());
        case.erase(Events, 2, 1);
        case.erase(Accounts, 2, 2);
    }),
    ("atomic", "half_a_write", "1 left", |case| case.erase(Events, 1, 1)),
    ("atomic", "half_a_transaction", "2 left", |case| case.erase(Accounts, 2, 2)),
    ("atomic", "a_failed_write_that_lasts", "1 left", |case| case.at(1).outcome = Outcome::Failed(String::new())),
    ("atomic", "a_write_at_two_tsos", "1 left", |case| case.records(Events)[0].0 -= 1),
    ("atomic", "a_record_without_its_row", "against its binlog", |case| drop(case.evidence.rows.insert(Mirror, vec![]))),
    ("atomic", "a_read_of_half_a_write", "3 shows part", |case| _ = case.read(3).rows_seen.insert(1, 1)),
    ("atomic", "a_wrong_total", "10 shows part", |case| case.at(10).action = Action::Audit(vec![0, 5])),
    ("atomic", "a_lost_update", "to a balance of 0", |case| case.at(2).action = Action::Transfer([(0, -6), (1, 6)].into())),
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
        case.at(2).outcome = Outcome::Unknown(String::new());
        case.read(8).before = None;
    }),
];

pub fn trials() -> Vec<Trial> {
    let rejects = |&(name, flaw, complaint, doctor): &'static Flaw| {
        trial(&format!("checkers::{name}::rejects_{flaw}"), move || {
            let mut case = Case::sound();
            case.check(name)?;
            doctor(&mut case);
            let error = case.check(name).err().context("it passed")?;
            ensure!(format!("{error:#}").contains(complaint), "{error:#}");
            Ok(())
        })
    };
    FLAWS.iter().map(rejects).collect()
}

#[derive(Default)]
struct Case {
    history: History,
    evidence: Evidence,
}

/// Operations run one after the other, 10 ms apart.
fn start(id: Id) -> i64 {
    id * 10_000
}

fn tso(id: Id) -> Tso {
    first_tso_of(start(id))
}

impl Case {
    fn sound() -> Self {
        let read = |before, seen: &[(Id, usize)]| Read {
            from: 1,
            before,
            rows_seen: seen.iter().copied().collect(),
        };
        let actions = [
            Action::Write(Events, 2),
            Action::Transfer([(0, -5), (1, 5)].into()),
            Action::Read(read(None, &[(1, 2), (2, 1)])),
            Action::Write(Registers, 1),
            Action::Consume(Delivered, Some(2)),
            Action::Consume(Delivered, Some(1)),
            Action::Consume(Mirror, Some(1)),
            Action::Read(read(Some(tso(2)), &[(1, 2)])),
            Action::Create("t".into()),
            Action::Audit(vec![0, 0]),
        ];
        let mut case = Self::default();
        for (id, action) in (1..).zip(actions) {
            let operation = Operation {
                frontend: 0,
                began: start(id),
                ended: start(id) + 1,
                action,
                outcome: Outcome::Acknowledged,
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
        case.records(Accounts).insert(0, (0, Row { k, op, v }));
        case.evidence.objects.insert("t".into());
        case
    }

    fn check(&self, name: &str) -> Result<()> {
        let checker = CHECKERS.iter().find(|checker| checker.0 == name);
        checker.context("no such checker")?.1(&self.history, &self.evidence)
    }

    fn write(&mut self, table: Table, op: Id, k: i64, v: i64) {
        let row = Row { k, op, v };
        self.evidence.rows.entry(table).or_default().push(row);
        self.records(table).push((tso(op), row));
    }

    /// Removes some of an operation's rows, with their records.
    fn erase(&mut self, table: Table, op: Id, count: usize) {
        let records = self.records(table).extract_if(.., |(_, row)| row.op == op);
        let erased: Vec<_> = records.take(count).map(|(_, row)| row).collect();
        let rows = self.evidence.rows.entry(table).or_default();
        rows.retain(|row| !erased.contains(row));
    }

    fn records(&mut self, table: Table) -> &mut Vec<(Tso, Row)> {
        self.evidence.records.entry(table).or_default()
    }

    fn at(&mut self, id: Id) -> &mut Operation {
        self.history.get_mut(&id).expect("it is in the history")
    }

    fn read(&mut self, id: Id) -> &mut Read {
        match &mut self.at(id).action {
            Action::Read(read) => read,
            other => panic!("{other:?} is no read"),
        }
    }
}
