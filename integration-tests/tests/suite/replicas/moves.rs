//! Replicas are rebuilt, moved, added and removed.

use std::fs;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, wait_until};

use super::{BACKENDS, has_normal_replicas, replicas_on, workload};
use crate::workload::table_names;

fn decommission(cluster: &Cluster, node: usize) -> String {
    let address = cluster.address(node);
    format!(r#"ALTER SYSTEM DECOMMISSION BACKEND "{address}""#)
}

fn backend_ids(client: &mut Client) -> Result<Vec<String>> {
    let rows = client.query("SHOW BACKENDS")?.into_iter();
    Ok(rows.map(|mut row| row.swap_remove(0)).collect())
}

fn is_empty(cluster: &Cluster, node: usize) -> Result<bool> {
    let manifests = cluster.data_directory(node).join("be/tablets");
    Ok(fs::read_dir(manifests)?.count() == 0)
}

pub fn a_dead_backends_replicas_are_rebuilt(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let workload = workload(&database, 3)?;
    let mut client = database.connect()?;
    workload.during(|| {
        cluster.kill(1);
        let spare = cluster.add_backend()?;
        workload.wait_until("the spare has every tablet", || {
            let is_moved = replicas_on(cluster, &mut client, spare)? == Some(12);
            Ok(is_moved && has_normal_replicas(&mut client, 3)?)
        })?;
        cluster.kill(2);
        workload.advance()?;
        cluster.restart(2)
    })?;
    // The backend returns with replicas that were rebuilt elsewhere, and is given replicas again.
    workload.during(|| {
        cluster.restart(1)?;
        workload.wait_until("it has a share", || {
            let has_share = replicas_on(cluster, &mut client, 1)? == Some(9);
            Ok(has_share && has_normal_replicas(&mut client, 3)?)
        })
    })
}

pub fn a_new_backend_gets_its_share_and_another_is_drained(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let workload = workload(&database, 3)?;
    let mut client = database.connect()?;
    client.expect_error(&decommission(cluster, 1), "too few backends")?;
    workload.during(|| {
        let new = cluster.add_backend()?;
        workload.wait_until("the new backend has its share", || {
            let has_share = replicas_on(cluster, &mut client, new)? == Some(9);
            Ok(has_share && has_normal_replicas(&mut client, 3)?)
        })?;
        client.execute(&decommission(cluster, 1))?;
        client.expect_error(&decommission(cluster, 2), "too few backends")?;
        let four = r#"ALTER TABLE events SET ("replication_num" = "4")"#;
        client.expect_error(four, "number of backends is 3")?;
        workload.wait_until("the drained backend is removed", || {
            Ok(replicas_on(cluster, &mut client, 1)?.is_none())
        })
    })?;
    let exit = cluster.wait_for_exit(1)?;
    ensure!(
        exit.stderr.contains("was removed from the cluster"),
        "{exit:?}"
    );
    ensure!(cluster.restart(1).is_err() && backend_ids(&mut client)?.len() == 3);
    Ok(())
}

pub fn a_sole_replica_moves_without_failing_an_open_transaction(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let workload = workload(&database, 1)?;
    let (mut client, mut open) = (database.connect()?, database.connect()?);
    client.execute(r#"CREATE TABLE t (k INT) DISTRIBUTED BY HASH (k) BUCKETS 3 PROPERTIES ("replication_num" = "1")"#)?;
    open.execute("BEGIN")?;
    open.execute("INSERT INTO t SELECT k FROM accounts")?;
    workload.during(|| {
        client.execute(&decommission(cluster, 1))?;
        let is_copying = || Ok(cluster.log(0).contains("copying tablet"));
        workload.wait_until("the replicas are being copied", is_copying)?;
        workload.advance()?;
        workload.advance()?;
        open.execute("COMMIT")?;
        workload.wait_until("the drained backend is removed", || {
            Ok(replicas_on(cluster, &mut client, 1)?.is_none())
        })
    })?;
    client.expect_rows("SELECT count(*) FROM t", &["40"])
}

pub fn replication_num_can_be_changed(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let workload = workload(&database, 1)?;
    let mut client = database.connect()?;
    let alter = |table: &str, replicas: usize| {
        format!(r#"ALTER TABLE {table} SET ("replication_num" = "{replicas}")"#)
    };
    client.expect_error(&alter("events", 4), "number of backends is 3")?;
    for replicas in [3, 1] {
        workload.during(|| {
            for table in table_names() {
                client.execute(&alter(&table, replicas))?;
            }
            let is_done = || has_normal_replicas(&mut client, replicas);
            workload.wait_until("the tablets have their replicas", is_done)
        })?;
    }
    for table in table_names() {
        client.execute(&format!("DROP TABLE {table} FORCE"))?;
    }
    for node in BACKENDS {
        wait_until("no replica is left behind", || is_empty(cluster, node))?;
    }
    Ok(())
}
