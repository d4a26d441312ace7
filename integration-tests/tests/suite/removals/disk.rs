//! Tests of when the files of removed rows are deleted.

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;
use crate::storage::segment_bytes;

const FAST_MAINTENANCE: &str = "
logged_write_bytes_max = 2048
checkpoint_interval_ms = 100
compaction_interval_ms = 100
catalog_trash_expire_second = 1
";

pub fn trials() -> Vec<Trial> {
    vec![
        private_trial(
            "removals",
            "files_last_as_long_as_a_stream_or_the_bin_needs_them",
            Topology::Standalone,
            FAST_MAINTENANCE,
            files_last_as_long_as_a_stream_or_the_bin_needs_them,
        ),
        #[cfg(target_os = "linux")]
        crate::servers::trial(
            "removals::a_short_disk_empties_the_bin_oldest_first",
            || {
                let settings = "logged_write_bytes_max = 2048\ndisk_reserve_bytes = 1M";
                let program = std::path::Path::new(crate::servers::PROGRAM);
                let cluster = Cluster::simulate(program, Topology::Standalone, settings)?;
                cluster.with_logs(a_short_disk_empties_the_bin_oldest_first)?;
                cluster.check_no_panic()
            },
        ),
    ]
}

fn files_last_as_long_as_a_stream_or_the_bin_needs_them(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute(&format!(
        r#"CREATE TABLE t (k INT NOT NULL, note STRING) UNIQUE KEY (k)
        PARTITION BY RANGE (k) (PARTITION p VALUES LESS THAN MAXVALUE) {FULL_BINLOG}"#
    ))?;
    client.execute(r#"ALTER TABLE t SET ("binlog.ttl_seconds" = "1")"#)?;
    fill(&mut client, "t")?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("ALTER TABLE t DROP PARTITION p")?;
    wait_until("the bin has expired", || Ok(bin(&mut client)?.is_empty()))?;
    client.execute("ADMIN COMPACT TABLE t")?;
    client.execute("BEGIN")?;
    client.expect_rows("SELECT COUNT(*) FROM s FOR UPDATE", &["1000"])?;
    client.execute("COMMIT")?;
    wait_until("the files are gone", || Ok(segment_bytes(cluster)? == 0))?;
    client
        .expect_error("SELECT * FROM t FOR VERSION AS OF 1", "before the history")
        .map(drop)
}

#[cfg(target_os = "linux")]
fn a_short_disk_empties_the_bin_oldest_first(cluster: &Cluster) -> Result<()> {
    const RESERVE_BYTES: u64 = 1 << 20;
    let mut client = cluster.create_database()?.connect()?;
    for table in ["older", "newer", "kept"] {
        client.execute(&format!("CREATE TABLE {table} (k INT, note STRING)"))?;
        fill(&mut client, table)?;
    }
    let table_bytes = segment_bytes(cluster)? / 3;
    // This transaction's snapshot is older than the drops, and must not keep their files on disk.
    let mut slow = cluster.connect()?;
    slow.execute("BEGIN")?;
    let database = client.query("SELECT DATABASE()")?.concat().concat();
    let staged = "(-1, REPEAT('too long to be inline', 200))";
    slow.execute(&format!("INSERT INTO {database}.kept VALUES {staged}"))?;
    client.execute("DROP TABLE older")?;
    client.execute("DROP TABLE newer")?;

    let shrink_to = |tables: f64| {
        let disk_size = RESERVE_BYTES + (tables * table_bytes as f64) as u64;
        let warnings = cluster.log(0).matches("the disk is full").count();
        (cluster.machine(0)).configure(|settings| settings.segment_bytes_max = Some(disk_size))?;
        wait_until("the disk is short", || {
            Ok(cluster.log(0).matches("the disk is full").count() > warnings)
        })
    };
    shrink_to(2.5)?;
    client.execute("INSERT INTO kept VALUES (-2, '')")?;
    ensure!(bin(&mut client)? == ["newer"]);
    shrink_to(0.5)?;
    client.expect_error("INSERT INTO kept VALUES (-3, '')", "disk is full")?;
    ensure!(bin(&mut client)?.is_empty());
    slow.execute("COMMIT")?;
    client.expect_rows("SELECT COUNT(*) FROM kept", &["1002"])
}

fn fill(client: &mut Client, table: &str) -> Result<()> {
    let rows = r#"SELECT number, REPEAT('note', 100) FROM numbers("number" = "1000")"#;
    client
        .execute(&format!("INSERT INTO {table} {rows}"))
        .map(drop)
}

fn bin(client: &mut Client) -> Result<Vec<String>> {
    let rows = client.query("SHOW CATALOG RECYCLE BIN")?.into_iter();
    Ok(rows.map(|mut row| row.swap_remove(1)).collect())
}
