//! Tests that background compaction and retention free disk space without being asked to.

use std::fs;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const FAST_MAINTENANCE: &str = "
logged_write_bytes_max = 2048
checkpoint_interval_ms = 100
compaction_interval_ms = 100
";
const TOTALS: &str = "SELECT COUNT(*), SUM(v) FROM t";

pub fn trials() -> Vec<Trial> {
    let trial =
        |name, topology, test| private_trial("storage", name, topology, FAST_MAINTENANCE, test);
    vec![
        trial(
            "disk_use_follows_the_rows_and_not_their_history",
            Topology::Standalone,
            disk_use_follows_the_rows_and_not_their_history,
        ),
        trial(
            "a_replica_that_missed_a_cleaning_agrees_and_lets_go_too",
            Topology::Separate { backends: 3 },
            a_replica_that_missed_a_cleaning_agrees_and_lets_go_too,
        ),
    ]
}

fn disk_use_follows_the_rows_and_not_their_history(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    create_table(&mut client)?;
    client.execute("CREATE TABLE sink (k INT) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 1")?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    upsert(&mut client, 0, 1)?;
    let loaded = segment_bytes(cluster)?;
    for round in 1..=20 {
        upsert(&mut client, round, 2 + round % 5)?;
        client.execute("INSERT INTO sink SELECT k FROM s WHERE k < 10")?;
    }
    let totals = client.query(TOTALS)?;
    wait_until("the history is gone", || {
        Ok(segment_bytes(cluster)? < 2 * loaded && binlog_bytes(&mut client)? == 0)
    })?;

    let shown = cluster.admin_json(&["compact", &format!("{}.t", database.name)])?;
    let replicas = shown["replicas"].as_array().context("no replicas")?;
    let bytes: u64 = replicas.iter().filter_map(|it| it["bytes"].as_u64()).sum();
    ensure!(0 < bytes && bytes < loaded / 2, "{shown} of {loaded}");
    cluster.restart(0)?;
    let mut client = database.connect()?;
    ensure!(client.query(TOTALS)? == totals);

    let mut leaving = database.connect()?;
    leaving.execute("BEGIN")?;
    upsert(&mut leaving, 0, 1)?;
    client.execute(&format!("DROP DATABASE {} FORCE", database.name))?;
    ensure!(segment_bytes(cluster)? >= loaded);
    drop(leaving);
    wait_until(
        "the dropped tables and the abandoned write are gone",
        || Ok(segment_bytes(cluster)? == 0),
    )
}

fn a_replica_that_missed_a_cleaning_agrees_and_lets_go_too(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    create_table(&mut client)?;
    upsert(&mut client, 0, 1)?;
    cluster.kill(1);
    upsert(&mut client, 1, 3)?;
    wait_until("the records have expired", || {
        Ok(client.number(r#"SELECT COUNT(*) FROM binlog("table" = "t")"#)? == 0)
    })?;
    cluster.restart(1)?;
    wait_until("every replica has let go of them", || {
        let is_sound = client.attempt("ADMIN CHECK TABLE t").is_ok();
        Ok(is_sound && binlog_bytes(&mut client)? == 0)
    })?;
    client.expect_rows(TOTALS, &["3000 | 1000"])
}

fn create_table(client: &mut Client) -> Result<()> {
    client.execute(&format!(
        "CREATE TABLE t (k INT, v INT, note STRING) UNIQUE KEY(k) DISTRIBUTED BY HASH(k) BUCKETS 2 {FULL_BINLOG}"
    ))?;
    let brief = r#"ALTER TABLE t SET ("binlog.ttl_seconds" = "1")"#;
    client.execute(brief).map(drop)
}

/// Writes every `step`th of 3,000 keys.
fn upsert(client: &mut Client, value: i64, step: i64) -> Result<()> {
    let sql = format!(
        r#"INSERT INTO t SELECT number, {value}, REPEAT('note', 20) FROM numbers("number" = "3000")
        WHERE number % {step} = {value} % {step}"#
    );
    client.execute(&sql).map(drop)
}

fn binlog_bytes(client: &mut Client) -> Result<u64> {
    let replicas = client.query("SHOW TABLETS FROM t")?;
    replicas.iter().map(|row| Ok(row[7].parse::<u64>()?)).sum()
}

pub fn segment_bytes(cluster: &Cluster) -> Result<u64> {
    let files = fs::read_dir(cluster.data_directory(0).join("be/segments"))?;
    // A file may be deleted after it is listed and before its size is read.
    let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
    Ok(sizes.sum())
}
