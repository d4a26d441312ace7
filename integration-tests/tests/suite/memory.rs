//! Work that needs more than `mem_limit` spills or fails, and other clients go on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use libtest_mimic::Trial;

use crate::processes::wait_until_listed;
use crate::servers::private_trial;

/// About 200 MB.
const WIDE: &str =
    r#"(SELECT number n, REPEAT(MD5(number), 12) s FROM numbers("number" = "500000")) AS wide"#;

pub fn trials() -> Vec<Trial> {
    let trial =
        |name, topology, settings, test| private_trial("memory", name, topology, settings, test);
    let (standalone, separate) = (Topology::Standalone, Topology::Separate { backends: 2 });
    let small = "mem_limit = 192M";
    vec![
        trial(
            "large_work_spills_or_fails",
            standalone,
            small,
            large_work_spills_or_fails,
        ),
        trial("joins_spill", standalone, "mem_limit = 128M", joins_spill),
        trial(
            "joins_spill",
            separate,
            "mem_limit = 128M\ndistributed_rows_min = 1",
            joins_spill,
        ),
        trial(
            "the_largest_is_stopped",
            standalone,
            small,
            the_largest_is_stopped,
        ),
        trial(
            "a_job_waits_for_memory",
            standalone,
            small,
            a_job_waits_for_memory,
        ),
        trial(
            "long_text_is_repeated_in_small_batches",
            standalone,
            small,
            long_text_is_repeated_in_small_batches,
        ),
    ]
}

fn large_work_spills_or_fails(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let (mut greedy, mut modest) = (database.connect()?, database.connect()?);
    modest.execute("CREATE TABLE t (k INT, v INT) UNIQUE KEY(k)")?;
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let served = scope.spawn(|| {
            for value in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                modest.execute(&format!("INSERT INTO t VALUES (1, {value}), (2, 0)"))?;
                ensure!(
                    modest.number("SELECT SUM(v) FROM t GROUP BY k ORDER BY k LIMIT 1")? == value
                );
            }
            Ok(())
        });
        let outcome = overreach(&mut greedy);
        is_over.store(true, Ordering::Relaxed);
        outcome.and(served.join().expect("the client does not panic"))
    })
}

fn overreach(client: &mut Client) -> Result<()> {
    for query in [
        format!("SELECT MAX(s), MAX(c) FROM (SELECT s, COUNT(*) OVER () c FROM {WIDE}) AS counted"),
        format!("SELECT LENGTH(GROUP_CONCAT(s)) FROM {WIDE}"),
        r#"SELECT MAX(REPEAT(number, 100000)) FROM numbers("number" = "8000")"#.to_owned(),
        format!("INSERT INTO t VALUES {}(1,1)", "(1,1),".repeat(1_500_000)),
    ] {
        let error = client.expect_error(&query, "mem_limit")?;
        ensure!(error.code() == Some(1037), "{error}");
    }
    let (mut rows, mut last) = (0, String::new());
    client.for_each_row(&format!("SELECT s FROM {WIDE} ORDER BY s"), |mut row| {
        rows += usize::from(row[0] > last);
        last = row.remove(0);
    })?;
    ensure!(rows == 500_000, "{rows} rows came in order");
    let most = format!("SELECT s FROM {WIDE} ORDER BY s DESC LIMIT 450000");
    client.expect_rows(
        &format!("SELECT COUNT(*), MAX(s) FROM ({most}) AS most"),
        &[&format!("450000 | {last}")],
    )?;
    client.expect_rows(
        &format!("SELECT COUNT(DISTINCT s), COUNT(*), MAX(s) FROM {WIDE}"),
        &[&format!("500000 | 500000 | {last}")],
    )?;
    client.expect_rows(
        &format!("SELECT COUNT(DISTINCT s), COUNT(DISTINCT n % 7), AVG(n) FROM {WIDE}"),
        &["500000 | 7 | 249999.5000"],
    )?;
    let counted = format!("SELECT s, COUNT(*) OVER (PARTITION BY s) c FROM {WIDE}");
    client.expect_rows(
        &format!("SELECT MAX(c), MAX(s) FROM ({counted}) AS counted"),
        &[&format!("1 | {last}")],
    )
}

/// Each join of wide rows must give what the same join of narrow ones gives in memory. `hot` is one
/// key for most of `a`'s rows, which no split can spread.
fn joins_spill(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute("SET batch_size = 1000")?;
    for (suffix, width) in [("narrow", 1), ("wide", 1500)] {
        for (table, step, hot_below, rows) in [("a", 2, 30_000, 40_000), ("b", 3, 2, 20_000)] {
            client.execute(&format!(
                r#"CREATE TABLE {table}_{suffix} (n BIGINT, k BIGINT, hot BIGINT, s STRING)
                PROPERTIES ("replication_num" = "1");
                INSERT INTO {table}_{suffix} SELECT number, IF(number % 97 = 0, NULL, number * {step}),
                IF(number < {hot_below}, -1, number), CONCAT(number % 7, REPEAT('x', {width}))
                FROM numbers("number" = "{rows}")"#
            ))?;
        }
    }
    client.execute("SET batch_size = DEFAULT")?;
    let (left, right) = ("SUM(a.n), MAX(LEFT(a.s, 1))", "SUM(b.n)");
    let both = format!("{left}, {right}");
    for (kind, key, values) in [
        ("INNER", "k", &*both),
        ("FULL", "k", &both),
        ("LEFT ANTI", "k", left),
        ("LEFT", "hot", &both),
        ("RIGHT", "hot", &both),
        ("RIGHT SEMI", "hot", right),
    ] {
        let mut join = |suffix| {
            client.query(&format!(
                "SELECT COUNT(*), {values} FROM a_{suffix} a {kind} JOIN b_{suffix} b
                ON a.{key} = b.{key} AND a.s <= b.s"
            ))
        };
        let (expected, found) = (join("narrow")?, join("wide")?);
        ensure!(
            found == expected,
            "{kind} on {key}: {found:?}, not {expected:?}"
        );
    }
    // With no equality. The left side is large, and can be read only once.
    client.execute(
        r#"CREATE TABLE few (n BIGINT, s STRING) DISTRIBUTED BY HASH (n) BUCKETS 4;
        INSERT INTO few VALUES (-1, '6'), (100, '3'), (20000, '5'), (39000, '1')"#,
    )?;
    for (kind, values) in [
        ("INNER", &*both),
        ("LEFT", &both),
        ("RIGHT", &both),
        ("FULL", &both),
        ("LEFT ANTI", left),
        ("RIGHT ANTI", right),
    ] {
        let mut join = |suffix| {
            client.query(&format!(
                "SELECT COUNT(*), {values} FROM (SELECT n, s FROM a_{suffix} JOIN (SELECT n FROM a_narrow) o USING (n)) a
                {kind} JOIN few b ON a.n < b.n AND a.s < b.s"
            ))
        };
        let (expected, found) = (join("narrow")?, join("wide")?);
        ensure!(found == expected, "{kind}: {found:?}, not {expected:?}");
    }
    let crossed = "SELECT COUNT(*), MAX(LENGTH(a.s)) FROM a_wide a CROSS JOIN few";
    client.expect_rows(crossed, &["160000 | 1501"])?;
    Ok(())
}

/// A sort with a LIMIT cannot spill, and holds its rows for as long as its client does not read
/// them.
fn the_largest_is_stopped(cluster: &Cluster) -> Result<()> {
    let text = |rows| {
        format!(r#"(SELECT REPEAT(MD5(number), 30) s FROM numbers("number" = "{rows}")) AS text"#)
    };
    let (mut large, mut smaller) = (cluster.connect()?, cluster.connect()?);
    large.leave_unread(&format!(
        "SELECT s FROM {} ORDER BY s LIMIT 25000",
        text(25_000)
    ))?;
    wait_until("the large query holds its rows", || {
        let listed = wait_until_listed(&mut smaller, "Query", "LIMIT 25000")?;
        Ok(listed[8].parse::<u64>()? > 48 << 20)
    })?;
    let length = smaller.number(&format!(
        "SELECT LENGTH(GROUP_CONCAT(s SEPARATOR '')) FROM {}",
        text(38_000)
    ))?;
    ensure!(length == 38_000 * 960);
    let error = large.expect_error("SELECT 1", "it held the most")?;
    ensure!(error.code() == Some(1037), "{error}");
    Ok(())
}

fn a_job_waits_for_memory(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute(
        r#"CREATE TABLE size (k INT, n INT) UNIQUE KEY(k); INSERT INTO size VALUES (1, 1000);
        CREATE TABLE out (n BIGINT) UNIQUE KEY(n);
        CREATE JOB hungry ON SCHEDULE EVERY 1 SECOND DO
        INSERT INTO out SELECT LENGTH(GROUP_CONCAT(REPEAT(RPAD(number, 1000, 'x'), n) SEPARATOR ''))
        FROM numbers("number" = "500") JOIN size"#,
    )?;
    // Ten failures of its own would pause it.
    wait_until("it has failed eleven times", || {
        Ok(client.number(
            "SELECT COUNT(*) FROM information_schema.job_runs WHERE ERROR LIKE '%mem_limit%'",
        )? > 10)
    })?;
    client.execute("INSERT INTO size VALUES (1, 3)")?;
    wait_until("it has gone on", || {
        Ok(client.query("SELECT n FROM out")? == [["1500000"]])
    })
}

/// A whole batch of either would have more than 2 GiB.
fn long_text_is_repeated_in_small_batches(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute(
        r#"CREATE TABLE one (k INT, s STRING); INSERT INTO one SELECT 1, REPEAT('x', 300000);
        CREATE TABLE many AS SELECT 1 k, number n FROM numbers("number" = "8192")"#,
    )?;
    for from in [
        "(SELECT n, REPEAT('x', 300000) s FROM many) AS t",
        "one JOIN many USING (k)",
    ] {
        let sql = format!("SELECT SUM(LOCATE('x', s, n + 1)) FROM {from}");
        ensure!(client.number(&sql)? == 8192 * 8193 / 2, "{sql}");
    }
    let built = "SELECT MAX(LENGTH(REPEAT(n, 100000))) FROM many";
    client.expect_error(built, "mem_limit")?;
    client.execute("SET batch_size = 20")?;
    client.expect_rows(built, &["400000"])
}
