//! Input past a limit gets an error that names its setting, and input below one is served.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Cluster, Database, Topology, wait_until};
use itertools::Itertools;
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::{SharedCluster, private_trial};

const LOW_LIMITS: &str = "
max_allowed_packet = 4K
login_packet_bytes_max = 1K
nesting_max = 3
columns_max = 3
partitions_max = 2
buckets_max = 2
max_connections = 3
transaction_timeout_seconds = 2
";

pub fn trials(cluster: &SharedCluster) -> Vec<Trial> {
    let low = |name, test| private_trial("limits", name, Topology::Standalone, LOW_LIMITS, test);
    let mut trials = cluster.database_trials(
        "limits",
        &[
            ("deep_nesting_is_served", deep_nesting_is_served),
            ("long_chains_are_served", long_chains_are_served),
        ],
    );
    trials.push(low("each_is_a_setting", each_is_a_setting));
    trials.push(low("an_old_transaction_ends", an_old_transaction_ends));
    trials.push(low(
        "silent_http_clients_are_dropped",
        silent_http_clients_are_dropped,
    ));
    trials
}

fn silent_http_clients_are_dropped(cluster: &Cluster) -> Result<()> {
    let connect = || TcpStream::connect(("127.0.0.1", cluster.ports(0).http));
    let mut silent = [connect()?, connect()?, connect()?];
    silent[0].write_all(b"GET /api/health HT")?;
    let (mut waiting, mut reply) = (connect()?, String::new());
    waiting.write_all(b"GET /api/health HTTP/1.0\r\n\r\n")?;
    for socket in silent.iter_mut().chain([&mut waiting]) {
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        reply.clear();
        socket.read_to_string(&mut reply)?;
    }
    ensure!(reply.contains("200 OK"), "{reply}");
    Ok(())
}

fn each_is_a_setting(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client
        .execute("CREATE TABLE t (a INT NOT NULL, b INT, c INT) AUTO PARTITION BY LIST (a) ()")?;
    client.execute("INSERT INTO t (a) VALUES (1), (2)")?;
    client.expect_rows("SELECT (((@@max_allowed_packet)))", &["4096"])?;
    let listed = (1..=3)
        .map(|n| format!("PARTITION p{n} VALUES IN ({n})"))
        .join(", ");
    for (sql, setting) in [
        ("SELECT ((((1))))", "nesting_max"),
        ("SELECT NOT NOT NOT NOT 1", "nesting_max"),
        ("CREATE TABLE u (a INT, b INT, c INT, d INT)", "columns_max"),
        ("CREATE TABLE u AS SELECT 1 a, 2 b, 3 c, 4 d", "columns_max"),
        ("ALTER TABLE t ADD COLUMN d INT", "columns_max"),
        (
            "CREATE TABLE u (a INT) DISTRIBUTED BY HASH(a) BUCKETS 3",
            "buckets_max",
        ),
        (
            &format!("CREATE TABLE u (a INT) PARTITION BY LIST (a) ({listed})"),
            "partitions_max",
        ),
        (
            "CREATE TABLE u (a INT) PARTITION BY RANGE (a) (FROM (0) TO (2000000000) INTERVAL 1)",
            "partitions_max",
        ),
        (
            "ALTER TABLE t ADD PARTITION p3 VALUES IN (3)",
            "partitions_max",
        ),
        ("INSERT INTO t (a) VALUES (3)", "partitions_max"),
        ("SELECT REPEAT('x', 5000)", "max_allowed_packet"),
    ] {
        client.expect_error(sql, setting)?;
    }

    let long_name = Database {
        cluster,
        name: "d".repeat(2000),
    };
    let refusal = long_name.connect().err().context("a long login passed")?;
    ensure!(
        format!("{refusal:#}").contains("login_packet_bytes_max"),
        "{refusal:#}"
    );
    let mut others = Vec::new();
    wait_until("earlier connections have gone", || {
        others.extend(database.connect());
        Ok(others.len() == 2)
    })?;
    let refusal = database
        .connect()
        .err()
        .context("a fourth connection passed")?;
    ensure!(
        format!("{refusal:#}").contains("'max_connections' is 3"),
        "{refusal:#}"
    );
    client.expect_rows("SELECT COUNT(*) FROM t", &["2"])
}

fn an_old_transaction_ends(cluster: &Cluster) -> Result<()> {
    const SETTING: &str = "transaction_timeout_seconds";
    let database = cluster.create_database()?;
    let (mut reader, mut client) = (database.connect()?, database.connect()?);
    client.execute(&format!(
        "CREATE TABLE t (k INT) UNIQUE KEY(k) {FULL_BINLOG}; CREATE STREAM s ON TABLE t;
         CREATE TABLE out (k INT); INSERT INTO t VALUES (1)"
    ))?;
    reader.execute("BEGIN; SELECT * FROM t")?;
    client.execute("BEGIN; INSERT INTO out SELECT k FROM s")?;
    wait_until("the transaction has expired", || {
        Ok(client
            .attempt("SELECT 1")
            .is_err_and(|error| error.mentions(SETTING)))
    })?;
    for sql in ["INSERT INTO out VALUES (2)", "COMMIT"] {
        ensure!(
            client
                .attempt(sql)
                .is_err_and(|error| error.mentions(SETTING)),
            "{sql}"
        );
    }
    client.expect_rows("SELECT k FROM out UNION ALL SELECT -k FROM s", &["-1"])?;
    // A transaction that has only read holds nothing, so its timeout has not started.
    reader.execute("INSERT INTO out SELECT k FROM s; COMMIT")?;
    client.expect_rows("SELECT k FROM out UNION ALL SELECT -k FROM s", &["1"])
}

fn nested(before: &str, core: &str, after: &str, levels: usize) -> String {
    [&before.repeat(levels), core, &after.repeat(levels)].concat()
}

/// If any of these took cubic or exponential time, the client would time out.
fn deep_nesting_is_served(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute("CREATE TABLE t (k INT, v INT); INSERT INTO t VALUES (1, 1), (2, NULL)")?;
    for (before, after, expected) in [
        ("", " = v", ["1", "NULL"]),
        ("k + (", ")", ["200", "NULL"]),
        ("IF(", ", k + 1, 0)", ["2", "0"]),
        ("IFNULL(", ", 5) + 1", ["200", "204"]),
        ("COALESCE(NULL, ", ", k)", ["1", "2"]),
        ("NULLIF(", ", 0)", ["1", "NULL"]),
        ("GREATEST(", ", 7)", ["7", "NULL"]),
        ("(", " BETWEEN 1 AND k)", ["1", "NULL"]),
        ("", " IN (1, 2)", ["1", "NULL"]),
        ("CASE ", " WHEN 1 THEN 0 WHEN 0 THEN 1 END", ["0", "NULL"]),
    ] {
        let value = nested(before, "v", after, 199);
        client.expect_rows(&format!("SELECT {value} FROM t ORDER BY k"), &expected)?;
    }

    // A deeply nested expression means the same in each clause, and its untaken branches are not
    // evaluated.
    let tall = |core| nested("ABS(", core, ")", 60);
    let (k, key, sum) = (tall("k"), tall("k % 2"), tall("SUM(k)"));
    let overflow = tall("9223372036854775807 * k");
    let (today, json) = (
        nested("DATE(", "NOW() + INTERVAL k - k DAY", ")", 60),
        tall("'[3]' ->> '$[0]'"),
    );
    for (sql, expected) in [
        (
            format!("SELECT {key}, {sum}, MAX({k}) FROM t GROUP BY k % 2 ORDER BY {key}"),
            &["0 | 2 | 2", "1 | 1 | 1"][..],
        ),
        (
            format!("SELECT {k} + 1 FROM t GROUP BY {k} HAVING {k} > 1"),
            &["3"],
        ),
        (
            format!("SELECT SUM({k}) OVER (ORDER BY {k} DESC) FROM t ORDER BY k"),
            &["3", "2"],
        ),
        (
            format!("SELECT a.k FROM t a JOIN t b ON {} = b.k + 1", tall("a.k")),
            &["2"],
        ),
        (
            format!(
                "SELECT k FROM t o WHERE EXISTS (SELECT 1 FROM t WHERE {} = k + 1)",
                tall("o.k")
            ),
            &["2"],
        ),
        (
            format!(
                "SELECT COALESCE(NULLIF({}, 1), {overflow}) FROM t ORDER BY k",
                nested("IFNULL(", "k", ", 0)", 20)
            ),
            &["9223372036854775807", "2"],
        ),
        (
            format!("SELECT {today} = CURDATE(), {json} FROM t WHERE k = 1"),
            &["1 | 3"],
        ),
        (
            nested(
                "SELECT k + 1 k FROM (",
                "SELECT k FROM t",
                ") a WHERE k > 1",
                199,
            ),
            &["201"],
        ),
        (
            nested("SELECT k * k k FROM (", "SELECT v k FROM t", ") a", 60) + " WHERE k > 0",
            &["1"],
        ),
    ] {
        client.expect_rows(&sql, expected)?;
    }
    client.expect_error(
        &format!("SELECT {overflow} FROM t"),
        "BIGINT value is out of range",
    )?;
    client
        .expect_error(
            &format!("SELECT {}", nested("(", "1", ")", 201)),
            "nesting_max",
        )
        .map(drop)
}

fn long_chains_are_served(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute("CREATE TABLE t (k INT); INSERT INTO t VALUES (1), (10000), (NULL)")?;
    for (test, link, expected) in [("=", " OR ", "10000"), ("<>", " AND ", "1")] {
        let chain = (2..10_002).map(|n| format!("k {test} {n}")).join(link);
        client.expect_rows(&format!("SELECT k FROM t WHERE {chain}"), &[expected])?;
    }
    Ok(())
}
