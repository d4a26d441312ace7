//! A client that removes rows in every way there is, and the copies that must follow its tables.
//!
//! Under faults, its statements may fail. Whichever of them took effect, a copy that is fed only by
//! a default stream must equal its table. The tables keep their binlog for one second, so retention
//! runs throughout.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, TextRows, wait_until};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const KIND: &str = "__DORIS_STREAM_CHANGE_TYPE_COL__";
/// A Unique Key table and a Duplicate Key one.
const TABLES: [&str; 2] = ["stock", "taps"];
/// The keys below this are in partition `low`, and as many again in `high`.
const KEYS: i64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ChurnStep {
    Insert,
    Delete,
    Overwrite,
    Truncate,
    DropPartition,
    RecoverPartition,
    AddPartition,
    Compact,
    /// The outside consumer applies a batch, and does not acknowledge it.
    Abandon,
    Acknowledge,
}

/// The steps of one round. Rounds alternate between the two tables.
const ROUND: [ChurnStep; 16] = {
    use ChurnStep::*;
    [
        Overwrite,
        Abandon,
        Delete,
        DropPartition,
        Acknowledge,
        RecoverPartition,
        Insert,
        Abandon,
        Truncate,
        Insert,
        DropPartition,
        AddPartition,
        Insert,
        Acknowledge,
        Compact,
        Delete,
    ]
};

pub struct Churn {
    random: StdRng,
    played: usize,
    succeeded: BTreeSet<ChurnStep>,
    /// The outside consumer's copy of `stock`.
    outside: BTreeMap<String, String>,
}

impl Churn {
    /// Creates the tables, streams and jobs. `jobs` is the prefix of the jobs' names.
    pub fn create(client: &mut Client, jobs: &str, seed: u64) -> Result<Self> {
        let table = |name, model, before_images| {
            format!(
                r#"CREATE TABLE {name} (k BIGINT NOT NULL, v BIGINT) {model} KEY (k)
                PARTITION BY RANGE (k) (PARTITION low VALUES LESS THAN ("{KEYS}"),
                    PARTITION high VALUES LESS THAN MAXVALUE)
                DISTRIBUTED BY HASH (k) BUCKETS 1 PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW",
                "binlog.ttl_seconds" = "1", "binlog.need_historical_value" = "{before_images}")"#
            )
        };
        for statement in [
            table("stock", "UNIQUE", true),
            table("taps", "DUPLICATE", false),
            "CREATE TABLE stock_copy (k BIGINT, v BIGINT) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 1".into(),
            "CREATE TABLE taps_ledger (k BIGINT, v BIGINT, weight INT) DISTRIBUTED BY RANDOM BUCKETS 1".into(),
            "CREATE STREAM stock_feed ON TABLE stock".into(),
            "CREATE STREAM taps_feed ON TABLE taps".into(),
            r#"CREATE STREAM outbox ON TABLE stock PROPERTIES ("show_initial_rows" = "true")"#.into(),
            format!(
                r#"CREATE JOB {jobs}_stock ON STREAM stock_feed DO
                INSERT INTO stock_copy (k, v, __DORIS_DELETE_SIGN__) SELECT k, v, {KIND} = 'DELETE'
                FROM stock_feed@next("max_rows" = "10") WHERE {KIND} <> 'UPDATE_BEFORE'"#
            ),
            format!(
                "CREATE JOB {jobs}_taps ON SCHEDULE EVERY 2 SECOND DO
                INSERT INTO taps_ledger SELECT k, v, IF({KIND} = 'DELETE', -1, 1) FROM taps_feed"
            ),
        ] {
            client.execute(&statement)?;
        }
        Ok(Self {
            random: StdRng::seed_from_u64(seed),
            played: 0,
            succeeded: BTreeSet::new(),
            outside: BTreeMap::new(),
        })
    }

    /// Runs the next step. After an error, drop the connection, since a transaction may be open.
    pub fn step(&mut self, client: &mut Client) -> Result<()> {
        let step = ROUND[self.played % ROUND.len()];
        let table = TABLES[self.played / ROUND.len() % TABLES.len()];
        self.played += 1;
        // Keys below `KEYS` can be written even while the partition `high` is dropped.
        let ends = match step {
            ChurnStep::Insert if self.random.random() => 2 * KEYS,
            _ => KEYS,
        };
        let rows = (0..8).map(|_| {
            let (k, v) = (
                self.random.random_range(0..ends),
                self.random.random_range(0..2),
            );
            format!("({k}, {v})")
        });
        let rows = rows.collect_vec().join(", ");
        let partition = ["low", "high"].choose(&mut self.random).context("none")?;
        let mut run = |sql: String| client.execute(&sql).map(drop);
        match step {
            ChurnStep::Insert => run(format!("INSERT INTO {table} VALUES {rows}"))?,
            ChurnStep::Delete => run(format!(
                "DELETE FROM {table} WHERE k % 3 = {}",
                self.played % 3
            ))?,
            ChurnStep::Overwrite => run(format!(
                "INSERT OVERWRITE TABLE {table} VALUES {rows}, ({KEYS}, 0)"
            ))?,
            ChurnStep::Truncate => run(format!("TRUNCATE TABLE {table} PARTITION ({partition})"))?,
            ChurnStep::DropPartition => run(format!("ALTER TABLE {table} DROP PARTITION high"))?,
            ChurnStep::RecoverPartition => run(format!("RECOVER PARTITION high FROM {table}"))?,
            ChurnStep::AddPartition => run(format!(
                r#"ALTER TABLE {table} ADD PARTITION high VALUES LESS THAN ("{}")"#,
                2 * KEYS + self.played as i64
            ))?,
            ChurnStep::Compact => run(format!("ADMIN COMPACT TABLE {table}"))?,
            ChurnStep::Abandon => self.consume_outside(client, "ROLLBACK").map(drop)?,
            ChurnStep::Acknowledge => self.consume_outside(client, "COMMIT").map(drop)?,
        }
        self.succeeded.insert(step);
        Ok(())
    }

    /// Plays a round on each table, in which nothing may fail.
    pub fn play_rounds(&mut self, client: &mut Client) -> Result<()> {
        (0..ROUND.len() * TABLES.len()).try_for_each(|_| self.step(client))
    }

    pub fn has_taken_every_step(&self) -> bool {
        ROUND.iter().all(|step| self.succeeded.contains(step))
    }

    /// Checks that every copy equals its table. Call it only while no step is running.
    pub fn check(&mut self, client: &mut Client) -> Result<()> {
        let ledger =
            "SELECT k, v, SUM(weight) FROM taps_ledger GROUP BY k, v HAVING SUM(weight) <> 0";
        let counts = "SELECT k, v, COUNT(*) FROM taps GROUP BY k, v";
        let backlog = "SELECT SUM(PENDING_RECORDS) FROM information_schema.table_stream_consumption
            WHERE DB_NAME = DATABASE() AND STREAM_NAME IN ('stock_feed', 'taps_feed', 'outbox')";
        wait_until("the copies have caught up", || {
            Ok(self.consume_outside(client, "COMMIT")? == 0 && client.number(backlog)? == 0)
        })?;
        let stock = sorted(client, "SELECT k, v FROM stock")?;
        let outside = self.outside.iter().map(|(k, v)| vec![k.clone(), v.clone()]);
        for (name, copy, table) in [
            (
                "stock_copy",
                sorted(client, "SELECT k, v FROM stock_copy")?,
                &stock,
            ),
            ("the outside copy", outside.collect(), &stock),
            (
                "taps_ledger",
                sorted(client, ledger)?,
                &sorted(client, counts)?,
            ),
        ] {
            ensure!(
                copy == *table,
                "{name} has {copy:?}, and its table {table:?}"
            );
        }
        for table in TABLES {
            client.execute(&format!("ADMIN CHECK TABLE {table}"))?;
        }
        Ok(())
    }

    /// Applies one batch to the outside copy, ends it with `end`, and returns its number of
    /// changes.
    fn consume_outside(&mut self, client: &mut Client, end: &str) -> Result<usize> {
        client.execute("BEGIN")?;
        let changes = client.query(&format!("SELECT k, v, {KIND} FROM outbox FOR UPDATE"))?;
        for change in &changes {
            match change[2].as_str() {
                "UPDATE_BEFORE" => None,
                "DELETE" => self.outside.remove(&change[0]),
                _ => self.outside.insert(change[0].clone(), change[1].clone()),
            };
        }
        client.execute(end).map(|_| changes.len())
    }
}

fn sorted(client: &mut Client, sql: &str) -> Result<TextRows> {
    Ok(client.query(sql)?.into_iter().sorted().collect())
}
