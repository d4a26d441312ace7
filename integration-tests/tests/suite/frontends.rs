//! Tests of a cluster of three frontends, some of which fail.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const ROUNDS_PER_STAGE: i64 = 5;

pub fn trials() -> Vec<Trial> {
    let trial = |name, test| private_trial("frontends", name, Topology::Replicated, "", test);
    vec![
        trial(
            "statements_survive_the_loss_of_any_one",
            statements_survive_the_loss_of_any_one,
        ),
        trial("a_minority_says_what_is_down", a_minority_says_what_is_down),
        trial("an_old_copy_catches_up", an_old_copy_catches_up),
        trial("a_wiped_frontend_has_no_vote", a_wiped_frontend_has_no_vote),
        trial(
            "a_transaction_keeps_its_snapshot",
            a_transaction_keeps_its_snapshot,
        ),
    ]
}

/// Waits until a frontend that is starting refuses a statement with `text`. It must not answer one.
pub fn wait_for_refusal(cluster: &Cluster, frontend: usize, text: &str) -> Result<()> {
    wait_until(&format!("node {frontend} says {text:?}"), || {
        // The driver sends a statement of its own as it connects.
        let shown = cluster
            .connect_to(frontend)
            .and_then(|mut client| client.query("SHOW DATABASES"));
        let refusal = shown.err().context("it answered")?;
        Ok(format!("{refusal:#}").contains(text))
    })
}

fn others(node: usize) -> [usize; 2] {
    [(node + 1) % 3, (node + 2) % 3]
}

fn statements_survive_the_loss_of_any_one(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute("CREATE TABLE events (n INT) DUPLICATE KEY(n)")?;
    client.execute("CREATE TABLE counter (k INT, n INT) UNIQUE KEY(k)")?;
    client.execute("INSERT INTO counter VALUES (1, 0)")?;
    let rounds = AtomicI64::new(0);
    let expect_all = |client: &mut Client| {
        let rounds = rounds.load(Ordering::SeqCst).to_string();
        client.expect_rows("SELECT count(*) FROM events", &[&rounds])?;
        client.expect_rows("SELECT n FROM counter", &[&rounds])
    };

    let leader = cluster.leader()?;
    work_around(&database, leader, &rounds, || {
        cluster.kill(leader);
        Ok(())
    })
    .context("killing the leader")?;
    cluster.restart(leader)?;
    expect_all(&mut database.connect_to(leader)?)?;

    for (name, offset) in [("the leader", 0), ("a follower", 1)] {
        let victim = (cluster.leader()? + offset) % 3;
        let mut sleeper = database.connect_to(victim)?;
        // The frontend is running an UPDATE when it freezes, so it may hold a table lock.
        let mut busy = database.connect_to(victim)?;
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Ordering::SeqCst) {
                    let _ = busy.attempt("UPDATE counter SET n = n WHERE k = 1");
                }
            });
            let worked = work_around(&database, victim, &rounds, || cluster.freeze(victim));
            stop.store(true, Ordering::SeqCst);
            cluster.thaw(victim).and(worked)
        })
        .with_context(|| format!("freezing {name}"))?;
        expect_all(&mut sleeper)?;
    }

    let leader = cluster.leader()?;
    work_around(&database, leader, &rounds, || {
        let exit = cluster.terminate(leader)?;
        ensure!(exit.status.success(), "{exit:?}");
        ensure!(
            exit.stderr.contains("has taken over the leadership"),
            "{exit:?}"
        );
        Ok(())
    })
    .context("stopping the leader")?;

    cluster.restart_all()?;
    (0..3).try_for_each(|node| expect_all(&mut database.connect_to(node)?))
}

/// Works through the other two frontends before and after a fault. No statement may fail, and each
/// commit on one must be visible on the other at once.
fn work_around(
    database: &Database,
    victim: usize,
    rounds: &AtomicI64,
    fault: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let stop = AtomicBool::new(false);
    let work = |writer: usize, reader: usize| {
        let (mut writer, mut reader) = (database.connect_to(writer)?, database.connect_to(reader)?);
        while !stop.load(Ordering::SeqCst) {
            writer.execute("INSERT INTO events VALUES (1)")?;
            writer.execute("UPDATE counter SET n = n + 1 WHERE k = 1")?;
            let acknowledged = rounds.fetch_add(1, Ordering::SeqCst) + 1;
            let seen = reader.number("SELECT n FROM counter")?;
            ensure!(
                seen >= acknowledged,
                "read {seen} after {acknowledged} updates"
            );
        }
        Ok(())
    };
    let [a, b] = others(victim);
    thread::scope(|scope| {
        let workers =
            [(a, b), (b, a)].map(|(writer, reader)| scope.spawn(move || work(writer, reader)));
        let progress = || {
            let goal = rounds.load(Ordering::SeqCst) + ROUNDS_PER_STAGE;
            wait_until("more rounds are done", || {
                let has_failed = workers.iter().any(|worker| worker.is_finished());
                Ok(has_failed || rounds.load(Ordering::SeqCst) >= goal)
            })
        };
        let faulted = progress().and_then(|()| fault()).and_then(|()| progress());
        stop.store(true, Ordering::SeqCst);
        let mut outcomes = workers.into_iter().map(|worker| worker.join());
        outcomes.try_for_each(|outcome| outcome.expect("it does not panic"))?;
        faulted
    })
}

fn a_minority_says_what_is_down(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    database
        .connect()?
        .execute("CREATE TABLE t (k INT) DUPLICATE KEY(k)")?;
    for (survivor_leads, key) in [(true, 1), (false, 2)] {
        let survivor = (cluster.leader()? + usize::from(!survivor_leads)) % 3;
        let [killed, frozen] = others(survivor);
        let (mut client, mut open) = (
            database.connect_to(survivor)?,
            database.connect_to(survivor)?,
        );
        open.execute("BEGIN")?;
        open.execute(&format!("INSERT INTO t VALUES ({key})"))?;
        cluster.kill(killed);
        cluster.freeze(frozen)?;

        let commit = open.attempt("COMMIT").err().context("it committed")?;
        let read = client.attempt("SELECT * FROM t").err().context("it read")?;
        let write = client
            .attempt("INSERT INTO t VALUES (0)")
            .err()
            .context("it wrote")?;
        for error in [&commit, &read, &write] {
            let texts = [
                "no majority".into(),
                cluster.address(killed),
                cluster.address(frozen),
            ];
            ensure!(texts.iter().all(|text| error.mentions(text)), "{error}");
        }
        ensure!(!write.mentions("unknown"), "{write}");
        let status = cluster.admin(&["status", "--frontends", &cluster.address(survivor)])?;
        ensure!(
            !status.status.success() && status.stdout.contains("no majority"),
            "{status:?}"
        );

        cluster.thaw(frozen)?;
        cluster.restart(killed)?;
        wait_until("it serves again", || {
            Ok(client.attempt("SELECT * FROM t").is_ok())
        })?;
        let copies = client.number(&format!("SELECT count(*) FROM t WHERE k IN (0, {key})"))?;
        ensure!(
            copies <= i64::from(commit.mentions("unknown")),
            "{copies} rows after {commit}"
        );
    }
    Ok(())
}

fn an_old_copy_catches_up(cluster: &Cluster) -> Result<()> {
    let leader = cluster.leader()?;
    let [follower, _] = others(leader);
    let database = cluster.create_database()?;
    let mut client = database.connect_to(leader)?;
    client.execute("CREATE TABLE t (k INT)")?;
    let directory = cluster.data_directory(follower);
    let copy = directory.with_extension("old");
    cluster.kill(follower);
    ensure!(
        Command::new("cp")
            .arg("-R")
            .args([&directory, &copy])
            .status()?
            .success()
    );
    cluster.restart(follower)?;
    client.execute(&"INSERT INTO t VALUES (1);".repeat(20))?;
    ensure!(
        database
            .connect_to(follower)?
            .number("SELECT COUNT(*) FROM t")?
            == 20
    );

    cluster.kill(follower);
    fs::remove_dir_all(&directory)?;
    fs::rename(copy, directory)?;
    cluster.restart(follower)?;
    client.execute("INSERT INTO t VALUES (1)")?;
    ensure!(
        database
            .connect_to(follower)?
            .number("SELECT COUNT(*) FROM t")?
            == 21
    );
    Ok(())
}

/// If the wiped frontend kept its vote, it could elect the frontend that missed the commit.
fn a_wiped_frontend_has_no_vote(cluster: &Cluster) -> Result<()> {
    let wiped = cluster.leader()?;
    let [behind, intact] = others(wiped);
    let ids = || -> Result<Vec<String>> {
        let rows = cluster.connect_to(intact)?.query("SHOW FRONTENDS")?;
        Ok(rows.into_iter().map(|row| row[0].clone()).collect())
    };
    let old_ids = ids()?;
    cluster.kill(behind);
    cluster
        .connect_to(intact)?
        .execute("CREATE DATABASE precious")?;
    cluster.kill(intact);
    cluster.wipe(wiped)?;
    for node in [behind, wiped] {
        cluster.launch(node)?;
    }
    for node in [behind, wiped] {
        wait_for_refusal(cluster, node, "no majority")?;
    }

    cluster.restart(intact)?;
    for node in [behind, wiped] {
        cluster.wait_until_ready(node)?;
        let mut client = cluster.connect_to(node)?;
        client.expect_rows("SHOW DATABASES LIKE 'prec%'", &["precious"])?;
    }
    let new_ids = ids()?;
    let kept = new_ids.iter().filter(|id| old_ids.contains(id)).count();
    ensure!(
        (new_ids.len(), kept) == (3, 2),
        "{old_ids:?} became {new_ids:?}"
    );
    Ok(())
}

/// Backends learn the oldest open snapshot from one frontend, which must include the other
/// frontends' snapshots.
fn a_transaction_keeps_its_snapshot(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect_to(0)?;
    client.execute(&format!(
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}"
    ))?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("INSERT INTO t VALUES (1, 1)")?;
    let mut reader = database.connect_to(2)?;
    reader.execute("BEGIN")?;
    reader.expect_rows("SELECT k, v FROM s", &["1 | 1"])?;
    client.execute("TRUNCATE TABLE t")?;
    // Wait for several heartbeats. Without the snapshot, backends would then delete the old
    // tablets.
    thread::sleep(Duration::from_secs(2));
    client.execute("FLUSH TABLES")?;
    reader.expect_rows("SELECT k, v FROM s", &["1 | 1"])
}
