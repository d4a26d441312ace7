//! One client of one frontend: the statements of each kind of operation, and what its errors mean.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use chrono::DateTime;
use freshet_integration_tests::{Client, HttpLoad, SqlError, TEST_TIMEOUT, TestPorts};
use itertools::Itertools;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::index::sample;

use super::history::{
    ACCOUNTS, ClientAction, ClientOperation, EventsRead, OperationId, OperationOutcome,
    WorkloadTable, first_tso_of,
};
use super::tables::{SOURCE_ROWS, numbers};
use super::{ErrorPolicy, Workload};

/// An event's key is its operation's id times this, plus a small number.
const KEYS_PER_OPERATION: i64 = 100_000;
/// A small write is inline.
const SMALL_ROWS: usize = 3;
/// This many rows are staged in the backends' logs.
const STAGED_ROWS: usize = 20;
/// A load has enough rows to be staged as files.
const LOADED_ROWS: usize = 150;
const COPIED_ROWS: usize = 1_000;
const REGISTERS: usize = 8;
/// How many operations back a read looks.
const READ_SPAN: OperationId = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OperationKind {
    Insert,
    StagedInsert,
    Load,
    Upsert,
    Transfer,
    Consume,
    Mirror,
    Read,
    ReadRange,
    ReadTotals,
    /// Creates or drops a table or a column.
    Define,
    /// A large `INSERT ... SELECT`.
    Copy,
}

pub struct WorkloadClient<'a> {
    workload: &'a Workload<'a>,
    pub frontend: usize,
    ports: TestPorts,
    client: Option<Client>,
    pub random: StdRng,
    /// The statement that drops each object that this session has made, by name.
    made: BTreeMap<String, String>,
    /// Whether the current operation has sent the request that would commit it.
    is_committing: bool,
}

/// A Stream Load that did not succeed, with its message. `None` means that it got no answer.
#[derive(Debug, thiserror::Error)]
#[error("load: {0:?}")]
struct WorkloadLoadError(Option<String>);

impl<'a> WorkloadClient<'a> {
    pub fn new(workload: &'a Workload<'a>, frontend: usize) -> Self {
        Self {
            workload,
            frontend,
            ports: workload.database.cluster.ports(frontend),
            client: None,
            random: workload.fork_random(),
            made: BTreeMap::new(),
            is_committing: false,
        }
    }

    /// Runs one operation and records it. An error means that the server did something that is
    /// never allowed, even under faults.
    pub fn perform(&mut self, kind: OperationKind) -> Result<ClientOperation> {
        let (id, began) = (self.workload.next_id(), self.workload.now());
        let mut action = self.plan(kind, id);
        self.is_committing = false;
        let result = self.run(kind, id, &mut action);
        let ended = self.workload.now();
        let outcome = match result {
            Ok(()) => OperationOutcome::Acknowledged,
            Err(error) => {
                // Dropping the connection rolls back any open transaction.
                self.client = None;
                let has_hung = (ended - began) as u128 >= TEST_TIMEOUT.as_micros();
                let outcome = self.outcome_of(&error).filter(|_| !has_hung);
                let place = || format!("{kind:?} {id} through node {}", self.frontend);
                outcome.ok_or(error).with_context(place)?
            }
        };
        let operation = ClientOperation {
            frontend: self.frontend,
            began,
            ended,
            action,
            outcome,
        };
        self.workload.record(id, kind, operation.clone());
        Ok(operation)
    }

    /// Like [`Self::perform`], but the operation must succeed.
    pub fn succeed(&mut self, kind: OperationKind) -> Result<ClientOperation> {
        let operation = self.perform(kind)?;
        ensure!(operation.is_acknowledged(), "{kind:?}: {operation:?}");
        Ok(operation)
    }

    fn plan(&mut self, kind: OperationKind, id: OperationId) -> ClientAction {
        match kind {
            OperationKind::Insert => ClientAction::Write(WorkloadTable::Events, SMALL_ROWS),
            OperationKind::StagedInsert => ClientAction::Write(WorkloadTable::Events, STAGED_ROWS),
            OperationKind::Load => ClientAction::Write(WorkloadTable::Events, LOADED_ROWS),
            OperationKind::Copy => ClientAction::Write(WorkloadTable::Events, COPIED_ROWS),
            OperationKind::Upsert => ClientAction::Write(WorkloadTable::Registers, SMALL_ROWS),
            OperationKind::Transfer => {
                // Choose among only a few accounts, so that transfers conflict.
                let accounts = sample(&mut self.random, ACCOUNTS as usize / 4, 2).into_iter();
                ClientAction::Transfer(accounts.map(|k| k as i64).zip([-id, id]).collect())
            }
            OperationKind::Consume => ClientAction::Consume(WorkloadTable::Delivered, None),
            OperationKind::Mirror => ClientAction::Consume(WorkloadTable::Mirror, None),
            OperationKind::Read | OperationKind::ReadRange => ClientAction::Read(EventsRead {
                from: id - READ_SPAN,
                ..EventsRead::default()
            }),
            OperationKind::ReadTotals => ClientAction::ReadTotals(Vec::new()),
            OperationKind::Define => match self.made.keys().next() {
                Some(name) if self.random.random() => ClientAction::Drop(name.clone()),
                _ => ClientAction::Create(format!("made_{id}")),
            },
        }
    }

    /// Runs the operation's statements, and records their results in `action`.
    fn run(
        &mut self,
        kind: OperationKind,
        id: OperationId,
        action: &mut ClientAction,
    ) -> Result<()> {
        let first_key = id * KEYS_PER_OPERATION;
        match action {
            ClientAction::Write(_, rows) if kind == OperationKind::Load => self.load(id, *rows)?,
            ClientAction::Write(table, rows) => {
                let values = |keys: Vec<i64>| {
                    let rows = keys.iter().map(|k| format!("({k}, {id}, {id})"));
                    format!("VALUES {}", rows.format(", "))
                };
                let source = match kind {
                    OperationKind::Copy => copy_query(id),
                    OperationKind::Upsert => {
                        let keys = sample(&mut self.random, REGISTERS, *rows).into_iter();
                        values(keys.map(|k| k as i64).collect())
                    }
                    _ => values((first_key..).take(*rows).collect()),
                };
                self.commit(&format!("INSERT INTO {} (k, op, v) {source}", table.name()))?;
            }
            ClientAction::Transfer(moves) => {
                let client = self.client()?;
                client.execute("BEGIN")?;
                for (k, amount) in moves {
                    let change = format!("op = {id}, v = v + {amount} WHERE k = {k}");
                    client.execute(&format!("UPDATE accounts SET {change}"))?;
                }
                client.execute(&format!(
                    "INSERT INTO events (k, op, v) VALUES ({first_key}, {id}, 0)"
                ))?;
                self.commit("COMMIT")?;
            }
            ClientAction::Consume(table, count) => {
                let source = match table {
                    WorkloadTable::Delivered => "__DORIS_STREAM_SEQUENCE_COL__ FROM news",
                    _ => "v FROM changes WHERE __DORIS_STREAM_CHANGE_TYPE_COL__ <> 'UPDATE_BEFORE'",
                };
                let sql = format!("INSERT INTO {} SELECT k, {id}, {source}", table.name());
                *count = Some(self.commit(&sql)?);
            }
            ClientAction::Create(name) => self.create(name)?,
            ClientAction::Drop(name) => {
                let sql = self.made.remove(name).expect("it was made");
                self.commit(&sql)?;
            }
            ClientAction::Read(read) if kind == OperationKind::ReadRange => {
                self.read_range(read)?
            }
            ClientAction::Read(read) => {
                let sql = count_events("events", read.from);
                read.rows_seen = by_operation(numbers(self.client()?, &sql)?);
            }
            ClientAction::ReadTotals(totals) => *totals = self.read_totals()?,
        }
        Ok(())
    }

    fn load(&mut self, id: OperationId, rows: usize) -> Result<()> {
        let keys = (id * KEYS_PER_OPERATION..).take(rows);
        let body = keys.map(|k| format!("{k}\t{id}\t0")).join("\n");
        let load = HttpLoad::new(self.ports.http, &self.workload.database.name, "events");
        self.is_committing = true;
        match load.send(body) {
            Ok(reply) if reply.status() == "Success" => Ok(()),
            Ok(reply) => bail!(WorkloadLoadError(Some(reply.message().to_owned()))),
            Err(_) => bail!(WorkloadLoadError(None)),
        }
    }

    fn create(&mut self, name: &str) -> Result<()> {
        let (create, drop) = match self.random.random() {
            true => (
                format!("CREATE TABLE {name} AS SELECT k FROM accounts"),
                format!("DROP TABLE {name} FORCE"),
            ),
            false => (
                format!("ALTER TABLE registers ADD COLUMN {name} INT DEFAULT 7"),
                format!("ALTER TABLE registers DROP COLUMN {name}"),
            ),
        };
        self.commit(&create)?;
        self.made.insert(name.to_owned(), drop);
        Ok(())
    }

    /// Reads an `@incr` range that ends now, so that its end falls among commits that are in
    /// progress.
    fn read_range(&mut self, read: &mut EventsRead) -> Result<()> {
        let now = self.workload.now();
        let end = DateTime::from_timestamp_micros(now).context("no such time")?;
        let end = end.format("%F %T%.3f");
        let range = format!(r#"events@incr("endTimestamp" = "{end}", "incrementType" = "DETAIL")"#);
        let counts = count_events(&range, read.from);
        let sql = format!("{counts} UNION ALL SELECT -1, IF(NOW(3) >= '{end}', 1, 0)");
        read.rows_seen = by_operation(numbers(self.client()?, &sql)?);
        // If the server's clock is behind, the range has not ended yet, and nothing is guaranteed.
        match read.rows_seen.remove(&-1) {
            Some(1) => read.before = Some(first_tso_of(now)),
            _ => read.from = OperationId::MAX,
        }
        Ok(())
    }

    /// Reads three totals that must be 0: the sum of the balances, the number of missing accounts,
    /// and the number of events that are neither delivered nor pending.
    fn read_totals(&mut self) -> Result<Vec<i64>> {
        let sql = format!(
            "SELECT SUM(v), {ACCOUNTS} - COUNT(*), 0 FROM accounts
            UNION ALL SELECT 0, 0, COUNT(*) FROM events
            UNION ALL SELECT 0, 0, -COUNT(*) FROM delivered
            UNION ALL SELECT 0, 0, -COUNT(*) FROM news"
        );
        let rows = numbers::<3>(self.client()?, &sql)?;
        let total = |column: usize| rows.iter().map(|row| row[column]).sum();
        Ok((0..3).map(total).collect())
    }

    fn commit(&mut self, sql: &str) -> Result<usize> {
        self.client()?;
        self.is_committing = true;
        Ok(self.client()?.execute(sql)? as usize)
    }

    fn client(&mut self) -> Result<&mut Client> {
        if self.client.is_none() {
            let port = self.ports.query.context("it is a backend")?;
            let mut client = Client::connect(port, Some(&self.workload.database.name))?;
            client.execute("SET time_zone = '+00:00'")?;
            self.client = Some(client);
        }
        self.client.as_mut().context("no connection")
    }

    /// Classifies an error as a failure or an unknown outcome. Returns `None` if it is not allowed.
    fn outcome_of(&self, error: &anyhow::Error) -> Option<OperationOutcome> {
        const CONFLICT: u16 = 1213;
        const OUTCOME_UNKNOWN: u16 = 1180;
        const UNAVAILABLE: u16 = 1105;
        const DISK: u16 = 1030;
        let text = error.root_cause().to_string();
        let is_race = ["offset already consumed", "changed the same rows"];
        let is_race = is_race.iter().any(|race| text.contains(race));
        if !is_race && self.workload.errors == ErrorPolicy::Forbidden {
            return None;
        }
        let is_unknown = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(SqlError::NoAnswer(_)), _) | (_, Some(WorkloadLoadError(None))) => {
                self.is_committing
            }
            (Some(SqlError::Server { code, .. }), _) => match *code {
                OUTCOME_UNKNOWN => true,
                CONFLICT | UNAVAILABLE | DISK => false,
                _ => return None,
            },
            (_, Some(WorkloadLoadError(Some(message)))) if !message.contains("internal error") => {
                message.contains("outcome of the commit is unknown")
            }
            _ => return None,
        };
        Some(match is_unknown {
            true => OperationOutcome::Unknown(text),
            false => OperationOutcome::Failed(text),
        })
    }
}

/// The query of a large copy. The hashing makes it run long enough to be interrupted.
pub fn copy_query(id: OperationId) -> String {
    format!(
        "SELECT {} + k, {id}, LENGTH(MD5(REPEAT(k, 200))) FROM source WHERE k % {} = 0",
        id * KEYS_PER_OPERATION,
        SOURCE_ROWS / COPIED_ROWS
    )
}

fn count_events(source: &str, from: OperationId) -> String {
    format!("SELECT op, COUNT(*) FROM {source} WHERE op >= {from} GROUP BY op")
}

fn by_operation(rows: Vec<[i64; 2]>) -> BTreeMap<OperationId, usize> {
    let counts = rows.into_iter().map(|[id, count]| (id, count as usize));
    counts.collect()
}
