//! Clients that expect every statement to succeed, whatever happens to the backends.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use freshet_integration_tests::{Client, Database, wait_until};
use itertools::Itertools;

pub const TABLES: [&str; 3] = ["events", "copied", "accounts"];
const SMALL_ROWS: u64 = 3;
/// Enough to be staged as files.
const LARGE_ROWS: u64 = 600;
const ACCOUNTS: u64 = 40;
/// Leaves the machine to the servers and to other tests.
const PAUSE: Duration = Duration::from_millis(20);

type Worker = fn(&Workload, &mut Client, u64) -> Result<()>;

const WORKERS: [Worker; 5] = [insert, load, transfer, audit, consume];

pub struct Workload<'a> {
    database: &'a Database<'a>,
    /// How often each worker has succeeded.
    rounds: [AtomicU64; WORKERS.len()],
    has_ended: AtomicBool,
}

impl<'a> Workload<'a> {
    /// Each table has four tablets.
    pub fn create(database: &'a Database<'a>, replicas: usize) -> Result<Self> {
        let mut client = database.connect()?;
        for (table, model) in TABLES.into_iter().zip(["DUPLICATE", "DUPLICATE", "UNIQUE"]) {
            let has_before_images = model == "UNIQUE";
            client.execute(&format!(
                r#"CREATE TABLE {table} (k BIGINT, v BIGINT) {model} KEY (k)
                DISTRIBUTED BY HASH (k) BUCKETS 4 PROPERTIES ("replication_num" = "{replicas}",
                "binlog.enable" = "true", "binlog.format" = "ROW",
                "binlog.need_historical_value" = "{has_before_images}")"#
            ))?;
        }
        client.execute("CREATE STREAM news ON TABLE events")?;
        let accounts = (0..ACCOUNTS).map(|k| format!("({k}, 0)")).join(", ");
        client.execute(&format!("INSERT INTO accounts VALUES {accounts}"))?;
        Ok(Self {
            database,
            rounds: Default::default(),
            has_ended: AtomicBool::new(false),
        })
    }

    /// Runs `faults` while the clients work, then checks the tables and compares their replicas.
    pub fn during(&self, faults: impl FnOnce() -> Result<()>) -> Result<()> {
        self.has_ended.store(false, SeqCst);
        thread::scope(|scope| {
            let workers = (0..WORKERS.len()).map(|index| scope.spawn(move || self.work(index)));
            let workers = workers.collect_vec();
            let outcome = self.advance().and_then(|()| faults());
            let outcome = outcome.and_then(|()| self.advance());
            self.has_ended.store(true, SeqCst);
            let mut workers = workers.into_iter();
            workers.try_for_each(|worker| worker.join().expect("a worker panicked"))?;
            outcome
        })?;
        self.check_rows()?;
        let mut client = self.database.connect()?;
        for table in TABLES {
            client.execute(&format!("ADMIN CHECK TABLE {table}"))?;
        }
        Ok(())
    }

    /// Waits until every client has begun and finished a few more statements.
    pub fn advance(&self) -> Result<()> {
        for (rounds, start) in self.rounds.iter().zip(self.counts()) {
            self.wait_until(
                "the clients get on",
                || Ok(rounds.load(SeqCst) >= start + 3),
            )?;
        }
        Ok(())
    }

    /// Gives up as soon as a client has failed.
    pub fn wait_until(
        &self,
        what: &str,
        mut condition: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        wait_until(what, || {
            ensure!(!self.has_ended.load(SeqCst), "a client failed");
            thread::sleep(PAUSE);
            condition()
        })
    }

    /// Every acknowledged row is there once, in the table and in what was consumed from it.
    pub fn check_rows(&self) -> Result<()> {
        let mut client = self.database.connect()?;
        consume(self, &mut client, 0)?;
        let [inserts, loads, transfers, ..] = self.counts();
        let rows = inserts * SMALL_ROWS + loads * LARGE_ROWS;
        for table in ["events", "copied"] {
            let sql = format!("SELECT count(*), count(DISTINCT k) FROM {table}");
            client.expect_rows(&sql, &[&format!("{rows} | {rows}")])?;
        }
        let records = client.number(r#"SELECT count(*) FROM binlog("table" = "accounts")"#)?;
        ensure!(
            records as u64 == ACCOUNTS + 2 * transfers,
            "{records} records"
        );
        audit(self, &mut client, 0)
    }

    fn counts(&self) -> [u64; WORKERS.len()] {
        self.rounds.each_ref().map(|rounds| rounds.load(SeqCst))
    }

    fn work(&self, index: usize) -> Result<()> {
        let run = || {
            let (mut client, rounds) = (self.database.connect()?, &self.rounds[index]);
            while !self.has_ended.load(SeqCst) {
                WORKERS[index](self, &mut client, rounds.load(SeqCst))?;
                rounds.fetch_add(1, SeqCst);
                thread::sleep(PAUSE);
            }
            Ok(())
        };
        let outcome = run();
        self.has_ended.store(true, SeqCst);
        outcome
    }
}

fn insert(_: &Workload, client: &mut Client, round: u64) -> Result<()> {
    let keys = round * SMALL_ROWS..(round + 1) * SMALL_ROWS;
    let rows = keys.map(|k| format!("(-1 - {k}, 0)")).join(", ");
    client
        .execute(&format!("INSERT INTO events VALUES {rows}"))
        .map(drop)
}

fn load(workload: &Workload, _: &mut Client, round: u64) -> Result<()> {
    let keys = round * LARGE_ROWS..(round + 1) * LARGE_ROWS;
    let rows: String = keys.map(|k| format!("{k},0\n")).collect();
    thread::sleep(PAUSE * 5);
    let reply = workload.database.load("events").send(rows)?;
    reply.expect("Success", &[])
}

fn transfer(_: &Workload, client: &mut Client, round: u64) -> Result<()> {
    let (from, to) = (round % ACCOUNTS, (round + 3) % ACCOUNTS);
    client.execute("BEGIN")?;
    client.execute(&format!(
        "UPDATE accounts SET v = v - {round} WHERE k = {from}"
    ))?;
    client.execute(&format!(
        "UPDATE accounts SET v = v + {round} WHERE k = {to}"
    ))?;
    client.execute("COMMIT").map(drop)
}

fn audit(_: &Workload, client: &mut Client, _: u64) -> Result<()> {
    match client
        .query("SELECT count(*), sum(v) FROM accounts")?
        .concat()
    {
        row if row == [ACCOUNTS.to_string(), "0".to_owned()] => Ok(()),
        row => bail!("the accounts' count and sum are {row:?}"),
    }
}

fn consume(_: &Workload, client: &mut Client, _: u64) -> Result<()> {
    client
        .execute("INSERT INTO copied SELECT k, v FROM news")
        .map(drop)
}
