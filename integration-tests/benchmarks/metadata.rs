//! Measures a frontend's memory and restart time, with many tablets and after many commits.
//!
//! Each commit is a one-row INSERT into a random tablet. Memory is the peak resident set. A restart
//! lasts from SIGKILL until the frontend has acknowledged a new commit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use freshet_integration_tests::{Cluster, Database, Topology};
use itertools::Itertools;

const TARGET_MIB: u64 = 500;
const TARGET_RESTART: Duration = Duration::from_secs(5);
const BUCKETS: u64 = 100;
const CLIENTS: usize = 64;
const REPORT_EVERY: u64 = 100_000;
const RESTARTS: usize = 3;

#[derive(Parser)]
struct MetadataArgs {
    /// The server, such as target/release/freshet
    program: PathBuf,
    /// The number of tables, each of which has 100 tablets
    #[arg(long, default_value_t = 100)]
    tables: u64,
    #[arg(long, default_value_t = 1_000_000)]
    commits: u64,
    /// Use three frontends and three backends, instead of one of each
    #[arg(long)]
    replicated: bool,
}

fn main() -> Result<()> {
    let arguments = MetadataArgs::parse();
    let topology = match arguments.replicated {
        true => Topology::Replicated,
        false => Topology::Separate { backends: 1 },
    };
    let cluster = Cluster::start(&arguments.program, topology, "")?;
    cluster.with_logs(|cluster| measure(cluster, &arguments))
}

fn measure(cluster: &Cluster, arguments: &MetadataArgs) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    for table in 0..arguments.tables {
        client.execute(&format!(
            r#"CREATE TABLE t{table} (k BIGINT) DUPLICATE KEY (k) DISTRIBUTED BY HASH (k)
            BUCKETS {BUCKETS} PROPERTIES ("changelog.enable" = "true")"#
        ))?;
    }
    let (begun, started) = (AtomicU64::new(0), Instant::now());
    thread::scope(|scope| {
        let write = || commit(&database, arguments, &begun, started);
        let clients = (0..CLIENTS).map(|_| scope.spawn(write)).collect_vec();
        let mut clients = clients.into_iter();
        clients.try_for_each(|client| client.join().expect("a client panicked"))
    })?;

    let (mut peak, mut slowest) = (peak_mib(cluster)?, Duration::ZERO);
    let leader = cluster.leader()?;
    for _ in 0..RESTARTS {
        let killed = Instant::now();
        cluster.restart(leader)?;
        let mut client = database.connect_to(leader)?;
        client.execute("INSERT INTO t0 VALUES (0)")?;
        println!("restarted in {:.2?}", killed.elapsed());
        slowest = slowest.max(killed.elapsed());
        peak = peak.max(peak_mib(cluster)?);
    }
    println!(
        "{} tablets, {} commits: at most {peak} MiB, and {slowest:.2?} to restart",
        arguments.tables * BUCKETS,
        arguments.commits
    );
    ensure!(
        peak <= TARGET_MIB && slowest <= TARGET_RESTART,
        "the target of {TARGET_MIB} MiB and {TARGET_RESTART:?} was missed"
    );
    Ok(())
}

fn commit(
    database: &Database,
    arguments: &MetadataArgs,
    begun: &AtomicU64,
    started: Instant,
) -> Result<()> {
    let mut client = database.connect()?;
    loop {
        let number = begun.fetch_add(1, Ordering::Relaxed) + 1;
        if number > arguments.commits {
            return Ok(());
        }
        let table = rand::random_range(0..arguments.tables);
        client.execute(&format!("INSERT INTO t{table} VALUES ({number})"))?;
        if number.is_multiple_of(REPORT_EVERY) {
            let (elapsed, peak) = (started.elapsed(), peak_mib(database.cluster)?);
            println!("{number} commits in {elapsed:.0?}: at most {peak} MiB");
        }
    }
}

/// The largest peak resident set among the frontends' current processes.
fn peak_mib(cluster: &Cluster) -> Result<u64> {
    let mut peak_kib = 0;
    for frontend in cluster.frontends() {
        let status = fs::read_to_string(format!("/proc/{}/status", cluster.process_id(frontend)?))?;
        let mut words = status.split_whitespace();
        words.find(|word| *word == "VmHWM:");
        peak_kib = peak_kib.max(words.next().context("no VmHWM")?.parse()?);
    }
    Ok(peak_kib >> 10)
}
