//! Commits that carry their rows in the Raft log, and conflicts by key.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::{DatabaseTest, SharedCluster, private_trial};

const CONFLICT: &str = "changed the same rows";
const TOTALS: &str = "SELECT COUNT(*), SUM(v) FROM t";
const NO_CHECKPOINTS: &str = "checkpoint_interval_ms = 3600000";

pub fn trials(shared: &[SharedCluster; 3]) -> Vec<Trial> {
    let tests: &[DatabaseTest] = &[
        (
            "each_statement_keeps_the_version_that_it_read",
            each_statement_keeps_the_version_that_it_read,
        ),
        (
            "a_widened_key_still_conflicts",
            a_widened_key_still_conflicts,
        ),
        (
            "a_long_transaction_keeps_its_order_and_its_conditions",
            a_long_transaction_keeps_its_order_and_its_conditions,
        ),
        (
            "a_slow_update_of_a_hot_key_commits",
            a_slow_update_of_a_hot_key_commits,
        ),
    ];
    let on_shared = shared
        .iter()
        .flat_map(|cluster| cluster.database_trials("small_commits", tests));
    let three = Topology::Separate { backends: 3 };
    let private = |name, topology, settings, test| {
        private_trial("small_commits", name, topology, settings, test)
    };
    on_shared
        .chain([
            private(
                "rows_that_only_the_raft_log_has_survive_a_crash",
                Topology::Standalone,
                NO_CHECKPOINTS,
                rows_that_only_the_raft_log_has_survive_a_crash,
            ),
            private(
                "a_straggler_catches_up_from_its_feed_or_by_a_copy",
                three,
                "feed_commits_max = 30",
                a_straggler_catches_up_from_its_feed_or_by_a_copy,
            ),
        ])
        .collect()
}

fn each_statement_keeps_the_version_that_it_read(database: &Database) -> Result<()> {
    let (mut client, mut other) = (table(database, "UNIQUE", 3)?, database.connect()?);
    // A checkpoint takes commits out of the feeds, and the backends must then compare the rows.
    for between in ["SYNC", "FLUSH TABLES"] {
        for (changed, conflicts) in [(1, false), (2, false), (0, true)] {
            client.execute("BEGIN")?;
            client.execute(&add_one(0))?;
            other.execute(&add_one(changed))?;
            other.execute(between)?;
            client.execute(&add_one(1))?;
            match conflicts {
                true => drop(client.expect_error("COMMIT", CONFLICT)?),
                false => drop(client.execute("COMMIT")?),
            }
        }
    }
    client.expect_rows("SELECT v FROM t ORDER BY k", &["6", "6", "2"])
}

fn a_widened_key_still_conflicts(database: &Database) -> Result<()> {
    let (mut client, mut other) = (database.connect()?, database.connect()?);
    client.execute(
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 1",
    )?;
    client.execute("INSERT INTO t VALUES (0, 0), (1, 0)")?;
    client.execute("BEGIN")?;
    client.execute(&add_one(0))?;
    other.execute("ALTER TABLE t MODIFY COLUMN k BIGINT")?;
    other.execute(&add_one(0))?;
    client.execute(&add_one(1))?;
    client.expect_error("COMMIT", CONFLICT)?;
    client.expect_rows("SELECT v FROM t ORDER BY k", &["1", "0"])
}

/// The transaction's rows outgrow what it may keep inline several times, and one of its statements
/// is staged from the start.
fn a_long_transaction_keeps_its_order_and_its_conditions(database: &Database) -> Result<()> {
    let note = "x".repeat(5000);
    for (model, changed, totals) in [
        ("UNIQUE", 0, "2 | 1"),
        ("UNIQUE", 1, "41 | 21"),
        ("DUPLICATE", 0, "2 | 1"),
        ("DUPLICATE", 1, "41 | 21"),
    ] {
        let (mut client, mut other) = (table(database, model, 2)?, database.connect()?);
        client.execute("BEGIN")?;
        for k in 10..20 {
            client.execute(&format!("INSERT INTO t VALUES ({k}, 0, '{note}')"))?;
            client.execute(&add_one(k))?;
            client.execute(&add_one(0))?;
        }
        client.execute(&format!(
            r#"INSERT INTO t SELECT 100 + number, 0, '{note}' FROM numbers("number" = "30")"#
        ))?;
        client.execute("DELETE FROM t WHERE k = 110")?;
        client.expect_rows(
            "SELECT v FROM t WHERE k IN (0, 15, 110, 111) ORDER BY k",
            &["10", "1", "0"],
        )?;
        client.expect_rows(TOTALS, &["41 | 20"])?;
        other.execute(&add_one(changed))?;
        match changed {
            0 => drop(client.expect_error("COMMIT", CONFLICT)?),
            _ => drop(client.execute("COMMIT")?),
        }
        client.expect_rows(TOTALS, &[totals])?;
        client.execute("DROP TABLE t FORCE")?;
    }
    Ok(())
}

/// Both keys are written many times while the update runs, so it can commit only under a lock.
fn a_slow_update_of_a_hot_key_commits(database: &Database) -> Result<()> {
    const SLOW: &str = r#"UPDATE t SET v = v + 1000000, note = (SELECT MAX(MD5(number)) FROM numbers("number" = "30000")) WHERE k = 0"#;
    let mut client = table(database, "UNIQUE", 2)?;
    let is_done = AtomicBool::new(false);
    let keep_adding = |k| {
        let (mut client, mut count) = (database.connect()?, 0);
        while !is_done.load(Ordering::SeqCst) {
            count += client.execute(&add_one(k))?;
        }
        anyhow::Ok(count)
    };
    let [hot, other] = thread::scope(|scope| {
        let writers = [0, 1].map(|k| scope.spawn(move || keep_adding(k)));
        let updated = (0..3).try_for_each(|_| client.execute(SLOW).map(drop));
        is_done.store(true, Ordering::SeqCst);
        let [hot, other] = writers.map(|it| it.join().ok().context("a client panicked")?);
        updated.and_then(|()| Ok([hot? + 3_000_000, other?]))
    })?;
    client.expect_rows(
        "SELECT v FROM t ORDER BY k",
        &[&hot.to_string(), &other.to_string()],
    )
}

fn rows_that_only_the_raft_log_has_survive_a_crash(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = table(&database, "UNIQUE", 5)?;
    let log_bytes = || {
        let files = cluster.data_directory(0).join("be/log").read_dir()?;
        files
            .map(|file| Ok(file?.metadata()?.len()))
            .sum::<Result<u64>>()
    };
    let before = log_bytes()?;
    for k in 0..5 {
        for sql in [&add_one(k), "BEGIN", &add_one(k), &add_one(0), "COMMIT"] {
            client.execute(sql)?;
        }
    }
    ensure!(log_bytes()? == before, "a small commit was staged");
    cluster.restart(0)?;
    let mut client = database.connect()?;
    client.expect_rows(TOTALS, &["5 | 15"])?;
    client.expect_rows(r#"SELECT COUNT(*) FROM binlog("table" = "t")"#, &["19"])
}

fn a_straggler_catches_up_from_its_feed_or_by_a_copy(cluster: &Cluster) -> Result<()> {
    let mut client = table(&cluster.create_database()?, "UNIQUE", 5)?;
    for (commits, is_copied) in [(10, false), (40, true)] {
        cluster.kill(3);
        for number in 0..commits {
            client.execute(&add_one(number % 5))?;
        }
        wait_until("its feed is condensed", || {
            Ok(cluster.log(0).contains("has missed too many commits") == is_copied)
        })?;
        cluster.restart(3)?;
        wait_until("the replicas agree", || {
            Ok(client.attempt("ADMIN CHECK TABLE t").is_ok())
        })?;
        wait_until("it has copied the tablet", || {
            Ok(cluster.log(3).contains("copied tablet") == is_copied)
        })?;
    }
    cluster.kill(1);
    cluster.kill(2);
    client.expect_rows(TOTALS, &["5 | 50"])
}

/// Creates a table of one tablet, with keys from 0 and values of 0.
fn table(database: &Database, model: &str, rows: usize) -> Result<Client> {
    let mut client = database.connect()?;
    let properties = if model == "UNIQUE" { FULL_BINLOG } else { "" };
    client.execute(&format!("CREATE TABLE t (k INT, v INT, note STRING) {model} KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 1 {properties}"))?;
    client.execute(&format!(
        r#"INSERT INTO t SELECT number, 0, NULL FROM numbers("number" = "{rows}")"#
    ))?;
    Ok(client)
}

fn add_one(k: usize) -> String {
    format!("UPDATE t SET v = v + 1 WHERE k = {k}")
}
