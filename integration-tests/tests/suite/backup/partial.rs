//! Restoring one database or table into a cluster that is in use.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{ChildProcess, Client, Cluster, Topology, wait_until};
use serde_json::Value;

use super::{BALLAST, BackupLocation, connect_to_shop, create_shop, segments, start};
use crate::FULL_BINLOG;

const CHANGES: &str = "SELECT k, v, __DORIS_STREAM_CHANGE_TYPE_COL__ FROM changes ORDER BY 1, 3";
const PROPERTIES: &str =
    "SELECT SCHEMA_NAME, PROPERTY_VALUE FROM information_schema.database_properties ORDER BY 1";
const PENDING: &[&str] = &["1 | 10 | DELETE", "2 | 20 | DELETE", "3 | 30 | APPEND"];

impl BackupLocation {
    fn restoring(&self, cluster: &Cluster, frontend: usize, flags: &str) -> Command {
        let mut command = self.command("restore", cluster, frontend);
        command.args(flags.split_whitespace());
        command
    }

    fn restore(&self, cluster: &Cluster, flags: &str) -> Result<Value> {
        let exit = ChildProcess::spawn(&mut self.restoring(cluster, 0, flags))?.wait_for_exit()?;
        ensure!(exit.status.success(), "{flags}: {exit:?}");
        Ok(serde_json::from_str(&exit.stdout)?)
    }

    fn expect_refusal(&self, cluster: &Cluster, flags: &str, cause: &str) -> Result<()> {
        let exit = ChildProcess::spawn(&mut self.restoring(cluster, 0, flags))?.wait_for_exit()?;
        ensure!(
            !exit.status.success() && exit.stderr.contains(cause),
            "{flags}: {exit:?}"
        );
        Ok(())
    }
}

/// Creates the database `sales`. Its stream `changes` has the changes in [`PENDING`], two of which
/// come from a truncation. Returns a version of `orders` from before the truncation.
fn create_sales(client: &mut Client) -> Result<i64> {
    for sql in [
        r#"CREATE DATABASE sales PROPERTIES ("binlog.ttl_seconds" = "7200")"#,
        "USE sales",
        &format!("CREATE TABLE orders (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}"),
        "CREATE TABLE audit (k INT)",
        "INSERT INTO orders VALUES (1, 10), (2, 20)",
        "CREATE STREAM changes ON TABLE orders",
        "CREATE STREAM audited ON TABLE orders",
        "CREATE VIEW total AS SELECT SUM(sales.v) FROM sales.orders sales JOIN orders USING (k)",
        "CREATE MATERIALIZED VIEW largest AS SELECT k % 2 AS odd, MAX(v) AS v FROM sales.orders GROUP BY 1",
        "PAUSE MATERIALIZED VIEW JOB ON largest",
        "CREATE TABLE binned AS SELECT * FROM orders",
        "DROP TABLE binned",
    ] {
        client.execute(sql)?;
    }
    let version = r#"SELECT MAX(__DORIS_BINLOG_TSO__) FROM binlog("table" = "orders")"#;
    let version = client.number(version)?;
    client.execute("TRUNCATE TABLE orders")?;
    client.execute("INSERT INTO orders WITH LABEL third VALUES (3, 30)")?;
    client.execute(
        "CREATE JOB auditor ON STREAM sales.audited DO INSERT INTO sales.audit SELECT k FROM audited",
    )?;
    wait_for_audit(client, "sales", 3).map(|()| version)
}

fn wait_for_audit(client: &mut Client, database: &str, rows: i64) -> Result<()> {
    wait_until(&format!("{database}.audit has {rows} rows"), || {
        Ok(client.number(&format!("SELECT COUNT(*) FROM {database}.audit"))? == rows)
    })
}

pub fn a_database_comes_back_beside_its_original(cluster: &Cluster) -> Result<()> {
    let (mut client, location) = (cluster.connect()?, BackupLocation::folder()?);
    let version = create_sales(&mut client)?;
    // In the backup, the tablets of `shop` come after those that will be restored.
    let mut shop = create_shop(cluster)?;
    shop.execute(&format!(
        "CREATE TABLE far (k INT) UNIQUE KEY(k) {FULL_BINLOG}"
    ))?;
    client.execute("CREATE STREAM abroad ON TABLE shop.far")?;
    client.execute("CREATE MATERIALIZED VIEW distant AS SELECT * FROM shop.far")?;
    location.run("backup", cluster)?;
    client.execute("INSERT INTO orders VALUES (4, 40)")?;

    for (flags, cause) in [
        ("--database sales", "'sales' already exists"),
        ("--database sales --as shop", "'shop' already exists"),
        ("--database sales --as information_schema", "reserved"),
        ("--database nothing --as copy", "no database 'nothing'"),
        ("--as copy", "--database"),
    ] {
        location.expect_refusal(cluster, flags, cause)?;
    }
    shop.execute("BEGIN")?;
    shop.execute("INSERT INTO far VALUES (1)")?;
    let restored = location.restore(cluster, "--database sales --as copy")?;
    shop.execute("COMMIT")?;
    let notes = restored["notes"].to_string();
    ensure!(
        restored["tables"] == 3
            && ["'auditor_copy'", "'abroad'", "'distant'"]
                .iter()
                .all(|it| notes.contains(it)),
        "{restored}"
    );

    client.execute("USE copy")?;
    client.expect_rows(PROPERTIES, &["copy | 7200", "sales | 7200"])?;
    client.expect_rows("SELECT * FROM total", &["30"])?;
    client.expect_rows(CHANGES, PENDING)?;
    let past = format!("SELECT k FROM orders FOR VERSION AS OF {version} ORDER BY k");
    client.expect_rows(&past, &["1", "2"])?;
    let again = "INSERT INTO orders WITH LABEL third VALUES (3, 30)";
    client.expect_error(again, "already been used")?;
    let jobs = "SELECT JOB_NAME, DB_NAME, STATUS FROM information_schema.jobs ORDER BY 1";
    let listed = ["auditor | sales | RUNNING", "auditor_copy | copy | PAUSED"];
    client.expect_rows(jobs, &listed)?;

    client.execute("INSERT INTO orders VALUES (5, 50), (6, 60)")?;
    client.execute("REFRESH MATERIALIZED VIEW largest")?;
    client.expect_rows("SELECT * FROM largest ORDER BY odd", &["0 | 60", "1 | 50"])?;
    client.execute("RESUME JOB auditor_copy")?;
    wait_for_audit(&mut client, "copy", 5)?;
    wait_for_audit(&mut client, "sales", 4)?;
    client.execute("DROP DATABASE copy FORCE")?;
    cluster.restart_all()?;
    connect_to_shop(cluster)?.expect_rows(PROPERTIES, &["sales | 7200"])?;
    connect_to_shop(cluster)?.expect_rows("SELECT * FROM sales.total", &["70"])
}

pub fn a_table_comes_back_with_its_streams(cluster: &Cluster) -> Result<()> {
    // In the backup, the tablets of `shop` come before those that will be restored.
    let (mut client, location) = (create_shop(cluster)?, BackupLocation::folder()?);
    create_sales(&mut client)?;
    location.run("backup", cluster)?;
    client.execute("DELETE FROM orders WHERE k = 3")?;
    for (flags, cause) in [
        ("--table sales.orders", "'orders' already exists"),
        ("--table sales.orders --as total", "'total' already exists"),
        ("--table sales.orders --as nowhere.t", "Unknown database"),
        ("--table sales.binned --as t", "no table 'sales.binned'"),
        ("--table sales.total --as t", "no table 'sales.total'"),
        ("--table sales.largest --as t", "is a materialized view"),
    ] {
        location.expect_refusal(cluster, flags, cause)?;
    }
    location.restore(cluster, "--table sales.orders --as monday")?;
    client.expect_rows("SELECT * FROM monday PARTITION (monday)", &["3 | 30"])?;
    client.expect_rows(&CHANGES.replace("changes", "changes_monday"), PENDING)?;
    client.expect_rows("SELECT * FROM orders", &[])?;

    location.restore(cluster, "--table sales.orders --as shop.orders")?;
    cluster.restart_all()?;
    let mut client = connect_to_shop(cluster)?;
    client.expect_rows(CHANGES, PENDING)?;
    client.execute("INSERT INTO orders VALUES (3, 31)")?;
    client.expect_rows("SELECT v FROM audited WHERE v > 30", &["31"])?;
    client.execute("ADMIN CHECK TABLE orders").map(drop)
}

pub fn a_partial_restore_that_fails_leaves_nothing(cluster: &Cluster) -> Result<()> {
    let (source, location) = (start(Topology::Standalone)?, BackupLocation::folder()?);
    let mut client = create_shop(&source)?;
    client.execute("CREATE VIEW heavy AS SELECT COUNT(*) FROM ballast")?;
    location.run("backup", &source)?;
    // Replace the last part with a named pipe, so that a restore pauses until the test writes it.
    let last = location.parts()?.pop().context("no part")?;
    let contents = fs::read(&last)?;
    fs::remove_file(&last)?;
    ensure!(Command::new("mkfifo").arg(&last).status()?.success());

    let database = cluster.create_database()?;
    let mut live = database.connect()?;
    live.execute("CREATE TABLE live (k INT) DISTRIBUTED BY RANDOM BUCKETS 1")?;
    live.execute("INSERT INTO live VALUES (7)")?;
    let tablets = |cluster: &Cluster| -> Result<usize> {
        let folder = |node| cluster.data_directory(node).join("be/tablets");
        (3..6)
            .map(|node| Ok(fs::read_dir(folder(node))?.count()))
            .sum()
    };
    // The live table is small, so a large file is one that a restore has sent.
    let has_sent_file = || -> Result<bool> {
        let mut sizes = segments(cluster)?.into_iter().flat_map(fs::metadata);
        Ok(sizes.any(|it| it.len() > 1 << 20))
    };
    let expect_nothing_left = || {
        wait_until("only the live table is left", || {
            Ok(!has_sent_file()? && tablets(cluster)? == 3)
        })?;
        let mut client = database.connect()?;
        client.expect_rows("SELECT * FROM live", &["7"])?;
        client
            .expect_error("SELECT * FROM copy.ballast", "Unknown")
            .map(drop)
    };
    let begin = |frontend| {
        let flags = "--database shop --as copy";
        let restore = ChildProcess::spawn(&mut location.restoring(cluster, frontend, flags))?;
        wait_until("a file has come", has_sent_file)?;
        anyhow::Ok((restore, File::create(&last)?))
    };
    let finish = |(mut restore, mut pipe): (ChildProcess, File)| {
        // The write fails if the restore has already failed.
        let _ = pipe.write_all(&contents);
        drop(pipe);
        restore.wait_for_exit()
    };
    expect_nothing_left()?;

    let (mut restore, pipe) = begin(0)?;
    restore.kill();
    drop(pipe);
    expect_nothing_left().context("after the command was killed")?;

    let restore = begin(0)?;
    live.execute("CREATE DATABASE copy")?;
    let exit = finish(restore)?;
    ensure!(exit.stderr.contains("'copy' already exists"), "{exit:?}");
    expect_nothing_left().context("after its name was taken")?;
    live.execute("DROP DATABASE copy FORCE")?;

    let frontend = (cluster.leader()? + 1) % 3;
    let restore = begin(frontend)?;
    cluster.restart(frontend)?;
    ensure!(!finish(restore)?.status.success());
    expect_nothing_left().context("after its frontend was killed")?;

    let restore = begin(0)?;
    (database.connect()?).execute("CREATE TABLE meanwhile AS SELECT k FROM live")?;
    let exit = finish(restore)?;
    ensure!(exit.status.success(), "{exit:?}");
    cluster.restart_all()?;
    let mut client = database.connect()?;
    client.expect_rows("SELECT * FROM meanwhile", &["7"])?;
    client.execute("USE copy")?;
    client.expect_rows(BALLAST, &["12 | 66 | 12000000"])?;
    // The view works, although its definer was the root account of another cluster.
    client.expect_rows("SELECT * FROM heavy", &["12"])
}

#[cfg(target_os = "linux")]
pub fn a_backup_from_the_future_moves_no_clock_unasked(cluster: &Cluster) -> Result<()> {
    let program = std::path::Path::new(crate::servers::PROGRAM);
    let source = Cluster::simulate(program, Topology::Standalone, "")?;
    source.kill(0);
    (source.machine(0)).configure(|settings| settings.clock_error_ms = 24 * 3600 * 1000)?;
    source.restart(0)?;
    create_sales(&mut source.connect()?)?;
    let location = BackupLocation::folder()?;
    location.run("backup", &source)?;

    let mut client = cluster.create_database()?.connect()?;
    client.execute("CREATE TABLE live (k INT)")?;
    location.expect_refusal(cluster, "--database sales", "--advance-clock")?;
    location.restore(cluster, "--database sales --advance-clock")?;
    client.execute("INSERT INTO live VALUES (1)")?;
    client.execute("USE sales")?;
    client.execute("INSERT INTO orders VALUES (4, 40)")?;
    client.expect_rows(CHANGES, &[PENDING, &["4 | 40 | APPEND"]].concat())
}
