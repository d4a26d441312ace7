//! Tests that secondary indexes are built, kept and dropped on every replica, and never change an
//! answer. `cases/index_*.case` test their SQL.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use libtest_mimic::Trial;

use crate::servers::private_trial;

const ROWS: u64 = 20_000;
/// An index on an INT column has the value and a row number for each row.
const INDEX_BYTES: u64 = 8 * ROWS;
const SMALL_FILES: &str = "
memtable_bytes = 65536
checkpoint_interval_ms = 200
compaction_interval_ms = 200
";

pub fn trials() -> Vec<Trial> {
    let backends = Topology::Separate { backends: 3 };
    vec![
        private_trial(
            "indexes",
            "every_replica_has_the_index",
            backends,
            "",
            every_replica_has_the_index,
        ),
        private_trial(
            "indexes",
            "writers_go_on_meanwhile",
            backends,
            SMALL_FILES,
            writers_go_on_meanwhile,
        ),
        private_trial(
            "indexes",
            "a_damaged_index_is_built_again",
            Topology::Standalone,
            "compaction_interval_ms = 200",
            a_damaged_index_is_built_again,
        ),
    ]
}

fn every_replica_has_the_index(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    fill(&mut client)?;
    let plain = replica_bytes(&mut client)?[0];
    let wait_for = |client: &mut Client, what, indexes| {
        let has_them = |bytes: &u64| bytes.saturating_sub(plain) / INDEX_BYTES == indexes;
        wait_until(what, || {
            let replicas = replica_bytes(client)?;
            Ok(replicas.len() == 3 && replicas.iter().all(|it| *it >= plain && has_them(it)))
        })
    };

    cluster.kill(1);
    client.execute("CREATE INDEX by_v ON t (v)")?;
    check_answers(&mut client)?;
    cluster.restart(1)?;
    wait_for(&mut client, "a replica that was down has the index", 1)?;
    cluster.wipe(2)?;
    cluster.restart(2)?;
    wait_for(&mut client, "a new replica has the index", 1)?;

    cluster.restart_all()?;
    let mut client = database.connect()?;
    check_answers(&mut client)?;
    client.execute("DROP INDEX by_v ON t")?;
    wait_for(&mut client, "the index is gone", 0)?;
    client.execute("ADMIN CHECK TABLE t").map(drop)
}

fn writers_go_on_meanwhile(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    fill(&mut client)?;
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut client, mut rounds) = (database.connect()?, 0);
            while !is_done.load(Ordering::Relaxed) {
                rounds += 1;
                let value = rounds % 20;
                client.execute(&format!(
                    "UPDATE t SET v = v + 1 WHERE v = {value} OR k % 97 = {value}"
                ))?;
                client.execute(&format!("DELETE FROM t WHERE k = {rounds}"))?;
                client.execute(&format!("INSERT INTO t VALUES (-{rounds}, {value})"))?;
            }
            anyhow::Ok(rounds)
        });
        let outcome = (1..=3).try_for_each(|backend| {
            client.execute("CREATE INDEX by_v ON t (v)")?;
            check_answers(&mut client)?;
            cluster.restart(backend)?;
            check_answers(&mut client)?;
            client.execute("ADMIN COMPACT TABLE t")?;
            check_answers(&mut client)?;
            client.execute("DROP INDEX by_v ON t").map(drop)
        });
        is_done.store(true, Ordering::Relaxed);
        ensure!(writer.join().expect("the writer does not panic")? > 0);
        outcome
    })?;
    ensure!(client.number("SELECT COUNT(*) FROM t")? == ROWS as i64);
    Ok(())
}

fn a_damaged_index_is_built_again(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    fill(&mut client)?;
    let of_table = segment_files(cluster)?;
    client.execute("CREATE INDEX by_v ON t (v)")?;
    let of_index = &segment_files(cluster)? - &of_table;
    ensure!(!of_index.is_empty());
    cluster.terminate(0)?;
    for path in &of_index {
        let mut bytes = fs::read(path)?;
        let middle = bytes.len() / 2;
        bytes[middle..middle + 64].fill(0xff);
        fs::write(path, bytes)?;
    }

    cluster.restart(0)?;
    let mut client = database.connect()?;
    check_answers(&mut client)?;
    wait_until("the index has been replaced", || {
        client.execute("FLUSH TABLES")?;
        let files = segment_files(cluster)?;
        Ok(files.is_disjoint(&of_index) && files.len() > of_table.len())
    })?;
    check_answers(&mut client)?;
    client.execute("ADMIN CHECK TABLE t").map(drop)
}

fn fill(client: &mut Client) -> Result<()> {
    client.execute(
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 1",
    )?;
    client.execute(&format!(
        r#"INSERT INTO t SELECT number, number * 7919 % 5000 FROM numbers("number" = "{ROWS}")"#
    ))?;
    wait_until("every replica has the rows", || {
        client.execute("FLUSH TABLES")?;
        Ok(replica_bytes(client)?
            .iter()
            .all(|bytes| *bytes >= 8 * ROWS))
    })
}

/// Compares searches of `v` with scans that cannot search, each pair in one snapshot.
fn check_answers(client: &mut Client) -> Result<()> {
    for condition in [
        "= 7",
        "IN (3, 19, 4999)",
        "BETWEEN 5 AND 15",
        "< 4",
        "IN (SELECT k FROM t WHERE k BETWEEN -3 AND 40)",
    ] {
        let total =
            |value| format!("SELECT COUNT(*), SUM(k), SUM(v) FROM t WHERE {value} {condition}");
        let rows = client.query(&format!("{} UNION ALL {}", total("v"), total("v DIV 1")))?;
        ensure!(rows[0] == rows[1], "v {condition}: {rows:?}");
    }
    Ok(())
}

fn replica_bytes(client: &mut Client) -> Result<Vec<u64>> {
    let replicas = client.query("SHOW TABLETS FROM t")?;
    Ok(Vec::from_iter(
        replicas.iter().map(|row| row[6].parse().unwrap_or(0)),
    ))
}

fn segment_files(cluster: &Cluster) -> Result<BTreeSet<PathBuf>> {
    let files = fs::read_dir(cluster.data_directory(0).join("be/segments"))?;
    files.map(|entry| Ok(entry?.path())).collect()
}
