//! A noisy neighbour runs heavy work of many kinds, in random order. The workload's clients must
//! see no failure meanwhile.

use std::thread;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, Topology};
use libtest_mimic::Trial;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::FULL_BINLOG;
use crate::servers::{private_trial, setting};
use crate::workload::{ErrorPolicy, Workload};

const OUT_OF_MEMORY: u16 = 1037;
const TIMED_OUT: u16 = 3024;

type HeavyWork = fn(&Database) -> Result<()>;

const HEAVY_WORK: [HeavyWork; 9] = [
    many_tablets,
    stalled_readers,
    long_transaction,
    wide_delete,
    wide_table,
    heavy_join,
    large_join,
    endless_text,
    loads_in_a_row,
];

pub fn trials() -> [Trial; 2] {
    [Topology::Standalone, Topology::Separate { backends: 3 }].map(|topology| {
        private_trial(
            "faults",
            "a_greedy_neighbour",
            topology,
            "mem_limit = 256M",
            play,
        )
    })
}

fn play(cluster: &Cluster) -> Result<()> {
    let seed = setting("FRESHET_SEED", 1)?;
    let mut random = StdRng::seed_from_u64(seed);
    let modest = cluster.create_database()?;
    let replicas = modest.connect()?.query("SHOW BACKENDS")?.len();
    let workload = Workload::create(&modest, replicas, ErrorPolicy::Forbidden, seed)?;
    workload.during(|| {
        for _ in 0..setting("FRESHET_GREEDY_ROUNDS", 1)? {
            let mut all_work = HEAVY_WORK;
            all_work.shuffle(&mut random);
            for together in all_work.chunks(2) {
                workload.wake_clients();
                thread::scope(|scope| {
                    let running = together
                        .iter()
                        .map(|work| scope.spawn(|| run_in_new_database(cluster, *work)));
                    let running: Vec<_> = running.collect();
                    running
                        .into_iter()
                        .try_for_each(|it| it.join().expect("the neighbour does not panic"))
                })?;
                workload.advance()?;
            }
        }
        Ok(())
    })
}

fn run_in_new_database(cluster: &Cluster, work: HeavyWork) -> Result<()> {
    let database = cluster.create_database()?;
    work(&database)?;
    let drop = format!("DROP DATABASE {} FORCE", database.name);
    database.connect()?.execute(&drop).map(|_| ())
}

/// The neighbour's own statements may run out of memory or time.
fn attempt(client: &mut Client, sql: &str) -> Result<()> {
    if let Err(error) = client.attempt(sql) {
        ensure!(
            matches!(error.code(), Some(OUT_OF_MEMORY | TIMED_OUT)),
            "{sql:.200}: {error}"
        );
    }
    Ok(())
}

fn numbers(count: usize) -> String {
    format!(r#"FROM numbers("number" = "{count}")"#)
}

fn text_table(database: &Database, buckets: usize, rows: usize) -> Result<Client> {
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k BIGINT, v STRING) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS {buckets} {FULL_BINLOG}"
    ))?;
    attempt(
        &mut client,
        &format!(
            "INSERT INTO t SELECT number, REPEAT('x', 1000) {}",
            numbers(rows)
        ),
    )?;
    Ok(client)
}

fn partitioned(database: &Database, partitions: usize, values: usize, rows: usize) -> Result<()> {
    let mut client = database.connect()?;
    let values: String = (0..values)
        .map(|number| format!(", v{number} INT"))
        .collect();
    client.execute(&format!(
        "CREATE TABLE t (p INT, k INT{values}) UNIQUE KEY (p, k)
        PARTITION BY RANGE (p) (FROM (0) TO ({partitions}) INTERVAL 1) DISTRIBUTED BY HASH (k) BUCKETS 2"
    ))?;
    attempt(
        &mut client,
        &format!(
            "INSERT INTO t (p, k) SELECT number % {partitions}, number {}",
            numbers(rows)
        ),
    )?;
    attempt(&mut client, "SELECT COUNT(*) FROM t")
}

fn many_tablets(database: &Database) -> Result<()> {
    partitioned(database, 300, 1, 100_000)
}

fn wide_table(database: &Database) -> Result<()> {
    partitioned(database, 30, 1000, 300)
}

fn stalled_readers(database: &Database) -> Result<()> {
    let _client = text_table(database, 4, 40_000)?;
    let mut readers = Vec::new();
    for _ in 0..15 {
        let mut reader = database.connect()?;
        // A reader that is refused for lack of memory has added to the pressure too.
        let _ = reader.leave_unread("SELECT * FROM t");
        readers.push(reader);
    }
    Ok(())
}

fn long_transaction(database: &Database) -> Result<()> {
    let mut client = text_table(database, 4, 0)?;
    client.execute("BEGIN")?;
    for first in (0..60_000).step_by(300) {
        attempt(
            &mut client,
            &format!(
                "INSERT INTO t SELECT {first} + number, REPEAT('x', 1000) {}",
                numbers(300)
            ),
        )?;
    }
    attempt(&mut client, "COMMIT")
}

fn wide_delete(database: &Database) -> Result<()> {
    attempt(
        &mut text_table(database, 64, 60_000)?,
        "DELETE FROM t WHERE k % 10 <> 0",
    )
}

fn heavy_join(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE t AS SELECT number k, number % 20 g {}",
        numbers(90_000)
    ))?;
    client.execute("SET query_timeout = 3")?;
    attempt(
        &mut client,
        "SELECT COUNT(*) FROM t a JOIN t b ON a.g = b.g AND a.k + b.k = 7",
    )
}

fn large_join(database: &Database) -> Result<()> {
    let join = "SELECT COUNT(*) FROM t a JOIN t b ON a.k = b.k AND a.v <= b.v";
    attempt(&mut text_table(database, 4, 90_000)?, join)
}

fn endless_text(database: &Database) -> Result<()> {
    let sql = format!(
        "SELECT LENGTH(GROUP_CONCAT(REPEAT(MD5(number), 30))) {}",
        numbers(10_000_000)
    );
    attempt(&mut database.connect()?, &sql)
}

fn loads_in_a_row(database: &Database) -> Result<()> {
    let mut client = text_table(database, 1, 0)?;
    let load = format!("INSERT INTO t SELECT number, 'v' {}", numbers(20_000));
    (0..20).try_for_each(|_| attempt(&mut client, &load))
}
