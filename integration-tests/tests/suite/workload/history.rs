//! The input of the checkers: what the clients were told, and what the database holds in the end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Operations are numbered in the order that they begin. Each row carries the id of its writer.
pub type OperationId = i64;
pub type RawTso = i64;
pub type OperationHistory = BTreeMap<OperationId, ClientOperation>;

/// The operation id in the rows that exist from the start.
pub const SETUP: OperationId = 0;
pub const ACCOUNTS: i64 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkloadTable {
    /// Each write adds rows with new keys.
    Events,
    /// `v` is a balance, and the balances add up to 0.
    Accounts,
    /// A few keys that are written again and again.
    Registers,
    /// The rows that were consumed from `events`. `v` is the TSO that the stream gave.
    Delivered,
    /// A copy of `registers`, kept up to date through a `min_delta` stream.
    Mirror,
}

#[derive(Clone, Debug)]
pub struct ClientOperation {
    pub frontend: usize,
    /// When the operation began, in microseconds of Unix time by the test's clock.
    pub began: i64,
    pub ended: i64,
    pub action: ClientAction,
    pub outcome: OperationOutcome,
}

#[derive(Clone, Debug)]
pub enum ClientAction {
    /// Writes this many rows of a table.
    Write(WorkloadTable, usize),
    /// Adds these amounts to accounts, and writes one event, in a transaction.
    Transfer(BTreeMap<i64, i64>),
    /// Fills a table from its stream. The count is known only if it was acknowledged.
    Consume(WorkloadTable, Option<usize>),
    /// Creates a table or a column, whose name is never used again.
    Create(String),
    Drop(String),
    Read(EventsRead),
    /// Reads totals in one statement. Each of them must be 0.
    ReadTotals(Vec<i64>),
}

/// A read of the events that were written by the operations with ids from `from` on.
#[derive(Clone, Debug, Default)]
pub struct EventsRead {
    pub from: OperationId,
    /// The exclusive end of the TSO range, if the read was of a range that had already ended.
    pub before: Option<RawTso>,
    pub rows_seen: BTreeMap<OperationId, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OperationOutcome {
    Acknowledged,
    /// The server's error guarantees that the operation had no effect.
    Failed(String),
    Unknown(String),
}

/// The database once the clients have stopped and the streams have been drained.
#[derive(Clone, Debug, Default)]
pub struct FinalState {
    pub rows: BTreeMap<WorkloadTable, Vec<WorkloadRow>>,
    /// Each table's binlog, in order of TSO.
    pub records: BTreeMap<WorkloadTable, Vec<(RawTso, WorkloadRow)>>,
    /// The names of all tables, and of the columns of `registers`.
    pub objects: BTreeSet<String>,
}

/// A row of any of the workload's tables, which all have these columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkloadRow {
    pub k: i64,
    pub op: OperationId,
    pub v: i64,
}

/// The rows and TSOs that the binlogs hold for one operation.
#[derive(Debug, Default)]
pub struct ObservedCommit {
    pub rows: BTreeMap<WorkloadTable, usize>,
    pub tsos: BTreeSet<RawTso>,
}

impl WorkloadTable {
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

impl ClientOperation {
    pub fn is_acknowledged(&self) -> bool {
        self.outcome == OperationOutcome::Acknowledged
    }

    pub fn duration(&self) -> Duration {
        Duration::from_micros(self.ended.abs_diff(self.began))
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, OperationOutcome::Failed(_))
    }

    /// How many rows the operation writes to each table if it commits. `None` if the client cannot
    /// know.
    pub fn intended_rows(&self) -> Option<BTreeMap<WorkloadTable, usize>> {
        Some(match &self.action {
            ClientAction::Consume(_, None) => return None,
            ClientAction::Write(table, rows) | ClientAction::Consume(table, Some(rows))
                if *rows > 0 =>
            {
                [(*table, *rows)].into()
            }
            ClientAction::Transfer(moves) => [
                (WorkloadTable::Accounts, moves.len()),
                (WorkloadTable::Events, 1),
            ]
            .into(),
            _ => BTreeMap::new(),
        })
    }
}

impl FinalState {
    pub fn commits(&self) -> BTreeMap<OperationId, ObservedCommit> {
        let mut commits = BTreeMap::<OperationId, ObservedCommit>::new();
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

impl ObservedCommit {
    pub fn tso(&self) -> RawTso {
        *self.tsos.first().expect("a commit has a record")
    }
}

pub fn first_tso_of(unix_microseconds: i64) -> RawTso {
    (unix_microseconds / 1000) << 18
}
