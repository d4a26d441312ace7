//! A chain of two jobs that sums the workload's events. The table between them keeps a record only
//! until it is consumed, so retention runs throughout.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::wait_until;

use super::scenario::FaultScenario;

const SUMS: &str = "SELECT op % 7 AS g, COUNT(*) AS n, SUM(k) AS total";

impl FaultScenario<'_> {
    /// Creates the jobs, with their tables and streams. Call it before the first event is written.
    pub fn start_chain(&self) -> Result<()> {
        let (database, replicas) = (&self.workload.database.name, self.backends().len());
        let layout = |key| {
            format!(
                r#"DISTRIBUTED BY HASH ({key}) BUCKETS 2 PROPERTIES ("replication_num" = "{replicas}",
                "binlog.enable" = "true", "binlog.format" = "ROW", "binlog.ttl_seconds" = "1")"#
            )
        };
        let (relay, sums) = (layout("k"), layout("g"));
        let mut client = self.connect()?;
        for statement in [
            format!("CREATE TABLE relay (k BIGINT, op BIGINT) DUPLICATE KEY (k) {relay}"),
            format!("CREATE TABLE sums (g INT, n BIGINT, total BIGINT) UNIQUE KEY (g) {sums}"),
            r#"CREATE STREAM to_relay ON TABLE events PROPERTIES ("type" = "detail")"#.into(),
            r#"CREATE STREAM to_sum ON TABLE relay PROPERTIES ("type" = "append_only")"#.into(),
            format!(
                r#"CREATE JOB {database}_relay ON STREAM to_relay
                DO INSERT INTO relay SELECT k, op FROM to_relay@next("max_rows" = "200")"#
            ),
            format!(
                "CREATE JOB {database}_sum ON STREAM to_sum
                DO MERGE INTO sums USING ({SUMS} FROM to_sum GROUP BY g) d ON sums.g = d.g
                WHEN MATCHED THEN UPDATE SET n = sums.n + d.n, total = sums.total + d.total
                WHEN NOT MATCHED THEN INSERT (g, n, total) VALUES (d.g, d.n, d.total)"
            ),
        ] {
            client.execute(&statement)?;
        }
        Ok(())
    }

    /// Checks that each event was counted exactly once. Call it after the clients have stopped.
    pub fn check_chain(&self) -> Result<()> {
        let mut client = self.connect()?;
        let backlog =
            "SELECT COUNT(*) FROM (SELECT k FROM to_relay UNION ALL SELECT k FROM to_sum) b";
        let drained = wait_until("the jobs have caught up", || {
            Ok(client.number(backlog)? == 0)
        });
        let jobs =
            client.query("SELECT JOB_NAME, STATUS, LAST_ERROR FROM information_schema.jobs")?;
        drained.with_context(|| format!("{jobs:?}"))?;

        let twice = client.query("SELECT k FROM relay GROUP BY k HAVING COUNT(*) > 1")?;
        ensure!(twice.is_empty(), "these were relayed twice: {twice:?}");
        let kept = client.query("SELECT g, n, total FROM sums ORDER BY g")?;
        let fresh = client.query(&format!("{SUMS} FROM events GROUP BY g ORDER BY g"))?;
        ensure!(kept == fresh, "the sums are {kept:?}, not {fresh:?}");

        wait_until("the consumed records have been purged", || {
            Ok(client.number(r#"SELECT COUNT(*) FROM binlog("table" = "relay")"#)? == 0)
        })?;
        client.execute("ADMIN CHECK TABLE relay")?;
        client.execute("ADMIN CHECK TABLE sums").map(drop)
    }
}
