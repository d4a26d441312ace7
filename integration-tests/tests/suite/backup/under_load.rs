//! Takes a backup while writers, a consumer and a job run. The backup is paused halfway, so that
//! the tables have changed a lot by the time that they are read.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, HttpLoad, TextRows, wait_until};
use serde_json::{Value, json};

use super::{BackupLocation, connect_to_shop, create_shop, start};
use crate::FULL_BINLOG;
use crate::servers::SEPARATE;

pub const FAST_MAINTENANCE: &str = "
checkpoint_interval_ms = 500
compaction_interval_ms = 200
";
const CHANGE: &str = "k, v, __DORIS_STREAM_SEQUENCE_COL__, __DORIS_STREAM_LSN_COL__, \
    __DORIS_STREAM_CHANGE_TYPE_COL__";
const ROUNDS_AHEAD: u64 = 3;
const TABLES: [&str; 4] = ["orders", "events", "by_hand", "by_job"];

pub fn is_restored(source: &Cluster, location: &BackupLocation) -> Result<()> {
    let mut old = create_shop(source)?;
    define(&mut old)?;
    load(source, "landed").send("1")?.expect("Success", &[])?;
    let prepared = load(source, "prepared").header("two_phase_commit", "true");
    prepared.send("2")?.expect("Success", &[])?;
    let backup = under_load(source, |rounds| {
        rounds(5)?;
        back_up_slowly(source, location, || {
            rounds(2)?;
            for sql in [
                "UPDATE altered SET v = 3",
                "ALTER TABLE altered DROP COLUMN note",
                r#"ALTER TABLE altered SET ("binlog.max_bytes" = "1")"#,
                "INSERT INTO altered VALUES (2, 2)",
                "ADMIN COMPACT TABLE altered",
                "DROP TABLE loaded",
                "DROP USER reader",
                "ADMIN COMPACT TABLE orders",
            ] {
                old.execute(sql)?;
            }
            rounds(2)
        })
    })?;
    let tso = backup["tso"].as_i64().context("no TSO")?;
    let later = format!(r#"FROM binlog("table" = "orders") WHERE __DORIS_BINLOG_TSO__ > {tso}"#);
    ensure!(old.number(&format!("SELECT COUNT(*) {later}"))? > 0);

    let target = start(SEPARATE)?;
    target.with_logs(|target| {
        let restored = location.run("restore", target)?;
        let lowered = json!({"table": "shop.ballast", "from": 3, "to": 2});
        ensure!(
            restored["tso"] == tso && restored["lowered_replication"][0] == lowered,
            "{restored}"
        );
        let mut new = connect_to_shop(target)?;
        agree_at(tso, &mut old, &mut new)?;
        the_rest_is_as_it_was(target, &mut new)?;
        under_load(target, |rounds| rounds(2))?;
        nothing_is_lost_or_doubled(&mut new)
    })?;
    target.check_no_panic()
}

fn define(client: &mut Client) -> Result<()> {
    let buckets = "DISTRIBUTED BY HASH(k) BUCKETS 2";
    let recorded = r#"PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW")"#;
    let changes = "(k INT, v INT, tso BIGINT, lsn BIGINT, op VARCHAR(16))";
    let mut statements = vec![
        format!("CREATE TABLE orders (k INT, v INT) UNIQUE KEY(k) {buckets} {FULL_BINLOG}"),
        format!("CREATE TABLE events (k INT, v INT) {buckets} {recorded}"),
        format!("CREATE TABLE by_hand {changes} {buckets} {recorded}"),
        format!("CREATE TABLE by_job {changes} {buckets} {recorded}"),
        format!("CREATE TABLE loaded (k INT) {buckets}"),
        format!("CREATE TABLE altered (k INT, v INT, note STRING) UNIQUE KEY(k) {FULL_BINLOG}"),
        "INSERT INTO altered VALUES (1, 1, 'first')".into(),
        "INSERT INTO altered VALUES (1, 2, 'second')".into(),
        "CREATE USER reader IDENTIFIED BY 'secret'".into(),
        "GRANT SELECT_PRIV ON shop.loaded TO reader".into(),
    ];
    for stream in ["hand", "job", "untouched"] {
        let detail = r#"PROPERTIES ("type" = "detail")"#;
        statements.push(format!(
            "CREATE STREAM {stream}_feed ON TABLE orders {detail}"
        ));
    }
    statements.push(format!(
        "CREATE JOB copier ON STREAM job_feed DO INSERT INTO by_job SELECT {CHANGE} FROM job_feed"
    ));
    (statements.iter()).try_for_each(|sql| client.execute(sql).map(drop))
}

fn load(cluster: &Cluster, label: &str) -> HttpLoad {
    HttpLoad::new(cluster.ports(0).http, "shop", "loaded").header("label", label)
}

/// Runs `work` while another thread writes and consumes. `work` is given a function that waits for
/// that many more rounds. The writer runs up to [`ROUNDS_AHEAD`] rounds further.
fn under_load<T>(
    cluster: &Cluster,
    work: impl FnOnce(&dyn Fn(u64) -> Result<()>) -> Result<T>,
) -> Result<T> {
    let (is_over, done, wanted) = (AtomicBool::new(false), AtomicU64::new(0), AtomicU64::new(0));
    let write = || {
        let mut client = cluster.connect()?;
        client.execute("USE shop")?;
        while !is_over.load(Relaxed) {
            let round = done.load(Relaxed);
            if round >= wanted.load(Relaxed) + ROUNDS_AHEAD {
                thread::sleep(Duration::from_millis(5));
                continue;
            }
            let (k, other, gone) = (round % 5, 5 + round % 3, round * 3 % 8);
            client.execute("BEGIN")?;
            client.execute(&format!(
                "INSERT INTO orders VALUES ({k}, {round}), ({other}, 0)"
            ))?;
            client.execute(&format!("INSERT INTO events VALUES ({k}, {round})"))?;
            client.execute("COMMIT")?;
            client.execute(&format!(
                "INSERT INTO by_hand SELECT {CHANGE} FROM hand_feed"
            ))?;
            client.execute(&format!("DELETE FROM orders WHERE k = {gone}"))?;
            done.fetch_add(1, Relaxed);
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let writer = scope.spawn(write);
        let outcome = work(&|rounds| {
            wanted.store(done.load(Relaxed) + rounds, Relaxed);
            wait_until("the load has gone on", || {
                Ok(writer.is_finished() || done.load(Relaxed) >= wanted.load(Relaxed))
            })
        });
        is_over.store(true, Relaxed);
        writer.join().expect("the writer panicked").and(outcome)
    })
}

/// Takes a backup that is paused while `meanwhile` runs. The command's standard error is a full
/// socket, so it blocks on its first line of progress.
fn back_up_slowly(
    cluster: &Cluster,
    location: &BackupLocation,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<Value> {
    let (mut full, drain) = UnixStream::pair()?;
    full.set_nonblocking(true)?;
    while full.write(b" ").is_ok() {}
    full.set_nonblocking(false)?;
    let child = (location.command("backup", cluster, 0))
        .stdout(Stdio::piped())
        .stderr(OwnedFd::from(full))
        .spawn()?;
    let has_begun = || Ok(cluster.log(0).contains("sending a backup"));
    let outcome = wait_until("the backup has begun", has_begun).and_then(|()| meanwhile());
    let progress = io::read_to_string(drain)?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success() && progress.contains(" tablets, "),
        "{output:?}: {progress}"
    );
    outcome?;
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn agree_at(tso: i64, old: &mut Client, new: &mut Client) -> Result<()> {
    for table in TABLES {
        let rows = format!("SELECT * FROM {table}");
        let records = format!(r#"SELECT * FROM binlog("table" = "{table}")"#);
        let rows_then = format!("{rows} FOR VERSION AS OF {tso}");
        let records_then = format!("{records} WHERE __DORIS_BINLOG_TSO__ <= {tso}");
        // The restored job is already writing `by_job`, so read that table as of the backup.
        let restored = match table {
            "by_job" => [&rows_then, &records_then],
            _ => [&rows, &records],
        };
        for (restored, original) in restored.into_iter().zip([&rows_then, &records_then]) {
            expect_equal(sorted(new, restored)?, sorted(old, original)?, restored)?;
        }
    }
    let earlier = new.number("SELECT MAX(tso) FROM by_hand")? - 1;
    let past = format!("SELECT * FROM orders FOR VERSION AS OF {earlier}");
    expect_equal(sorted(new, &past)?, sorted(old, &past)?, &past)?;

    let pending = format!("SELECT * FROM by_hand UNION ALL SELECT {CHANGE} FROM hand_feed");
    let all =
        format!("SELECT {CHANGE} FROM untouched_feed WHERE __DORIS_STREAM_SEQUENCE_COL__ <= {tso}");
    expect_equal(sorted(new, &pending)?, sorted(old, &all)?, &pending)
}

fn the_rest_is_as_it_was(cluster: &Cluster, client: &mut Client) -> Result<()> {
    client.expect_rows("SELECT * FROM altered", &["1 | 2 | second"])?;
    client.expect_rows(
        r#"SELECT note, __BEFORE__note__ FROM binlog("table" = "altered") ORDER BY v"#,
        &["first | NULL", "second | first"],
    )?;
    load(cluster, "landed")
        .send("1")?
        .expect_label("FINISHED")?;
    load(cluster, "prepared")
        .send("2")?
        .expect("Success", &[])?;
    let port = cluster.ports(0).query.context("no query port")?;
    let mut reader = Client::log_in(port, "reader", "secret", Some("shop"))?;
    reader.expect_rows("SELECT k FROM loaded ORDER BY k", &["1", "2"])?;
    reader
        .expect_error("SELECT * FROM orders", "denied")
        .map(drop)
}

fn nothing_is_lost_or_doubled(client: &mut Client) -> Result<()> {
    client.execute(&format!(
        "INSERT INTO by_hand SELECT {CHANGE} FROM hand_feed"
    ))?;
    wait_until("the job has caught up", || {
        Ok(client.number("SELECT COUNT(*) FROM job_feed")? == 0)
    })?;
    let all = sorted(client, &format!("SELECT {CHANGE} FROM untouched_feed"))?;
    for copy in ["SELECT * FROM by_hand", "SELECT * FROM by_job"] {
        expect_equal(sorted(client, copy)?, all.clone(), copy)?;
    }
    let replayed = "SELECT k, SUM(IF(op IN ('APPEND', 'UPDATE_AFTER'), v, -v)) FROM by_hand \
        GROUP BY k HAVING SUM(IF(op IN ('APPEND', 'UPDATE_AFTER'), 1, -1)) <> 0";
    let rows = sorted(client, "SELECT * FROM orders")?;
    expect_equal(sorted(client, replayed)?, rows, replayed)?;
    client.execute("ADMIN CHECK TABLE orders").map(drop)
}

fn sorted(client: &mut Client, sql: &str) -> Result<TextRows> {
    let mut rows = client.query(sql)?;
    rows.sort();
    Ok(rows)
}

fn expect_equal(found: TextRows, expected: TextRows, sql: &str) -> Result<()> {
    ensure!(
        !expected.is_empty() && found == expected,
        "{sql}: expected {expected:?}, got {found:?}"
    );
    Ok(())
}
