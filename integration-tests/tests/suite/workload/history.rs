//! What the clients were told, and what the database holds in the end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Numbers the operations in the order that they begin. Each row that one writes carries it.
pub type Id = i64;
pub type Tso = i64;
pub type History = BTreeMap<Id, Operation>;

/// Marks the rows that are there from the start.
pub const SETUP: Id = 0;
pub const ACCOUNTS: i64 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    /// Each write adds rows with new keys.
    Events,
    /// `v` is a balance, and the balances add up to 0.
    Accounts,
    /// A few keys that are written again and again.
    Registers,
    /// What was consumed from `events`. `v` is the TSO that the stream gave.
    Delivered,
    /// Follows `registers` through a `min_delta` stream.
    Mirror,
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub frontend: usize,
    /// In microseconds of Unix time, by the test's clock.
    pub began: i64,
    pub ended: i64,
    pub action: Action,
    pub outcome: Outcome,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Writes this many rows of a table.
    Write(Table, usize),
    /// Adds these amounts to accounts, and writes one event, in a transaction.
    Transfer(BTreeMap<i64, i64>),
    /// Fills a table from its stream. The count is known only if it was acknowledged.
    Consume(Table, Option<usize>),
    /// A table or a column, whose name is never used again.
    Create(String),
    Drop(String),
    Read(Read),
    /// One statement's totals, each of which must be 0.
    Audit(Vec<i64>),
}

/// The events of the operations from one on.
#[derive(Clone, Debug, Default)]
pub struct Read {
    pub from: Id,
    /// For a read of a window that had already ended.
    pub before: Option<Tso>,
    pub rows_seen: BTreeMap<Id, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Acknowledged,
    /// It is promised to have had no effect.
    Failed(String),
    Unknown(String),
}

/// The database once the clients have stopped and the streams have been drained.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub rows: BTreeMap<Table, Vec<Row>>,
    /// Each table's binlog, in order of TSO.
    pub records: BTreeMap<Table, Vec<(Tso, Row)>>,
    /// The names of all tables, and of the columns of `registers`.
    pub objects: BTreeSet<String>,
}

/// Every table has these columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Row {
    pub k: i64,
    pub op: Id,
    pub v: i64,
}

/// What the binlogs hold of one operation.
#[derive(Debug, Default)]
pub struct Commit {
    pub rows: BTreeMap<Table, usize>,
    pub tsos: BTreeSet<Tso>,
}

impl Table {
    pub const ALL: [Self; 5] = [
        Self::Events,
        Self::Accounts,
        Self::Registers,
        Self::Delivered,
        Self::Mirror,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Operation {
    pub fn is_acknowledged(&self) -> bool {
        self.outcome == Outcome::Acknowledged
    }

    pub fn duration(&self) -> Duration {
        Duration::from_micros(self.ended.abs_diff(self.began))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::Failed(_))
    }

    /// The rows that it writes to each table if it commits. `None` if the client cannot know.
    pub fn rows_meant(&self) -> Option<BTreeMap<Table, usize>> {
        Some(match &self.action {
            Action::Consume(_, None) => return None,
            Action::Write(table, rows) | Action::Consume(table, Some(rows)) if *rows > 0 => {
                [(*table, *rows)].into()
            }
            Action::Transfer(moves) => [(Table::Accounts, moves.len()), (Table::Events, 1)].into(),
            _ => BTreeMap::new(),
        })
    }
}

impl Evidence {
    pub fn commits(&self) -> BTreeMap<Id, Commit> {
        let mut commits = BTreeMap::<Id, Commit>::new();
        for (table, records) in &self.records {
            for (tso, row) in records.iter().filter(|(_, row)| row.op != SETUP) {
                let commit = commits.entry(row.op).or_default();
                *commit.rows.entry(*table).or_default() += 1;
                commit.tsos.insert(*tso);
            }
        }
        commits
    }
}

impl Commit {
    pub fn tso(&self) -> Tso {
        *self.tsos.first().expect("a commit has a record")
    }
}

pub fn first_tso_of(unix_microseconds: i64) -> Tso {
    (unix_microseconds / 1000) << 18
}
