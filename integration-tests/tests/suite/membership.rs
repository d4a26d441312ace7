//! Tests of founding, growing and shrinking a cluster, and of refusing nodes that are not its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{
    ChildProcess, Client, Cluster, TOKEN_VARIABLE, TestNodeRole, Topology, wait_until,
};
use libtest_mimic::Trial;

use crate::frontends::wait_for_refusal;
use crate::servers::{PROGRAM, private_trial, trial};

const PAIR: Topology = Topology::Separate { backends: 1 };

pub fn trials() -> Vec<Trial> {
    let private = |name, topology, test| private_trial("membership", name, topology, "", test);
    vec![
        trial(
            "membership::the_local_cluster_script",
            the_local_cluster_script,
        ),
        trial(
            "membership::founders_start_in_any_order",
            founders_start_in_any_order,
        ),
        private("grows_and_shrinks", Topology::Standalone, grows_and_shrinks),
        private(
            "backends_follow_new_frontends",
            PAIR,
            backends_follow_new_frontends,
        ),
        private(
            "a_frontend_may_move",
            Topology::Replicated,
            a_frontend_may_move,
        ),
        private(
            "strangers_are_refused",
            Topology::Replicated,
            strangers_are_refused,
        ),
        private(
            "other_clusters_are_refused",
            PAIR,
            other_clusters_are_refused,
        ),
    ]
}

fn the_local_cluster_script() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/local-cluster");
    // The script's ports are then above the default ones, and below those of the other tests.
    let offset = rand::random_range(20..50) * 100 + 3;
    let mut command = Command::new(script);
    command.arg(directory.path()).env("FRESHET", PROGRAM);
    let mut script = ChildProcess::spawn(command.env("PORT_OFFSET", offset.to_string()))?;
    let port = script.wait_until_ready()?.query.context("no query port")?;
    let mut client = Client::connect(port, None)?;
    for statement in ["SHOW FRONTENDS", "SHOW BACKENDS"] {
        let rows = client.query(statement)?;
        ensure!(rows.len() == 3, "{statement}: {rows:?}");
    }
    let exit = script.terminate()?;
    ensure!(exit.status.success(), "{exit:?}");
    for port in port..port + 3 {
        ensure!(
            Client::connect(port, None).is_err(),
            "port {port} is still served"
        );
    }
    Ok(())
}

fn founders_start_in_any_order() -> Result<()> {
    let cluster = Cluster::prepare(Path::new(PROGRAM), Topology::Replicated, "")?;
    cluster.with_logs(|cluster| {
        // The frontend with the lowest address founds the cluster, so start it last.
        let mut order = cluster.frontends();
        order.sort_by_key(|node| cluster.address(*node));
        (3..6).try_for_each(|backend| cluster.launch(backend))?;
        for &node in &order[1..] {
            cluster.launch(node)?;
            wait_for_refusal(
                cluster,
                node,
                "not joined its cluster yet: frontend 127.0.0.1",
            )?;
        }
        cluster.launch(order[0])?;
        (0..6).try_for_each(|node| cluster.wait_until_ready(node))?;
        expect_frontends(cluster, order[2], &order)
    })?;
    cluster.check_no_panic()
}

/// Checks that SHOW FRONTENDS on the node `asked` lists exactly `nodes`, all as voters.
fn expect_frontends(cluster: &Cluster, asked: usize, nodes: &[usize]) -> Result<()> {
    let rows = cluster.connect_to(asked)?.query("SHOW FRONTENDS")?;
    let shown = rows
        .iter()
        .map(|row| format!("{}:{} {}", row[1], row[2], row[4]));
    let mut expected: Vec<_> = nodes
        .iter()
        .map(|node| cluster.address(*node) + " true")
        .collect();
    expected.sort();
    ensure!(shown.eq(expected), "expected nodes {nodes:?}, got {rows:?}");
    Ok(())
}

fn grows_and_shrinks(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute("CREATE TABLE t (k INT) DUPLICATE KEY(k)")?;
    client.execute("INSERT INTO t VALUES (1)")?;
    let drop_follower = |node| format!(r#"ALTER SYSTEM DROP FOLLOWER "{}""#, cluster.address(node));
    client.expect_error(&drop_follower(0), "only frontend")?;
    client.expect_error(r#"ALTER SYSTEM DROP FOLLOWER "nowhere""#, "No frontend")?;

    let (second, third) = (cluster.add_frontend()?, cluster.add_frontend()?);
    cluster.add_backend()?;
    expect_frontends(cluster, third, &[0, second, third])?;
    database
        .connect_to(third)?
        .execute("INSERT INTO t VALUES (2)")?;
    cluster.admin_json(&["transfer-leader", &cluster.address(second)])?;
    ensure!(cluster.leader()? == second, "the leadership did not move");

    // The standalone server is a follower now, and its backend needs the others to start.
    cluster.restart(0)?;
    let mut client = database.connect()?;
    client.execute("INSERT INTO t VALUES (3)")?;

    cluster.kill(third);
    wait_until("the leader finds it dead", || {
        let rows = cluster.connect_to(second)?.query("SHOW FRONTENDS")?;
        Ok(rows.iter().any(|row| row[5] == "false"))
    })?;
    client.expect_error(&drop_follower(second), "no majority")?;
    let refusal = cluster.admin(&["transfer-leader", &cluster.address(third)])?;
    ensure!(refusal.stderr.contains("cannot lead"), "{refusal:?}");
    client.execute(&drop_follower(third))?;

    // The leader is asked to remove itself.
    let address = cluster.address(second);
    cluster.admin_json(&["remove-frontend", &address, "--frontends", &address])?;
    cluster.launch(third)?;
    for node in [second, third] {
        let exit = cluster.wait_for_exit(node)?;
        ensure!(exit.stderr.contains("was removed"), "{exit:?}");
    }
    cluster.restart(0)?;
    expect_frontends(cluster, 0, &[0])?;
    database
        .connect()?
        .expect_rows("SELECT k FROM t ORDER BY k", &["1", "2", "3"])
}

fn backends_follow_new_frontends(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    database
        .connect()?
        .execute("CREATE TABLE t (k INT) DUPLICATE KEY(k)")?;
    let (second, third) = (cluster.add_frontend()?, cluster.add_frontend()?);
    wait_until("the backend knows of both", || {
        let log = cluster.log(1);
        Ok([second, third]
            .iter()
            .all(|node| log.contains(&cluster.address(*node))))
    })?;
    cluster.kill(0);
    database
        .connect_to(second)?
        .execute("INSERT INTO t VALUES (1)")?;
    let mut client = database.connect_to(third)?;
    client.expect_rows("SELECT k FROM t", &["1"])?;

    for alive in ["true", "false"] {
        for node in [second, third] {
            let mut client = cluster.connect_to(node)?;
            let what = format!("node {node} shows the backend's Alive as {alive}");
            wait_until(&what, || Ok(client.query("SHOW BACKENDS")?[0][4] == alive))?;
        }
        cluster.kill(1);
    }
    Ok(())
}

fn a_frontend_may_move(cluster: &Cluster) -> Result<()> {
    let leader = cluster.leader()?;
    let (old, other) = ((leader + 1) % 3, (leader + 2) % 3);
    cluster.kill(old);
    cluster
        .connect_to(leader)?
        .execute("CREATE DATABASE missed")?;
    let new = cluster.add(TestNodeRole::Frontend, &[])?;
    fs::rename(cluster.data_directory(old), cluster.data_directory(new))?;
    cluster.restart(new)?;
    expect_frontends(cluster, new, &[leader, other, new])?;
    cluster.kill(other);
    cluster
        .connect_to(new)?
        .execute("DROP DATABASE missed")
        .map(drop)
}

fn strangers_are_refused(cluster: &Cluster) -> Result<()> {
    let (frontend, backend) = (cluster.address(0), cluster.address(3));
    let directory = tempfile::tempdir()?;
    let run = |token: &str, arguments: &str, text: &str| {
        let mut command = cluster.command();
        command.env(TOKEN_VARIABLE, token).current_dir(&directory);
        let exit = ChildProcess::spawn(command.args(arguments.split(' ')))?.wait_for_exit()?;
        ensure!(
            !exit.status.success() && exit.stderr.contains(text),
            "{arguments}: {exit:?}"
        );
        Ok(())
    };
    let ports = "--http-port 0 --rpc-port 0";
    for token in ["", "wrong"] {
        for arguments in [
            format!("admin status --frontends {frontend}"),
            format!("admin status --frontends {backend}"),
            format!("be {ports} --frontends {frontend}"),
            format!("fe {ports} --query-port 0 --join {frontend}"),
        ] {
            run(token, &arguments, TOKEN_VARIABLE)?;
        }
    }
    // Both are refused before anything is bound.
    for role in ["fe", &format!("be --frontends {frontend}")] {
        run("", &format!("{role} --bind 0.0.0.0"), TOKEN_VARIABLE)?;
        run("secret", &format!("{role} --bind 0.0.0.0"), "--advertise")?;
    }
    expect_frontends(cluster, 0, &[0, 1, 2])?;
    ensure!(
        cluster.connect()?.query("SHOW BACKENDS")?.len() == 3,
        "a stranger registered"
    );
    Ok(())
}

fn other_clusters_are_refused(cluster: &Cluster) -> Result<()> {
    // A frontend with nothing to join founds a cluster of its own.
    let other = cluster.add(TestNodeRole::Frontend, &[])?;
    cluster.restart(other)?;
    cluster.set_flags(1, &["--frontends", &cluster.address(other)]);
    let both = format!("{},{}", cluster.address(0), cluster.address(other));
    let undecided = cluster.add(TestNodeRole::Frontend, &["--join", &both])?;
    for (node, text) in [(1, "belongs to cluster"), (undecided, "not of one cluster")] {
        cluster.launch(node)?;
        let exit = cluster.wait_for_exit(node)?;
        ensure!(
            !exit.status.success() && exit.stderr.contains(text),
            "{exit:?}"
        );
    }
    cluster
        .connect_to(other)?
        .expect_rows("SHOW BACKENDS", &[])?;

    cluster.set_flags(other, &["--join", &cluster.address(0)]);
    cluster.restart(other)?;
    expect_frontends(cluster, other, &[other])?;
    expect_frontends(cluster, 0, &[0])
}
