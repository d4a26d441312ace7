//! What operators can see and stop: the process list, timeouts, slow statements and stalled
//! clients.

use std::io::Read;
use std::thread;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::private_trial;

const TIMED_OUT: Option<u16> = Some(3024);
const ENDLESS: &str = r#"SELECT MAX(MD5(number)) FROM numbers("number" = "1000000000000")"#;

pub fn trials() -> Vec<Trial> {
    let trial =
        |name, topology, settings, test| private_trial("processes", name, topology, settings, test);
    let (standalone, replicated) = (Topology::Standalone, Topology::Replicated);
    vec![
        trial(
            "timeouts_end_statements",
            standalone,
            "qe_slow_log_ms = 150",
            timeouts_end_statements,
        ),
        trial(
            "the_servers_timeout_ends_a_jobs_run",
            standalone,
            "query_timeout = 1",
            the_servers_timeout_ends_a_jobs_run,
        ),
        trial(
            "jobs_and_loads_are_listed_and_killed",
            standalone,
            "",
            jobs_and_loads_are_listed_and_killed,
        ),
        trial(
            "jobs_and_loads_are_listed_and_killed",
            replicated,
            "",
            jobs_and_loads_are_listed_and_killed,
        ),
        trial(
            "stalled_readers_hold_nobody_up",
            Topology::Separate { backends: 2 },
            "distributed_rows_min = 10000",
            stalled_readers_hold_nobody_up,
        ),
    ]
}

/// Waits until the process list has a `command` with `text` in its statement, and returns that row.
pub fn wait_until_listed(client: &mut Client, command: &str, text: &str) -> Result<Vec<String>> {
    let mut found = None;
    wait_until(&format!("a {command} with {text} is listed"), || {
        let mut rows = client.query("SHOW FULL PROCESSLIST")?.into_iter();
        found = rows.find(|row| row[4] == command && row[7].contains(text));
        Ok(found.is_some())
    })?;
    found.context("it was found")
}

fn wait_until_unlisted(client: &mut Client, id: &str) -> Result<()> {
    wait_until(&format!("process {id} has gone"), || {
        Ok(client
            .query("SHOW PROCESSLIST")?
            .iter()
            .all(|row| row[0] != id))
    })
}

fn timeouts_end_statements(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k INT, v STRING) UNIQUE KEY(k) {FULL_BINLOG}; CREATE STREAM s ON TABLE t"
    ))?;
    client.execute("CREATE TABLE out (v STRING)")?;
    client.query(r#"SELECT v FROM s@next("wait_ms" = "2000")"#)?;
    for (setting, name) in [
        ("max_execution_time = 200", "max_execution_time"),
        ("query_timeout = 1", "query_timeout"),
    ] {
        client.execute(&format!(
            "BEGIN; INSERT INTO out VALUES ('kept'); SET {setting}"
        ))?;
        for sql in [ENDLESS.to_owned(), format!("INSERT INTO out {ENDLESS}")] {
            ensure!(client.expect_error(&sql, name)?.code() == TIMED_OUT);
        }
        client.execute(&format!("COMMIT; SET {name} = DEFAULT"))?;
    }
    let hinted = ENDLESS.replace("SELECT", "SELECT /*+ max_execution_time (200) */");
    ensure!(client.expect_error(&hinted, "max_execution_time")?.code() == TIMED_OUT);
    client.expect_rows("SELECT v FROM out", &["kept", "kept"])?;
    client.expect_error("SET query_timeout = -1", "can't be set")?;

    let log = cluster.log(0);
    let slow: Vec<_> = log
        .lines()
        .filter(|line| line.contains("slow statement"))
        .collect();
    ensure!(
        slow.iter().filter(|line| line.contains("MD5")).count() == 5,
        "{slow:?}"
    );
    ensure!(
        !slow
            .iter()
            .any(|line| line.contains("milliseconds=2") && line.contains("@next")),
        "{slow:?}"
    );
    Ok(())
}

fn the_servers_timeout_ends_a_jobs_run(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    client.execute("SET query_timeout = 0; CREATE TABLE t (v STRING)")?;
    client.execute(&format!(
        "CREATE JOB slow ON SCHEDULE EVERY 1 SECOND DO INSERT INTO t {ENDLESS}"
    ))?;
    wait_for_job_error(&mut client, "query_timeout")
}

fn wait_for_job_error(client: &mut Client, text: &str) -> Result<()> {
    wait_until(&format!("a run has failed with {text}"), || {
        let errors = client.query("SELECT ERROR FROM information_schema.job_runs")?;
        Ok(errors.concat().iter().any(|error| error.contains(text)))
    })
}

fn jobs_and_loads_are_listed_and_killed(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let frontends = cluster.frontends();
    let leader = cluster.leader()?;
    let other = frontends[(leader + 1) % frontends.len()];
    let mut operator = database.connect_to(other)?;
    operator.execute("CREATE TABLE t (v STRING)")?;

    let idle = database.connect_to(leader)?;
    let rows = operator.query("SHOW PROCESSLIST")?;
    let row = rows.iter().find(|row| row[0] == idle.id().to_string());
    ensure!(
        row.is_some_and(|row| row[4] == "Sleep" && row[9] == cluster.address(leader)),
        "{rows:?}"
    );

    operator.execute(&format!(
        "CREATE JOB slow ON SCHEDULE EVERY 1 SECOND DO INSERT INTO t {ENDLESS}"
    ))?;
    let run = wait_until_listed(&mut operator, "Job", "slow: ")?;
    operator.execute(&format!("KILL {}", run[0]))?;
    wait_for_job_error(&mut operator, "interrupted")?;
    operator.execute("DROP JOB slow")?;

    // The last node is a backend, if there is one.
    let load = database
        .load("t")
        .at(cluster.ports(cluster.node_count() - 1).http);
    let mut socket = load
        .header("label", "endless")
        .header("content-length", "100")
        .start("a\nb\n")?;
    let listed = wait_until_listed(&mut operator, "Load", "endless")?;
    operator.execute("CREATE USER stranger")?;
    let port = cluster.ports(other).query.context("it takes queries")?;
    let mut stranger = Client::log_in(port, "stranger", "", None)?;
    ensure!(stranger.query("SHOW PROCESSLIST")?.len() == 1);
    stranger.expect_error(&format!("KILL {}", listed[0]), "Access denied")?;
    operator.execute(&format!("KILL QUERY {}", listed[0]))?;
    wait_until_unlisted(&mut operator, &listed[0])?;
    socket.shutdown(std::net::Shutdown::Write)?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply)?;
    ensure!(!reply.contains("Success"), "{reply}");
    operator.expect_rows("SELECT COUNT(*) FROM t", &["0"])
}

fn stalled_readers_hold_nobody_up(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute(
        r#"CREATE TABLE t (k INT, v STRING) UNIQUE KEY(k) PROPERTIES ("replication_num" = "1");
        CREATE TABLE u LIKE t; INSERT INTO t SELECT number, REPEAT('x', 2000) FROM numbers("number" = "30000")"#,
    )?;
    let mut stalled = Vec::new();
    for round in 1..=6 {
        let mut reader = database.connect()?;
        reader.leave_unread("SELECT * FROM t")?;
        stalled.push(reader);
        client.execute(&format!("INSERT INTO u VALUES ({round}, 'a')"))?;
        ensure!(client.number("SELECT COUNT(*) FROM u")? == round);
    }
    ensure!(client.number("SELECT COUNT(*) FROM t WHERE v <> ''")? == 30_000);
    let listed = wait_until_listed(&mut client, "Query", "SELECT * FROM t")?;
    ensure!(listed[8].parse::<u64>()? > 1 << 20, "{listed:?}");

    let mut impatient = database.connect()?;
    impatient.execute("SET net_write_timeout = 1")?;
    impatient.leave_unread("SELECT * FROM t")?;
    wait_until_unlisted(&mut client, &impatient.id().to_string())?;
    ensure!(impatient.attempt("SELECT 1").is_err());
    // The other stalled readers can resume where they stopped.
    thread::scope(|scope| {
        let reading = stalled
            .iter_mut()
            .map(|it| scope.spawn(|| it.execute("SELECT 1").map(drop)));
        let reading: Vec<_> = reading.collect();
        reading
            .into_iter()
            .try_for_each(|it| it.join().expect("the client does not panic"))
    })
}
