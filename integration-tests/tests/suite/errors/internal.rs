//! After a panic or an internal error, a transaction stays open and failed until its client ends
//! it.

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::{ALWAYS_IN_STAGES, private_trial};

const COUNT: &str = "SELECT COUNT(*) FROM t";
const REFUSAL: &str = "end it with ROLLBACK";

/// `inject_error(-1)` panics and `inject_error(-2)` fails, in the program that the tests build.
const FAILING: [&str; 6] = [
    "INSERT INTO t VALUES (inject_error(-1))",
    "INSERT INTO t VALUES (inject_error(-2))",
    "INSERT INTO t SELECT inject_error(-k) FROM source",
    "SET @x = inject_error(-1)",
    // These fail after the statement has begun to return rows.
    r#"SELECT inject_error(IF(number < 50000, 0, -1)) FROM numbers("number" = "50001")"#,
    r#"SELECT inject_error(IF(number < 50000, 0, -2)) FROM numbers("number" = "50001")"#,
];

/// A panic fails the other stages that run on its backend, so these tests share no cluster.
pub fn trials(topology: Topology) -> Vec<Trial> {
    vec![private_trial(
        "errors",
        "internal_errors",
        topology,
        ALWAYS_IN_STAGES,
        |cluster| {
            the_transaction_stays_failed(&cluster.create_database()?)?;
            a_job_commits_nothing(&cluster.create_database()?)?;
            a_panic_that_nobody_asked_for_is_noticed(cluster)
        },
    )]
}

fn the_transaction_stays_failed(database: &Database) -> Result<()> {
    let (mut client, mut other) = (database.connect()?, database.connect()?);
    client.execute("CREATE TABLE t (k BIGINT) DUPLICATE KEY(k)")?;
    client.execute("CREATE TABLE source (k BIGINT) DISTRIBUTED BY HASH(k) BUCKETS 4")?;
    client.execute("INSERT INTO source VALUES (1), (3000), (4000), (5000), (6000)")?;
    for (index, failing) in FAILING.into_iter().enumerate() {
        for opening in ["BEGIN", "SET autocommit = 0"] {
            client.execute(opening)?;
            client.execute("INSERT INTO t VALUES (1)")?;
            expect_internal_error(&mut client, failing)?;
            expect_refusals(&mut client)?;
            match index % 2 {
                0 => drop(client.execute("ROLLBACK")?),
                _ => drop(client.expect_error("COMMIT", "was rolled back")?),
            }
            client.execute("SET autocommit = 1")?;
            other.expect_rows(COUNT, &["0"])?;
        }
        // Outside a transaction there is nothing to end.
        expect_internal_error(&mut client, failing)?;
        client.expect_rows(COUNT, &["0"])?;
    }

    client.execute("SET autocommit = 0")?;
    let prepared = "INSERT INTO t VALUES (inject_error(?))";
    let error = client.prepared(prepared, vec![(-1).into()]).err();
    ensure!(
        error.as_ref().and_then(|it| it.code()) == Some(1815),
        "{error:?}"
    );
    let error = client.prepared(prepared, vec![1.into()]).err();
    ensure!(
        error.as_ref().is_some_and(|it| it.mentions(REFUSAL)),
        "{error:?}"
    );
    client.execute("ROLLBACK")?;
    client.prepared(prepared, vec![1.into()])?;
    client.execute("COMMIT")?;
    other.expect_rows(COUNT, &["1"])
}

fn expect_internal_error(client: &mut Client, sql: &str) -> Result<()> {
    let outcome = client.attempt(sql).map(|reply| reply.count);
    let code = outcome.as_ref().err().and_then(|error| error.code());
    ensure!(code == Some(1815), "{sql}: {outcome:?}");
    Ok(())
}

/// Checks that a failed transaction refuses statements. The last three would otherwise commit it.
fn expect_refusals(client: &mut Client) -> Result<()> {
    for sql in [
        "INSERT INTO t VALUES (2)",
        COUNT,
        "BEGIN",
        "CREATE TABLE later (k INT)",
        "SET autocommit = 1",
    ] {
        let outcome = client.attempt(sql);
        let is_refused = outcome.as_ref().is_err_and(|it| it.mentions(REFUSAL));
        ensure!(is_refused, "{sql}: {outcome:?}");
    }
    Ok(())
}

fn a_job_commits_nothing(database: &Database) -> Result<()> {
    let mut client = database.connect()?;
    for sql in [
        &format!("CREATE TABLE source (k BIGINT) UNIQUE KEY(k) {FULL_BINLOG}"),
        "CREATE TABLE t (k BIGINT) DUPLICATE KEY(k)",
        "CREATE STREAM s ON TABLE source",
        "CREATE JOB panicking ON STREAM s DO BEGIN
           INSERT INTO t SELECT k FROM s;
           INSERT INTO t SELECT inject_error(-k) FROM s;
         END",
        "INSERT INTO source VALUES (1)",
    ] {
        client.execute(sql)?;
    }
    wait_until("a run has failed", || {
        let runs = client.query("SELECT * FROM information_schema.job_runs")?;
        Ok(runs.concat().concat().contains("internal error"))
    })?;
    client.expect_rows(COUNT, &["0"])?;
    client.expect_rows("SELECT k FROM s", &["1"])?;
    client.execute("DROP JOB panicking").map(drop)
}

fn a_panic_that_nobody_asked_for_is_noticed(cluster: &Cluster) -> Result<()> {
    cluster.check_no_panic()?;
    expect_internal_error(&mut cluster.connect()?, "SELECT inject_error(-3)")?;
    let noticed = cluster.check_no_panic().err().map(|it| it.to_string());
    let names_it = noticed
        .as_ref()
        .is_some_and(|it| it.contains("counts as a bug"));
    ensure!(names_it, "{noticed:?}");
    Ok(())
}
