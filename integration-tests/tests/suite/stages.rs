//! Tests of distributed queries, whose stages run on the backends.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const JOIN: &str = "SELECT a.k % 2, COUNT(*), SUM(b.v) FROM t a JOIN t b ON a.v = b.k
    WHERE a.k >= 100 GROUP BY 1 ORDER BY 1";
const JOINED: [&str; 2] = ["0 | 450 | 1800", "1 | 450 | 2250"];

pub fn trials() -> Vec<Trial> {
    let trial = |name, test: fn(&Cluster) -> Result<()>| {
        let topology = Topology::Separate { backends: 3 };
        private_trial(
            "stages",
            name,
            topology,
            "distributed_rows_min = 1000",
            test,
        )
    };
    vec![
        trial(
            "large_queries_run_on_backends",
            large_queries_run_on_backends,
        ),
        trial("writes_outlive_a_backend", writes_outlive_a_backend),
    ]
}

fn large_queries_run_on_backends(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 6 {FULL_BINLOG}"
    ))?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("INSERT INTO t VALUES (0, 5), (1, 5)")?;
    ensure!(!plan(&mut client, JOIN)?.contains("Stage"));

    client
        .execute(r#"INSERT INTO t SELECT number, number % 10 FROM numbers("number" = "1000")"#)?;
    wait_until("the join has stages", || {
        Ok(plan(&mut client, JOIN)?.contains("NetworkShuffleExec"))
    })?;
    client.expect_rows(JOIN, &JOINED)?;
    client.expect_rows(
        "SELECT COUNT(*), SUM(v) FROM s WHERE v > 7",
        &["200 | 1700"],
    )?;

    // Whether a query is distributed depends on how many rows are left to read after pruning.
    client.execute("CREATE STREAM recent ON TABLE t")?;
    client.execute("INSERT INTO t SELECT * FROM t WHERE k < 50")?;
    for (from, is_distributed) in [
        ("t", true),
        ("t WHERE k IN (1, 2, 3, 4, 5)", false),
        ("t WHERE k < 100", false),
        ("recent", false),
    ] {
        let plan = plan(
            &mut client,
            &format!("SELECT v, COUNT(*) FROM {from} GROUP BY v"),
        )?;
        ensure!(plan.contains("Stage") == is_distributed, "{from}: {plan}");
    }

    // A backend sees the session's time zone and its transaction, and its errors keep their codes.
    client.execute("SET time_zone = '+05:00'")?;
    client.expect_rows(
        "SELECT MAX(FROM_UNIXTIME(v)) FROM t",
        &["1970-01-01 05:00:09"],
    )?;
    client.execute("BEGIN")?;
    ensure!(client.execute("DELETE FROM t WHERE v > 0")? == 900);
    client.expect_rows("SELECT COUNT(*) FROM t", &["100"])?;
    client.execute("ROLLBACK")?;
    let error =
        client.expect_error("SELECT SUM(9223372036854775807 + v) FROM t", "out of range")?;
    ensure!(error.code() == Some(1690), "{error}");

    writes_from_backends(&mut client)?;

    cluster.freeze(1)?;
    client.expect_rows(JOIN, &JOINED)?;
    cluster.thaw(1)?;
    cluster.kill(2);
    client.expect_rows(JOIN, &JOINED)?;
    let log = cluster.log(0);
    ensure!(!log.contains("runs again on the frontend"), "{log}");

    // If a backend stops halfway, the query fails or completes. It never returns a partial result.
    let (mut rows, mut stopped) = (0, None);
    let read = client.for_each_row("SELECT MD5(REPEAT(k, 20000)) FROM t", |_| {
        rows += 1;
        stopped.get_or_insert_with(|| cluster.terminate(3));
    });
    stopped.transpose()?;
    ensure!(read.is_err() || rows == 1000, "{rows} rows");
    Ok(())
}

fn writes_from_backends(client: &mut Client) -> Result<()> {
    client.execute(&format!(
        "CREATE TABLE copy (v INT NOT NULL, k INT, n TINYINT) UNIQUE KEY(v, k)
        AUTO PARTITION BY LIST(v) () DISTRIBUTED BY HASH(k) BUCKETS 2 {FULL_BINLOG}"
    ))?;
    let insert = |n| format!("INSERT INTO copy SELECT v, k, {n} FROM t");
    ensure!(plan(client, &insert("1"))?.contains("Write: copy"));
    let ordered = format!("{} ORDER BY k", insert("1"));
    ensure!(!plan(client, &ordered)?.contains("Write: copy"));

    client.expect_error(&insert("k"), "Out of range")?;
    client.execute("BEGIN")?;
    ensure!(client.execute(&insert("1"))? == 1000);
    ensure!(client.execute(&format!("{} WHERE k < 10", insert("2")))? == 10);
    client.execute("COMMIT")?;
    client.expect_rows("SELECT COUNT(*), SUM(n) FROM copy", &["1000 | 1010"])?;
    client.expect_rows(
        r#"SELECT COUNT(*), COUNT(DISTINCT __DORIS_BINLOG_LSN__) FROM binlog("table" = "copy")"#,
        &["1000 | 1000"],
    )
}

/// Each backend is killed in turn, at a different point of a statement that it is helping with.
fn writes_outlive_a_backend(cluster: &Cluster) -> Result<()> {
    const ROWS: u64 = 2000;
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    for table in ["t", "copy"] {
        client.execute(&format!(
            "CREATE TABLE {table} (k INT, v STRING) DUPLICATE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 6"
        ))?;
    }
    client.execute(&format!(
        r#"INSERT INTO t SELECT number, '' FROM numbers("number" = "{ROWS}")"#
    ))?;
    let insert = "INSERT INTO copy SELECT k, MD5(REPEAT(k, 2000)) FROM t";
    let mut rounds = 0;
    while !cluster.log(0).contains("runs again on the frontend") {
        rounds += 1;
        ensure!(rounds <= 10, "no statement was caught halfway");
        let victim = 1 + rounds as usize % 3;
        wait_until("the insert has stages", || {
            Ok(plan(&mut client, insert)?.contains("input_tasks=3"))
        })?;
        let written = thread::scope(|scope| {
            let writing = scope.spawn(|| client.execute(insert));
            thread::sleep(Duration::from_millis(100) * rounds);
            cluster.kill(victim);
            writing.join().expect("the client does not panic")
        })?;
        ensure!(written == ROWS);
        cluster.restart(victim)?;
    }
    client.expect_rows(
        "SELECT COUNT(*), MIN(n), MAX(n) FROM (SELECT COUNT(*) n FROM copy GROUP BY k) AS counts",
        &[&format!("{ROWS} | {rounds} | {rounds}")],
    )
}

fn plan(client: &mut Client, query: &str) -> Result<String> {
    Ok(format!("{:?}", client.query(&format!("EXPLAIN {query}"))?))
}
