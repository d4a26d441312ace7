//! A backend's files and memory stay bounded when work is spread over many tablets or statements,
//! and a truncated file does limited harm.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, get, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const MEM_LIMIT_BYTES: u64 = 128 << 20;
/// Timed checkpoints are off, since they would free memory and hide a leak.
const LITTLE_MEMORY: &str = "mem_limit = 128M\ncheckpoint_interval_ms = 600000";

pub fn trials() -> Vec<Trial> {
    macro_rules! trials {
        ($($test:ident on $topology:ident with $configuration:expr,)+) => {
            vec![$(private_trial("capacity", stringify!($test), $topology, $configuration, $test)),+]
        };
    }
    let (standalone, cluster) = (Topology::Standalone, Topology::Separate { backends: 3 });
    trials![
        a_write_to_many_tablets_makes_few_files on standalone with "write_buffer_bytes = 1M",
        a_file_that_is_cut_short_fails_only_its_table on standalone with "",
        a_file_that_is_cut_short_is_copied_again on cluster with "",
        a_long_transaction_stays_within_mem_limit on standalone with LITTLE_MEMORY,
        a_delete_over_many_buckets_stays_within_mem_limit on standalone with LITTLE_MEMORY,
        a_wiped_backend_gets_many_small_tablets_back on cluster with "",
    ]
}

fn a_write_to_many_tablets_makes_few_files(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    fill_partitions(&mut client, 250, 30_000)?;
    client.execute("FLUSH TABLES")?;
    let files = segment_files(cluster, 0)?.len();
    ensure!(files < 10, "there are {files} files");
    cluster.restart(0)?;
    (database.connect()?).expect_rows("SELECT COUNT(*), SUM(k) FROM t", &["30000 | 449985000"])
}

fn a_file_that_is_cut_short_fails_only_its_table(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute("CREATE TABLE other (k INT)")?;
    cut_a_file_that_was_read(cluster, &mut client, &[0])?;
    client.expect_error("SELECT MAX(v) FROM t", "cut short")?;
    client.execute("INSERT INTO other VALUES (1)")?;
    client.expect_rows("SELECT k FROM other", &["1"])
}

fn a_file_that_is_cut_short_is_copied_again(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    cut_a_file_that_was_read(cluster, &mut client, &[1, 2])?;
    client.expect_rows("SELECT SUM(LENGTH(v)) FROM t", &["2000000"])?;
    wait_until("the replicas have been copied", || {
        Ok(client.attempt("ADMIN CHECK TABLE t").is_ok())
    })
}

fn a_long_transaction_stays_within_mem_limit(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute("CREATE TABLE t (k BIGINT, v STRING) UNIQUE KEY (k)")?;
    client.execute("BEGIN")?;
    for statement in 0..200 {
        client.execute(&insert_text(statement * 50, 50, 10_000))?;
    }
    check_heap(cluster)?;
    let totals = "SELECT COUNT(*), SUM(LENGTH(v)) FROM t";
    client.expect_rows(totals, &["10000 | 100000000"])?;
    client.execute("COMMIT")?;
    client.expect_rows(totals, &["10000 | 100000000"])?;
    check_heap(cluster)
}

fn a_delete_over_many_buckets_stays_within_mem_limit(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k BIGINT, v STRING) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 128 {FULL_BINLOG}"
    ))?;
    for statement in 0..20 {
        client.execute(&insert_text(statement * 1000, 1000, 10_000))?;
    }
    client.execute("FLUSH TABLES")?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("DELETE FROM t WHERE k % 10 <> 0")?;
    client.expect_rows("SELECT COUNT(*) FROM t", &["2000"])?;
    check_heap(cluster)?;
    client.expect_rows("SELECT SUM(LENGTH(v)) FROM s", &["180000000"])
}

fn a_wiped_backend_gets_many_small_tablets_back(cluster: &Cluster) -> Result<()> {
    const TABLETS: usize = 400;
    let mut client = cluster.create_database()?.connect()?;
    fill_partitions(&mut client, TABLETS / 4, 10_000)?;
    client.execute("FLUSH TABLES")?;
    cluster.wipe(3)?;
    cluster.restart(3)?;
    wait_until("the old backend is gone", || {
        Ok(client.query("SHOW BACKENDS")?.len() == 3)
    })?;
    let files = segment_files(cluster, 3)?.len();
    ensure!(files < TABLETS, "the copies shared no sync: {files} files");
    cluster.restart(3)?;
    client.execute("ADMIN CHECK TABLE t").map(drop)
}

/// Makes a table with four buckets in each partition.
fn fill_partitions(client: &mut Client, partitions: usize, rows: usize) -> Result<()> {
    client.execute(&format!(
        "CREATE TABLE t (p INT, k INT) UNIQUE KEY (p, k)
        PARTITION BY RANGE (p) (FROM (0) TO ({partitions}) INTERVAL 1)
        DISTRIBUTED BY HASH (k) BUCKETS 4 {FULL_BINLOG}"
    ))?;
    let insert = format!(
        r#"INSERT INTO t SELECT number % {partitions}, number FROM numbers("number" = "{rows}")"#
    );
    client.execute(&insert).map(drop)
}

fn insert_text(first_key: usize, rows: usize, length: usize) -> String {
    format!(
        r#"INSERT INTO t SELECT {first_key} + number, REPEAT('x', {length}) FROM numbers("number" = "{rows}")"#
    )
}

fn cut_a_file_that_was_read(cluster: &Cluster, client: &mut Client, nodes: &[usize]) -> Result<()> {
    client.execute("CREATE TABLE t (k BIGINT, v STRING) DISTRIBUTED BY HASH (k) BUCKETS 1")?;
    client.execute(&insert_text(0, 2000, 1000))?;
    // The check reads every replica.
    client.execute("ADMIN CHECK TABLE t")?;
    client.execute("FLUSH TABLES")?;
    for node in nodes {
        for path in segment_files(cluster, *node)? {
            File::options().write(true).open(path)?.set_len(4096)?;
        }
    }
    Ok(())
}

fn segment_files(cluster: &Cluster, node: usize) -> Result<Vec<PathBuf>> {
    let files = fs::read_dir(cluster.data_directory(node).join("be/segments"))?;
    files.map(|file| Ok(file?.path())).collect()
}

fn check_heap(cluster: &Cluster) -> Result<()> {
    let metrics = get(([127, 0, 0, 1], cluster.ports(0).http).into(), "/metrics")?.text;
    let mut lines = metrics.lines();
    let heap = lines.find_map(|line| line.strip_prefix("freshet_heap_bytes "));
    let heap: u64 = heap.context("no heap_bytes")?.parse()?;
    ensure!(heap < MEM_LIMIT_BYTES, "the heap has {heap} bytes");
    Ok(())
}
