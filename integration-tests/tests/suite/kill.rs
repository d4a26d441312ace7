//! SIGKILL during writes and consumes loses nothing that was acknowledged and repeats nothing.
//!
//! Each write is a numbered batch of rows in `events`. In each round all the workers run until each has
//! succeeded, a node is killed under them and restarted, and the tables are judged by what they were told.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use freshet_integration_tests::{Client, Cluster, Database, SqlError, Topology, wait_until};
use itertools::Itertools;
use libtest_mimic::Trial;
use parking_lot::Mutex;
use rand::Rng;

use crate::FULL_BINLOG;
use crate::servers::{SEPARATE, private_trial};

const ROUNDS: usize = 6;
const SMALL_ROWS: u64 = 3;
/// Enough to be staged as files under [`STORAGE`].
const LARGE_ROWS: u64 = 1200;
const STORAGE: &str = "
logged_write_bytes_max = 8192
write_buffer_bytes = 16384
memtable_bytes = 4096
checkpoint_interval_ms = 150
";

pub fn trials() -> Vec<Trial> {
    [Topology::Standalone, SEPARATE]
        .map(|topology| private_trial("kill", "writes_and_consumes", topology, STORAGE, run))
        .into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Worker {
    Inserter,
    Loader,
    /// Writes a batch and adds 1 to `tally`, in one transaction.
    Transactor,
    Consumer,
}

const WORKERS: [Worker; 5] = [
    Worker::Inserter,
    Worker::Loader,
    Worker::Transactor,
    Worker::Consumer,
    Worker::Consumer,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Acknowledged,
    Failed,
    Unknown,
}

#[derive(Debug)]
struct Batch {
    worker: Worker,
    rows: u64,
    outcome: Outcome,
}

/// What the clients were told.
#[derive(Default)]
struct History {
    /// By number.
    batches: Mutex<Vec<Batch>>,
    rows_consumed: AtomicU64,
    /// Operations that a kill cut short.
    interrupted: AtomicU64,
}

fn run(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    for sql in [
        &format!(
            "CREATE TABLE events (batch INT, n INT, note VARCHAR(20)) UNIQUE KEY(batch, n)
             DISTRIBUTED BY HASH(batch, n) BUCKETS 3 {FULL_BINLOG}"
        ),
        &format!("CREATE TABLE tally (id INT, batches INT) UNIQUE KEY(id) {FULL_BINLOG}"),
        "CREATE TABLE delivered (batch INT, n INT) DUPLICATE KEY(batch) DISTRIBUTED BY HASH(n) BUCKETS 2",
        r#"CREATE STREAM feed ON TABLE events PROPERTIES ("type" = "detail")"#,
        "INSERT INTO tally VALUES (1, 0)",
    ] {
        client.execute(sql)?;
    }
    let history = History::default();
    for round in 0..ROUNDS {
        let victim = round % cluster.node_count();
        kill_under_load(&database, &history, victim)
            .and_then(|()| history.verify(&mut database.connect()?))
            .with_context(|| format!("round {round}, which killed node {victim}"))?;
    }
    ensure!(
        history.interrupted.load(SeqCst) > 0,
        "no kill interrupted anything"
    );

    let mut client = database.connect()?;
    client.execute(CONSUME)?;
    client.expect_rows("SELECT COUNT(*) FROM feed", &["0"])?;
    history.verify(&mut client)
}

fn kill_under_load(database: &Database, history: &History, victim: usize) -> Result<()> {
    let killing = AtomicBool::new(false);
    let succeeded = Mutex::new(Vec::new());
    let work = |worker| {
        let mut client = database.connect()?;
        while !killing.load(SeqCst) {
            match history.operate(worker, database, &mut client) {
                Ok(true) => succeeded.lock().push(worker),
                Ok(false) => {}
                Err(_) if killing.load(SeqCst) => _ = history.interrupted.fetch_add(1, SeqCst),
                Err(error) => return Err(error.context(format!("{worker:?}, before the kill"))),
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads = WORKERS.map(|worker| scope.spawn(move || work(worker)));
        let warmed_up = wait_until("every kind of worker has succeeded", || {
            let gave_up = threads.iter().any(|thread| thread.is_finished());
            Ok(gave_up
                || WORKERS
                    .iter()
                    .all(|worker| succeeded.lock().contains(worker)))
        });
        thread::sleep(Duration::from_millis(rand::rng().random_range(0..400)));
        killing.store(true, SeqCst);
        // Before the join, since a statement may wait for a backend to come back.
        let restarted = database.cluster.restart(victim);
        for thread in threads {
            thread.join().ok().context("a worker panicked")??;
        }
        warmed_up.and(restarted)
    })
}

const CONSUME: &str = "INSERT INTO delivered SELECT batch, n FROM feed";

impl History {
    /// Does one operation and records its outcome. Returns whether it changed anything.
    fn operate(&self, worker: Worker, database: &Database, client: &mut Client) -> Result<bool> {
        if worker == Worker::Consumer {
            let rows = match client.attempt(CONSUME) {
                Err(error) if error.mentions("target offset already consumed") => 0,
                reply => reply?.count,
            };
            self.rows_consumed.fetch_add(rows, SeqCst);
            return Ok(rows > 0);
        }
        let large = worker != Worker::Inserter && rand::rng().random_bool(0.3);
        let rows = if large { LARGE_ROWS } else { SMALL_ROWS };
        let number = {
            let mut batches = self.batches.lock();
            batches.push(Batch {
                worker,
                rows,
                outcome: Outcome::Unknown,
            });
            batches.len() - 1
        };
        let result = write_batch(worker, number, rows, database, client);
        self.batches.lock()[number].outcome = match &result {
            Ok(()) => Outcome::Acknowledged,
            Err(error) => outcome_of(error),
        };
        result.map(|()| true)
    }

    /// Also settles each unknown outcome by what it finds, since that may never change again.
    fn verify(&self, client: &mut Client) -> Result<()> {
        let stored = batch_sizes(client, "events")?;
        let mut batches = self.batches.lock();
        for (number, batch) in batches.iter_mut().enumerate() {
            batch.outcome = match (batch.outcome, stored.get(&number)) {
                (Outcome::Acknowledged | Outcome::Unknown, Some(&rows)) if rows == batch.rows => {
                    Outcome::Acknowledged
                }
                (Outcome::Failed | Outcome::Unknown, None) => Outcome::Failed,
                (_, rows) => {
                    bail!("batch {number} is {batch:?}, but the table has {rows:?} rows of it")
                }
            };
        }
        for copy in [
            "(SELECT batch, n FROM delivered UNION ALL SELECT batch, n FROM feed) both_sides",
            r#"binlog("table" = "events")"#,
        ] {
            let copied = batch_sizes(client, copy)?;
            let mut numbers = stored.keys().chain(copied.keys());
            if let Some(number) = numbers.find(|number| stored.get(number) != copied.get(number)) {
                let (stored, copied) = (stored.get(number), copied.get(number));
                bail!("batch {number} has {stored:?} rows in the table and {copied:?} in {copy}");
            }
        }

        let delivered = client.number("SELECT COUNT(*) FROM delivered")? as u64;
        let consumed = self.rows_consumed.swap(delivered, SeqCst);
        ensure!(
            delivered >= consumed,
            "{consumed} rows were consumed, but {delivered} are there"
        );

        let is_tallied = |batch: &&Batch| {
            batch.worker == Worker::Transactor && batch.outcome == Outcome::Acknowledged
        };
        let tallied = batches.iter().filter(is_tallied).count();
        client.expect_rows("SELECT batches FROM tally", &[&tallied.to_string()])
    }
}

/// A Stream Load that the server answered with a failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct LoadRefused(String);

fn write_batch(
    worker: Worker,
    batch: usize,
    rows: u64,
    database: &Database,
    client: &mut Client,
) -> Result<()> {
    match worker {
        Worker::Loader => {
            let body = (0..rows).map(|n| format!("{batch},{n},loaded")).join("\n");
            let reply = database.load("events").send(&body)?;
            if reply.status() != "Success" {
                bail!(LoadRefused(reply.json.to_string()));
            }
        }
        Worker::Transactor => {
            client.execute("BEGIN")?;
            client.execute(&format!(
                r#"INSERT INTO events SELECT {batch}, number, 'selected' FROM numbers("number" = "{rows}")"#
            ))?;
            client.execute("UPDATE tally SET batches = batches + 1")?;
            client.execute("COMMIT")?;
        }
        _ => {
            let values = (0..rows)
                .map(|n| format!("({batch}, {n}, 'inserted')"))
                .join(", ");
            client.execute(&format!("INSERT INTO events VALUES {values}"))?;
        }
    }
    Ok(())
}

/// An error from the server promises that nothing was written, unless it says that it cannot tell.
fn outcome_of(error: &anyhow::Error) -> Outcome {
    let answered =
        error.is::<LoadRefused>() || matches!(error.downcast_ref(), Some(SqlError::Server { .. }));
    if answered && !format!("{error:#}").contains("unknown") {
        Outcome::Failed
    } else {
        Outcome::Unknown
    }
}

/// The number of rows of each batch in `source`, none of which may be there twice.
fn batch_sizes(client: &mut Client, source: &str) -> Result<BTreeMap<usize, u64>> {
    let sql = format!("SELECT batch, COUNT(*), COUNT(DISTINCT n) FROM {source} GROUP BY batch");
    let size = |row: Vec<String>| {
        ensure!(
            row[1] == row[2],
            "{source} repeats rows of batch {}",
            row[0]
        );
        Ok((row[0].parse()?, row[1].parse()?))
    };
    client.query(&sql)?.into_iter().map(size).collect()
}
