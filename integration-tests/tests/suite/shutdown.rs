//! What SIGTERM does to work that is under way.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::{self, JoinHandle};

use anyhow::{Result, ensure};
use freshet_integration_tests::{Cluster, Database, SqlError, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

pub fn trials() -> Vec<Trial> {
    vec![
        private_trial(
            "shutdown",
            "a_load_finishes_and_a_wait_ends",
            Topology::Standalone,
            "grace_shutdown_wait_seconds = 3600",
            a_load_finishes_and_a_wait_ends,
        ),
        private_trial(
            "shutdown",
            "work_past_the_grace_rolls_back",
            Topology::Standalone,
            "grace_shutdown_wait_seconds = 1",
            work_past_the_grace_rolls_back,
        ),
    ]
}

fn a_load_finishes_and_a_wait_ends(cluster: &Cluster) -> Result<()> {
    let database = set_up(cluster)?;
    let _silent = TcpStream::connect(("127.0.0.1", cluster.ports(0).http))?;
    let mut load = begin_load(&database)?;
    let wait = begin(&database, r#"SELECT * FROM s@next("wait_ms" = "300000")"#)?;
    let exit = thread::scope(|scope| {
        let exit = scope.spawn(|| cluster.terminate(0));
        expect_error(wait, "shutting down")?;
        load.write_all(b"2\n")?;
        let mut reply = String::new();
        load.read_to_string(&mut reply)?;
        ensure!(reply.contains("Success"), "{reply}");
        exit.join().expect("it does not panic")
    })?;
    ensure!(exit.status.success(), "{exit:?}");
    cluster.restart(0)?;
    let mut client = database.connect()?;
    client.expect_rows("SELECT k FROM t ORDER BY k", &["1", "2"])
}

fn work_past_the_grace_rolls_back(cluster: &Cluster) -> Result<()> {
    let database = set_up(cluster)?;
    let _stalled = begin_load(&database)?;
    let endless =
        r#"INSERT INTO t SELECT MAX(number % 7) FROM numbers("number" = "1000000000000")"#;
    let write = begin(&database, endless)?;
    let exit = cluster.terminate(0)?;
    ensure!(exit.status.success(), "{exit:?}");
    expect_error(write, "interrupted")?;
    cluster.restart(0)?;
    database.connect()?.expect_rows("SELECT k FROM t", &[])
}

fn set_up(cluster: &Cluster) -> Result<Database<'_>> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k INT) UNIQUE KEY(k) {FULL_BINLOG}"
    ))?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    Ok(database)
}

/// Starts a load of two rows, and sends only the first, once the server has asked for the body.
fn begin_load(database: &Database) -> Result<TcpStream> {
    let load = database.load("t").header("content-length", "4");
    let mut socket = load.header("expect", "100-continue").start("")?;
    let mut invitation = [0; 25];
    socket.read_exact(&mut invitation)?;
    ensure!(invitation == *b"HTTP/1.1 100 Continue\r\n\r\n");
    socket.write_all(b"1\n")?;
    Ok(socket)
}

/// Starts a statement on a thread and waits until it is running. The thread returns its error.
fn begin(database: &Database, sql: &'static str) -> Result<JoinHandle<Option<SqlError>>> {
    let (mut client, mut watcher) = (database.connect()?, database.connect()?);
    let running = thread::spawn(move || client.attempt(sql).err());
    wait_until(sql, || {
        let processes = watcher.query("SHOW PROCESSLIST")?.concat();
        Ok(processes.iter().any(|cell| cell == sql))
    })?;
    Ok(running)
}

fn expect_error(running: JoinHandle<Option<SqlError>>, text: &str) -> Result<()> {
    let error = running.join().expect("the client does not panic");
    ensure!(
        error.as_ref().is_some_and(|it| it.mentions(text)),
        "{error:?}"
    );
    Ok(())
}
