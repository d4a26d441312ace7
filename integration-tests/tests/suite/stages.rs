//! Queries that run on the backends.

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const JOIN: &str = "SELECT a.k % 2, COUNT(*), SUM(b.v) FROM t a JOIN t b ON a.v = b.k
    WHERE a.k >= 100 GROUP BY 1 ORDER BY 1";
const JOINED: [&str; 2] = ["0 | 450 | 1800", "1 | 450 | 2250"];

pub fn trials() -> Vec<Trial> {
    vec![private_trial(
        "stages",
        "large_queries_run_on_backends",
        Topology::Separate { backends: 3 },
        "distributed_rows_min = 1000",
        large_queries_run_on_backends,
    )]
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
    freshet_integration_tests::wait_until("the join has stages", || {
        Ok(plan(&mut client, JOIN)?.contains("NetworkShuffleExec"))
    })?;
    client.expect_rows(JOIN, &JOINED)?;
    client.expect_rows(
        "SELECT COUNT(*), SUM(v) FROM s WHERE v > 7",
        &["200 | 1700"],
    )?;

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

    cluster.freeze(1)?;
    client.expect_rows(JOIN, &JOINED)?;
    cluster.thaw(1)?;
    cluster.kill(2);
    client.expect_rows(JOIN, &JOINED)?;
    let log = cluster.log(0);
    ensure!(!log.contains("runs again on the frontend"), "{log}");

    // A backend that stops halfway never cuts a result short.
    let (mut rows, mut stopped) = (0, None);
    let read = client.for_each_row("SELECT MD5(REPEAT(k, 20000)) FROM t", |_| {
        rows += 1;
        stopped.get_or_insert_with(|| cluster.terminate(3));
    });
    stopped.transpose()?;
    ensure!(read.is_err() || rows == 1000, "{rows} rows");
    Ok(())
}

fn plan(client: &mut Client, query: &str) -> Result<String> {
    Ok(format!("{:?}", client.query(&format!("EXPLAIN {query}"))?))
}
