//! KILL and a dropped connection stop a statement on every node, and never misreport a commit.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use itertools::Itertools;
use libtest_mimic::Trial;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder};

use crate::FULL_BINLOG;
use crate::servers::{ALWAYS_IN_STAGES, private_trial};

const INTERRUPTED: Option<u16> = Some(1317);
/// Over 3,000 rows, this query takes hours. Each join holds only one table in memory, so it does
/// not run out of memory either.
const ENDLESS: &str = "SELECT MAX(a.k + d.k)
    FROM t a JOIN (t b JOIN (t c JOIN t d ON c.v = d.v) ON b.v = c.v) ON a.v = b.v";

pub fn trials() -> Vec<Trial> {
    let group = "cancelling";
    vec![
        private_trial(
            group,
            "every_node_stops",
            Topology::Replicated,
            ALWAYS_IN_STAGES,
            every_node_stops,
        ),
        private_trial(
            group,
            "outcomes_are_true",
            Topology::Standalone,
            "",
            outcomes_are_true,
        ),
    ]
}

fn every_node_stops(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let (mut victim, mut neighbour) = (database.connect_to(0)?, database.connect_to(0)?);
    let mut killer = database.connect_to(1)?;
    let ids = [&victim, &neighbour, &killer, &database.connect_to(2)?].map(Client::id);
    ensure!(ids.iter().all_unique(), "{ids:?}");
    victim.execute(&format!(
        r#"CREATE TABLE t (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}; CREATE TABLE out (k BIGINT);
           INSERT INTO t SELECT number, number % 6 FROM numbers("number" = "3000")"#
    ))?;
    let backends = cluster.frontends().len()..cluster.node_count();
    let mut wait_until_running = |id: u32| {
        wait_until("the statement runs on a backend", || {
            let processes = neighbour.query("SHOW PROCESSLIST")?;
            let is_listed = processes
                .iter()
                .any(|row| row[0] == id.to_string() && row[4] == "Query");
            Ok(is_listed && any_is_busy(cluster, backends.clone())?)
        })
    };
    let wait_until_idle = || {
        wait_until("every node is idle", || {
            Ok(!any_is_busy(cluster, 0..cluster.node_count())?)
        })
    };

    let id = victim.id();
    for (kill, sql) in [
        ("KILL QUERY", ENDLESS.to_owned()),
        ("KILL", format!("INSERT INTO out {ENDLESS}")),
    ] {
        victim.execute("BEGIN; INSERT INTO out VALUES (1)")?;
        let outcome = thread::scope(|scope| {
            let running = scope.spawn(|| victim.attempt(&sql));
            wait_until_running(id)?;
            killer.execute(&format!("{kill} {id}"))?;
            anyhow::Ok(running.join().expect("the client does not panic"))
        })?;
        ensure!(
            matches!(&outcome, Err(error) if error.code() == INTERRUPTED),
            "{kill}: {outcome:?}"
        );
        wait_until_idle()?;
        // KILL QUERY leaves the transaction open, and KILL rolls it back.
        ensure!(victim.attempt("COMMIT").is_ok() == (kill == "KILL QUERY"));
        killer.expect_rows("SELECT k FROM out", &["1"])?;
    }
    killer.expect_error(&format!("KILL {id}"), "Unknown thread id")?;

    let options = OptsBuilder::default()
        .ip_or_hostname("127.0.0.1")
        .tcp_port(cluster.ports(0).query.context("a frontend takes queries")?)
        .user(Some("root"))
        .db_name(Some(&database.name))
        .prefer_socket(false);
    let runtime = tokio::runtime::Runtime::new()?;
    let mut leaving = runtime.block_on(Conn::new(options))?;
    let id = leaving.id();
    runtime.spawn(async move { leaving.query_drop(ENDLESS).await });
    wait_until_running(id)?;
    drop(runtime);
    wait_until_idle()
}

/// Whether one of the nodes uses more processor time than its heartbeats need.
fn any_is_busy(cluster: &Cluster, nodes: std::ops::Range<usize>) -> Result<bool> {
    const SAMPLE_TIME: Duration = Duration::from_millis(500);
    const IDLE_TICKS_MAX: u64 = 3;
    let ticks = |node| {
        let stat = fs::read_to_string(format!("/proc/{}/stat", cluster.process_id(node)?))?;
        let user_ticks = stat
            .rsplit(") ")
            .next()
            .and_then(|rest| rest.split(' ').nth(11));
        anyhow::Ok(user_ticks.context("no user time")?.parse::<u64>()?)
    };
    let before: Vec<_> = nodes.clone().map(ticks).try_collect()?;
    thread::sleep(SAMPLE_TIME);
    let after: Vec<_> = nodes.map(ticks).try_collect()?;
    Ok(before
        .iter()
        .zip(after)
        .any(|(before, after)| after - before > IDLE_TICKS_MAX))
}

/// Sends KILL QUERY at every point of a write. Exactly the acknowledged writes must exist.
fn outcomes_are_true(cluster: &Cluster) -> Result<()> {
    const EACH_OUTCOME_MIN: usize = 30;
    let database = cluster.create_database()?;
    let (mut writer, mut killer) = (database.connect()?, database.connect()?);
    writer.execute("CREATE TABLE t (k INT)")?;
    let (kill, done) = (
        format!("KILL QUERY {}", writer.id()),
        AtomicBool::new(false),
    );
    let (mut written, mut stopped) = (BTreeSet::new(), 0);
    thread::scope(|scope| {
        let killing = scope.spawn(|| {
            for pause_ms in (0..8).cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                thread::sleep(Duration::from_millis(pause_ms));
                killer.execute(&kill)?;
            }
            anyhow::Ok(())
        });
        let waited = wait_until("both outcomes are common", || {
            for _ in 0..EACH_OUTCOME_MIN {
                let key = written.len() + stopped;
                // Every other write has a query, which leaves more time to stop it.
                let rows = match key % 2 {
                    0 => format!("VALUES ({key})"),
                    _ => format!(r#"SELECT MAX({key}) FROM numbers("number" = "9")"#),
                };
                match writer.attempt(&format!("INSERT INTO t {rows}")) {
                    Ok(_) => drop(written.insert(key)),
                    Err(error) if error.code() == INTERRUPTED => stopped += 1,
                    Err(error) => bail!(error),
                }
            }
            Ok(written.len().min(stopped) >= EACH_OUTCOME_MIN)
        });
        done.store(true, Ordering::Relaxed);
        waited.and(killing.join().expect("the client does not panic"))
    })?;
    let found = killer.query("SELECT k FROM t ORDER BY k")?.concat();
    ensure!(
        found
            .iter()
            .cloned()
            .eq(written.iter().map(usize::to_string)),
        "{found:?}, not {written:?}"
    );
    Ok(())
}
