//! Reads that wait, and reads that are acknowledged.

use std::thread;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Database, SqlError, TextRows, wait_until};

use super::set_up;
use crate::servers::DatabaseTest;

pub const TESTS: &[DatabaseTest] = &[
    (
        "a_commit_wakes_a_reader_on_any_frontend",
        a_commit_wakes_a_reader,
    ),
    (
        "a_wait_ends_when_its_stream_or_query_does",
        a_wait_is_cut_short,
    ),
    (
        "a_batch_that_failed_halfway_is_not_acknowledged",
        a_failed_batch_stays,
    ),
];

/// This read waits longer than a test client's timeout, so only a wake-up can end it in time.
const WAIT: &str = r#"SELECT k FROM s@next("wait_ms" = "300000")"#;

/// Starts a waiting read on `frontend`, calls `act` with the id of its connection, and returns the
/// read's result.
fn wait_on(
    database: &Database,
    frontend: usize,
    act: impl FnOnce(u32) -> Result<u64>,
) -> Result<Result<TextRows, SqlError>> {
    let (mut reader, mut watcher) = (
        database.connect_to(frontend)?,
        database.connect_to(frontend)?,
    );
    let id = reader.id();
    let is_waiting = |watcher: &mut Client| {
        let processes = watcher.query("SHOW PROCESSLIST")?;
        Ok(processes
            .iter()
            .any(|row| row[0] == id.to_string() && row.contains(&WAIT.to_owned())))
    };
    let waiting = thread::spawn(move || reader.attempt(WAIT).map(|reply| reply.rows));
    wait_until("the reader waits", || is_waiting(&mut watcher))?;
    act(id)?;
    Ok(waiting.join().expect("the reader does not panic"))
}

fn a_commit_wakes_a_reader(database: &Database) -> Result<()> {
    let mut client = set_up(database)?;
    for frontend in database.cluster.frontends() {
        let rows = wait_on(database, frontend, |_| {
            // Deleting a missing key moves the head and leaves no record, so it must not end the
            // wait.
            client.execute("INSERT INTO t (k, __DORIS_DELETE_SIGN__) VALUES (-1, 1)")?;
            client.execute(&format!("INSERT INTO t VALUES ({frontend}, 0)"))
        })??;
        ensure!(rows == [[frontend.to_string()]], "{rows:?}");
        client.execute("INSERT INTO u SELECT * FROM s")?;
    }
    Ok(())
}

fn a_wait_is_cut_short(database: &Database) -> Result<()> {
    let mut client = set_up(database)?;
    client.execute("DROP STREAM s")?;
    client.execute(r#"CREATE STREAM s ON TABLE t PROPERTIES ("on_truncate" = "stale")"#)?;
    for (sql, cause) in [
        ("KILL QUERY {id}", "interrupted"),
        ("TRUNCATE TABLE t", "stale"),
        ("DROP TABLE t", "Unknown base table"),
    ] {
        client.execute("ALTER STREAM s SEEK TO LATEST")?;
        let ended = wait_on(database, 0, |id| {
            client.execute(&sql.replace("{id}", &id.to_string()))
        })?;
        ensure!(
            ended.as_ref().is_err_and(|error| error.mentions(cause)),
            "{sql}: {ended:?}"
        );
    }
    Ok(())
}

/// The query fails while its rows are being sent, which is after the statement has run.
fn a_failed_batch_stays(database: &Database) -> Result<()> {
    let mut client = set_up(database)?;
    client.execute("INSERT INTO t VALUES (1, 0), (2, 5)")?;
    client.execute("BEGIN")?;
    client.expect_error("SELECT 9223372036854775807 + v FROM s FOR UPDATE", "range")?;
    client.expect_error("COMMIT", "rolled back")?;

    client.execute("SET autocommit = 0, sql_select_limit = 1")?;
    let fetch = r#"SELECT k FROM s@next("max_rows" = ?) FOR UPDATE"#;
    ensure!(client.prepared(fetch, vec!["5".into()])?.len() == 2);
    client.execute("COMMIT")?;
    client.expect_rows("SELECT k FROM s", &[])
}
