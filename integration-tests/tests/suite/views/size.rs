//! Views that are larger than memory, and backlogs that are larger than their tables.

use anyhow::Result;
use freshet_integration_tests::Cluster;

/// The view holds about 100 MB, and so does its state.
pub fn a_view_can_be_larger_than_memory(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    for sql in [
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY(k)",
        r#"INSERT INTO t SELECT number, 0 FROM numbers("number" = "200000")"#,
        "CREATE MATERIALIZED VIEW wide AS SELECT k, MAX(REPEAT(MD5(k + v), 16)) AS s FROM t GROUP BY k",
        "PAUSE MATERIALIZED VIEW JOB ON wide",
        "UPDATE t SET v = 1 WHERE k % 10 = 0",
        "REFRESH MATERIALIZED VIEW wide",
    ] {
        client.execute(sql)?;
    }
    let modes = r#"SELECT RefreshMode, RowsWritten FROM tasks("type" = "mv") ORDER BY TaskId"#;
    client.expect_rows(modes, &["COMPLETE | 200000", "INCREMENTAL | 20000"])?;
    let right = "SELECT COUNT(*), SUM(RIGHT(s, 32) = MD5(k + (k % 10 = 0))) FROM wide";
    client.expect_rows(right, &["200000 | 200000"])
}

pub fn a_large_backlog_is_not_applied(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    for sql in [
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY(k)",
        "CREATE MATERIALIZED VIEW total AS SELECT SUM(v) AS v FROM t",
        "PAUSE MATERIALIZED VIEW JOB ON total",
        r#"INSERT INTO t SELECT number, 2 FROM numbers("number" = "60000")"#,
    ] {
        client.execute(sql)?;
    }
    client.expect_rows("SELECT * FROM total", &["120000"])?;
    client.execute("REFRESH MATERIALIZED VIEW total")?;
    cluster.restart_all()?;
    let mut client = cluster.connect()?;
    let reason =
        r#"SELECT IvmFallbackReason FROM tasks("type" = "mv") ORDER BY TaskId DESC LIMIT 1"#;
    client.expect_rows(reason, &["A large share of the rows had changed"])?;
    client.expect_rows("SELECT * FROM test_0000.total", &["120000"])
}
