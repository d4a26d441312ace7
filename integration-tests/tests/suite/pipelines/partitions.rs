//! Consuming a stream on a table with many partitions.

use std::fs;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster};

use crate::FULL_BINLOG;

const CYCLES: u64 = 10;
const CONSUME: &str = "INSERT INTO copy SELECT * FROM s";

pub fn a_consume_logs_only_its_partitions(cluster: &Cluster) -> Result<()> {
    let logged_by_cycles = |partitions: usize| -> Result<u64> {
        let database = cluster.create_database()?;
        let mut client = database.connect()?;
        create(&mut client, partitions)?;
        let before = log_bytes(cluster)?;
        for key in 0..CYCLES {
            client.execute(&format!("INSERT INTO t VALUES ({}, {key})", key % 3))?;
            ensure!(client.execute(CONSUME)? == 1);
        }
        let logged = log_bytes(cluster)? - before;
        client.expect_rows(
            "SELECT COUNT(*), MIN(LAST_CONSUMPTION_TIME) > 0, MAX(LAG)
            FROM information_schema.table_stream_consumption WHERE DB_NAME = DATABASE()",
            &[&format!("{partitions} | 1 | 0")],
        )?;
        Ok(logged)
    };
    let (few, many) = (logged_by_cycles(3)?, logged_by_cycles(1000)?);
    ensure!(few > 0 && many < 3 * few, "{many} bytes against {few}");
    Ok(())
}

pub fn a_restart_keeps_the_backlog(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    create(&mut client, 20)?;
    client.execute("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")?;
    client.execute(CONSUME)?;
    client.execute("INSERT INTO t VALUES (2, 4), (7, 5)")?;
    client.execute("DELETE FROM t WHERE p = 3")?;
    client.execute("FLUSH TABLES")?;

    cluster.restart(0)?;
    let mut client = database.connect()?;
    client.execute("INSERT INTO t VALUES (9, 6)")?;
    client.expect_rows("SELECT k FROM s ORDER BY k", &["3", "4", "5", "6"])?;
    ensure!(client.execute(CONSUME)? == 4);
    client.expect_rows("SELECT k FROM s", &[])
}

fn create(client: &mut Client, partitions: usize) -> Result<()> {
    client.execute(&format!(
        "CREATE TABLE t (p INT, k INT) UNIQUE KEY(p, k)
        PARTITION BY RANGE (p) (FROM (0) TO ({partitions}) INTERVAL 1)
        DISTRIBUTED BY HASH(k) BUCKETS 1 {FULL_BINLOG}"
    ))?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("CREATE TABLE copy (p INT, k INT)").map(drop)
}

fn log_bytes(cluster: &Cluster) -> Result<u64> {
    let files = fs::read_dir(cluster.data_directory(0).join("fe/log"))?;
    files.map(|file| Ok(file?.metadata()?.len())).sum()
}
