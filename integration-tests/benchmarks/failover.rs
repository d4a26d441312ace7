//! Measures how long writes stop when one node of a 3 + 3 cluster is killed or frozen.
//!
//! Each frontend that stays up has one client that inserts and one that updates, which also reads.
//! A trial's figure is the longest that any of them waits between two acknowledgements. An error
//! ends the benchmark.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use freshet_integration_tests::{Client, Cluster, Database, Topology, wait_until};
use itertools::{Itertools, iproduct};

const TARGET: Duration = Duration::from_secs(3);
const WARM_UP: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(10);
const KEYS: u32 = 100;

#[derive(Parser)]
struct FailoverArgs {
    /// The server, such as target/release/freshet
    program: PathBuf,
    /// How many times each fault is tried
    #[arg(long, default_value = "5")]
    trials: std::num::NonZero<usize>,
    /// How long the clients keep writing after each fault
    #[arg(long, default_value_t = 6)]
    seconds: u64,
}

#[derive(Clone, Copy, Debug)]
enum FailedNode {
    Leader,
    Follower,
    Backend,
}

#[derive(Clone, Copy, Debug)]
enum Outage {
    Killed,
    Frozen,
}

fn main() -> Result<()> {
    let arguments = FailoverArgs::parse();
    let cluster = Cluster::start(&arguments.program, Topology::Replicated, "")?;
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    for table in ["inserted", "updated"] {
        client.execute(&format!(
            "CREATE TABLE {table} (k INT, v INT) UNIQUE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 6"
        ))?;
        client.execute(&format!(
            r#"INSERT INTO {table} SELECT number, 0 FROM numbers("number" = "{KEYS}")"#
        ))?;
    }

    let mut worst = Duration::ZERO;
    let victims = [
        FailedNode::Leader,
        FailedNode::Follower,
        FailedNode::Backend,
    ];
    for (victim, fault) in iproduct!(victims, [Outage::Killed, Outage::Frozen]) {
        let measure = |number: usize| {
            let node = match victim {
                FailedNode::Leader => cluster.leader()?,
                FailedNode::Follower => (cluster.leader()? + 1 + number % 2) % 3,
                FailedNode::Backend => 3 + number % 3,
            };
            trial(&database, node, fault, arguments.seconds)
        };
        let mut gaps: Vec<_> = (0..arguments.trials.get()).map(measure).try_collect()?;
        gaps.sort();
        let (median, longest) = (gaps[gaps.len() / 2], gaps[gaps.len() - 1]);
        println!("{victim:?} {fault:?}: median {median:.2?}, longest {longest:.2?}");
        worst = worst.max(longest);
    }
    ensure!(worst <= TARGET, "the target of {TARGET:?} was missed");
    Ok(())
}

fn trial(database: &Database, victim: usize, fault: Outage, seconds: u64) -> Result<Duration> {
    let cluster = database.cluster;
    let end = Instant::now() + WARM_UP + Duration::from_secs(seconds);
    let statements: [fn(u32) -> String; 2] = [
        |k| format!("INSERT INTO inserted VALUES ({k}, 1)"),
        |k| format!("UPDATE updated SET v = v + 1 WHERE k = {k}"),
    ];
    let others = cluster.frontends().into_iter().filter(|it| *it != victim);
    let gaps: Vec<_> = thread::scope(|scope| {
        let mut clients = Vec::new();
        for (frontend, statement) in iproduct!(others, statements) {
            let client = database.connect_to(frontend)?;
            clients.push(scope.spawn(move || longest_gap(client, statement, end)));
        }
        thread::sleep(WARM_UP);
        match fault {
            Outage::Killed => cluster.kill(victim),
            Outage::Frozen => cluster.freeze(victim)?,
        }
        let gaps = clients.into_iter().map(|client| client.join());
        gaps.map(|gap| gap.expect("a client panicked"))
            .try_collect()
    })?;
    match fault {
        Outage::Killed => cluster.restart(victim)?,
        Outage::Frozen => cluster.thaw(victim)?,
    }
    wait_until("the cluster is whole", || {
        let status = cluster.admin_json(&["status"])?;
        let mut frontends = status["frontends"].as_array().into_iter().flatten();
        Ok(frontends.all(|it| it["alive"] == true) && status["under_replicated_tablets"] == 0)
    })?;
    Ok(gaps.into_iter().max().unwrap_or_default())
}

fn longest_gap(mut client: Client, statement: fn(u32) -> String, end: Instant) -> Result<Duration> {
    let (mut longest, mut last) = (Duration::ZERO, Instant::now());
    while last < end {
        thread::sleep(PAUSE);
        client.execute(&statement(rand::random_range(0..KEYS)))?;
        longest = longest.max(last.elapsed());
        last = Instant::now();
    }
    Ok(longest)
}
