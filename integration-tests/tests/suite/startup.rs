//! Starting, configuring and stopping the program.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{ChildProcess, Client, Cluster, Topology};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::{PROGRAM, SEPARATE, private_trial, trial};

const PORT_FLAGS: [&str; 3] = ["--query-port", "--http-port", "--rpc-port"];

pub fn trials() -> Vec<Trial> {
    let standalone = |name, test| private_trial("startup", name, Topology::Standalone, "", test);
    vec![
        standalone("streams_switched_off", streams_switched_off),
        standalone("binlog_switched_off", binlog_switched_off),
        standalone("unknown_setting_is_tolerated", unknown_setting_is_tolerated),
        standalone("locked_data_directory", locked_data_directory),
        standalone("sigterm_stops_cleanly", sigterm_stops_cleanly),
        private_trial(
            "startup",
            "sigterm_stops_cleanly",
            SEPARATE,
            "",
            sigterm_stops_cleanly,
        ),
        trial("startup::port_in_use", port_in_use),
        trial("startup::bad_setting", bad_setting),
        trial("startup::tz_sets_the_zone", tz_sets_the_zone),
        trial("startup::demo", demo),
    ]
}

fn streams_switched_off(cluster: &Cluster) -> Result<()> {
    reconfigure(cluster, "enable_table_stream = false")?;
    let mut client = cluster.create_database()?.connect()?;
    client.execute(&create_table("t"))?;
    client.expect_error(
        "CREATE STREAM s ON TABLE t",
        "Table Stream is experimental. Please set enable_table_stream=true to enable it.",
    )?;
    client.expect_rows("SHOW STREAMS", &[])
}

fn binlog_switched_off(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute(&create_table("t"))?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("INSERT INTO t VALUES (1, 1)")?;
    client.execute("CREATE TABLE plain (k INT, v INT) UNIQUE KEY(k)")?;

    for key in ["enable_feature_binlog", "enable_feature_changelog"] {
        reconfigure(cluster, &format!("{key} = false"))?;
        let mut client = database.connect()?;
        client.expect_error(&create_table("u"), "enable_feature_binlog")?;
        client.expect_error(
            r#"ALTER TABLE plain SET ("binlog.enable" = "true", "binlog.format" = "ROW")"#,
            "enable_feature_binlog",
        )?;
        client.expect_error(
            "INSERT INTO plain SELECT * FROM s",
            "Insert plan with Table stream failed. should enable binlog feature in FE config.",
        )?;
    }
    reconfigure(cluster, "")?;
    database
        .connect()?
        .expect_rows("SELECT * FROM s", &["1 | 1"])
}

fn unknown_setting_is_tolerated(cluster: &Cluster) -> Result<()> {
    reconfigure(
        cluster,
        "# From a Doris installation.\nedit_log_port = 9010\n",
    )?;
    cluster.connect()?.expect_rows("SELECT 1", &["1"])?;
    let log = cluster.terminate(0)?.stderr;
    ensure!(log.contains("edit_log_port"), "no warning names the key");
    Ok(())
}

fn locked_data_directory(cluster: &Cluster) -> Result<()> {
    let directory = cluster.data_directory(0);
    expect_refusal(
        &mut standalone(&directory, None),
        &[&directory.display().to_string()],
    )?;
    cluster
        .create_database()?
        .connect()?
        .execute(&create_table("t"))?;
    Ok(())
}

fn sigterm_stops_cleanly(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = database.connect()?;
    client.execute(&create_table("t"))?;
    client.execute("CREATE STREAM s ON TABLE t")?;
    client.execute("INSERT INTO t WITH LABEL once VALUES (1, 1)")?;
    client.execute("BEGIN")?;
    client.execute("INSERT INTO t VALUES (2, 2)")?;
    for node in 0..cluster.node_count() {
        let status = cluster.terminate(node)?.status;
        ensure!(status.success(), "node {node} ended with {status}");
    }
    (0..cluster.node_count()).try_for_each(|node| cluster.restart(node))?;

    let mut client = database.connect()?;
    client.expect_error(
        "INSERT INTO t WITH LABEL once VALUES (3, 3)",
        "already been used",
    )?;
    client.expect_rows("SELECT * FROM t", &["1 | 1"])?;
    client.expect_rows("SELECT * FROM s", &["1 | 1"])
}

fn port_in_use() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port().to_string();
    PORT_FLAGS.into_iter().try_for_each(|flag| {
        let directory = tempfile::tempdir()?;
        let mut command = standalone(directory.path(), Some((flag, &port)));
        expect_refusal(&mut command, &[&port, "in use"])
    })
}

fn bad_setting() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("fe.conf");
    let mut command = standalone(&directory.path().join("data"), None);
    command.arg("--config").arg(&file);
    expect_refusal(&mut command, &["fe.conf"])?;
    fs::write(&file, "# Streams\n\nenable_table_stream = perhaps\n")?;
    expect_refusal(&mut command, &["enable_table_stream", "line 3"])
}

fn tz_sets_the_zone() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command = standalone(directory.path(), None);
    expect_refusal(command.env("TZ", "Mars/Olympus"), &["TZ", "Mars/Olympus"])?;
    for (value, expected) in [
        ("Asia/Tokyo", "Asia/Tokyo | 1970-01-02 09:00:00 | 540"),
        ("IST-5:30", "+05:30 | 1970-01-02 05:30:00 | 330"),
    ] {
        let mut server = ChildProcess::spawn(command.env("TZ", value))?;
        let port = server.wait_until_ready()?.query.context("no query port")?;
        Client::connect(port, None)?.expect_rows(
            "SELECT @@system_time_zone, FROM_UNIXTIME(86400),
                    TIMESTAMPDIFF(MINUTE, UTC_TIMESTAMP(), NOW())",
            &[expected],
        )?;
    }
    Ok(())
}

fn demo() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let exit = ChildProcess::spawn(Command::new(PROGRAM).arg("demo").current_dir(&directory))?
        .wait_for_exit()?;
    ensure!(exit.status.success(), "{exit:?}");
    for text in [
        "CREATE STREAM",
        "UPDATE_BEFORE",
        "UPDATE_AFTER",
        "DELETE",
        "APPEND",
        "| shipped |",
    ] {
        ensure!(exit.stdout.contains(text), "no {text} in:\n{}", exit.stdout);
    }
    ensure!(
        fs::read_dir(&directory)?.count() == 0,
        "the demo left files behind"
    );
    Ok(())
}

fn create_table(name: &str) -> String {
    format!("CREATE TABLE {name} (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}")
}

fn reconfigure(cluster: &Cluster, configuration: &str) -> Result<()> {
    cluster.configure(configuration)?;
    cluster.restart(0)
}

/// A command that runs a server on free ports, except for the flag and port in `fixed`.
fn standalone(data_directory: &Path, fixed: Option<(&str, &str)>) -> Command {
    let mut command = Command::new(PROGRAM);
    command.env_remove("RUST_LOG");
    command
        .args(["standalone", "--data-dir"])
        .arg(data_directory);
    for flag in PORT_FLAGS {
        let fixed = fixed.filter(|(fixed, _)| *fixed == flag);
        command.args([flag, fixed.map_or("0", |(_, port)| port)]);
    }
    command
}

/// Checks that the program fails with one line of output, which contains each of `texts`.
fn expect_refusal(command: &mut Command, texts: &[&str]) -> Result<()> {
    let exit = ChildProcess::spawn(command)?.wait_for_exit()?;
    ensure!(
        exit.status.code().is_some_and(|code| code != 0)
            && exit.stdout.is_empty()
            && exit.stderr.lines().count() == 1
            && texts.iter().all(|text| exit.stderr.contains(text)),
        "expected a failure and one line with {texts:?}, got {exit:?}"
    );
    Ok(())
}
