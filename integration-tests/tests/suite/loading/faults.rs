//! Loads across restarts, changes of leader and moves of replicas.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, HttpLoad, wait_until};

/// Creates a Duplicate Key table, in which a load that commits twice is visible.
fn events(database: &Database, replicas: usize) -> Result<Client> {
    let mut client = database.connect()?;
    client.execute(&format!(
        r#"CREATE TABLE events (n INT) DUPLICATE KEY(n) DISTRIBUTED BY HASH(n) BUCKETS 4
           PROPERTIES ("replication_num" = "{replicas}")"#
    ))?;
    Ok(client)
}

fn numbers(range: std::ops::Range<i64>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn expect_each_once(database: &Database, count: i64) -> Result<()> {
    let counts = "SELECT COUNT(*), COUNT(DISTINCT n) FROM events";
    database
        .connect()?
        .expect_rows(counts, &[&format!("{count} | {count}")])
}

fn prepare(database: &Database, label: &str, rows: &str) -> Result<HttpLoad> {
    let load = database.load("events").header("label", label);
    let load = load.header("two_phase_commit", "true");
    load.send(rows)?.expect("Success", &[]).map(|()| load)
}

pub fn a_retried_load_lands_once(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    events(&database, cluster.node_count().min(3))?;
    let (landed, stop) = (AtomicI64::new(0), AtomicBool::new(false));
    let mut nodes = (0..cluster.node_count())
        .map(|node| cluster.ports(node).http)
        .collect::<Vec<_>>()
        .into_iter()
        .cycle();
    let mut load_until_stopped = || {
        while !stop.load(Ordering::Relaxed) {
            let batch = landed.load(Ordering::Relaxed);
            // Resend each batch until its label says that it committed, as after a lost reply.
            wait_until("the load has finished", || {
                let load = database
                    .load("events")
                    .header("label", &format!("batch-{batch}"));
                let load = load.at(nodes.next().unwrap_or_default());
                let reply = load.send(&numbers(batch * 10..batch * 10 + 10));
                Ok(reply.is_ok_and(|reply| reply.json["ExistingJobStatus"] == "FINISHED"))
            })?;
            landed.fetch_add(1, Ordering::Relaxed);
        }
        anyhow::Ok(())
    };
    let advance = || {
        let before = landed.load(Ordering::Relaxed);
        wait_until("more loads land", || {
            Ok(landed.load(Ordering::Relaxed) > before + 3)
        })
    };
    let disturb = || {
        advance()?;
        let leader = cluster.leader()?;
        cluster.kill(leader);
        if cluster.node_count() > 1 {
            advance()?;
        }
        cluster.restart(leader)?;
        advance()?;
        cluster.restart_all()?;
        advance()
    };
    thread::scope(|scope| {
        let loading = scope.spawn(&mut load_until_stopped);
        let disturbed = disturb();
        stop.store(true, Ordering::Relaxed);
        disturbed.and(loading.join().expect("the client panicked"))
    })?;
    expect_each_once(&database, landed.into_inner() * 10)
}

pub fn loads_outlast_their_frontends(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    events(&database, 3)?;
    let (small, large) = (numbers(0..10), numbers(10..3000));
    let prepared = [
        prepare(&database, "small", &small)?,
        prepare(&database, "large", &large)?,
    ];
    let open = database
        .load("events")
        .at(cluster.ports(3).http)
        .header("connection", "close");
    let mut socket = open
        .header("expect", "100-continue")
        .header("content-length", "5")
        .start("")?;
    socket.read_exact(&mut [0; 12])?;
    // Restart every frontend, which covers both the leader and the one that planned the open load.
    cluster
        .frontends()
        .into_iter()
        .try_for_each(|node| cluster.restart(node))?;
    socket.write_all(b"3000\n")?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply)?;
    ensure!(reply.contains(r#""Status": "Success""#), "{reply}");
    prepared[0].decide("commit")?.expect("Success", &[])?;

    cluster.restart_all()?;
    expect_each_once(&database, 11)?;
    prepared[1].send(&large)?.expect_label("PRECOMMITTED")?;
    prepared[1].decide("commit")?.expect("Success", &[])?;
    expect_each_once(&database, 3001)
}

/// Each tablet has one replica, so the backend that was sent the rows is gone by the commit.
pub fn a_prepared_load_moves_with_its_replicas(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = events(&database, 1)?;
    client.execute("INSERT INTO events VALUES (-1)")?;
    let (small, large) = (numbers(0..10), numbers(10..3000));
    let prepared = [
        prepare(&database, "small", &small)?,
        prepare(&database, "large", &large)?,
    ];
    client.execute(&format!(
        r#"ALTER SYSTEM DECOMMISSION BACKEND "{}""#,
        cluster.address(1)
    ))?;
    wait_until("the backend is removed", || {
        Ok(client.query("SHOW BACKENDS")?.len() == 1)
    })?;
    cluster.wipe(1)?;
    cluster.restart(2)?;
    for load in prepared {
        load.decide("commit")?.expect("Success", &[])?;
    }
    expect_each_once(&database, 3001)
}
