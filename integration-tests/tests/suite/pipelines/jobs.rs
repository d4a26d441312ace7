//! Jobs that fail, are paused under load, and are restarted.

use anyhow::{Result, ensure};
use freshet_integration_tests::{Cluster, Database};

use super::{set_up, wait_for_row};
use crate::access::AccountFixture;
use crate::servers::DatabaseTest;

pub const TESTS: &[DatabaseTest] = &[
    (
        "a_job_that_loses_a_privilege_pauses_and_loses_nothing",
        a_job_acts_for_its_creator,
    ),
    ("no_run_commits_after_pause", no_run_commits_after_pause),
];

fn a_job_acts_for_its_creator(database: &Database) -> Result<()> {
    let (mut fixture, name) = (AccountFixture::new(database)?, &database.name);
    for grant in ["CREATE *", "SELECT s", "LOAD u"] {
        fixture.change("GRANT", grant)?;
    }
    let later = "ON SCHEDULE EVERY 1 WEEK DO DELETE FROM u WHERE k = 0";
    fixture
        .root
        .execute(&format!("CREATE JOB {name}_root {later}"))?;
    fixture.user.execute(&format!(
        "CREATE JOB {name} ON STREAM s DO INSERT INTO u SELECT * FROM s"
    ))?;
    wait_for_row(&mut fixture.root, "SELECT * FROM u WHERE k = 1")?;
    let listed = "SELECT JOB_NAME, DEFINER FROM information_schema.jobs";
    fixture
        .user
        .expect_rows(listed, &[&format!("{name} | {name}@%")])?;

    fixture.change("REVOKE", "LOAD u")?;
    fixture.root.execute("INSERT INTO t VALUES (2, 20)")?;
    let paused = "SELECT 1 FROM information_schema.jobs WHERE STATUS = 'PAUSED' AND LAST_ERROR LIKE '%denied%'";
    wait_for_row(&mut fixture.user, paused)?;
    let runs = "SELECT COUNT(COMMIT_TSO), COUNT(ERROR), SUM(ROWS_WRITTEN) FROM information_schema.job_runs";
    fixture.user.expect_rows(runs, &["1 | 10 | 1"])?;

    fixture.change("GRANT", "LOAD u")?;
    fixture.user.execute(&format!("RESUME JOB {name}"))?;
    wait_for_row(&mut fixture.root, "SELECT * FROM u WHERE k = 2")?;
    fixture.user.expect_rows(
        "SELECT STATUS, LAST_ERROR FROM information_schema.jobs",
        &["RUNNING | NULL"],
    )
}

/// The job feeds itself, so a run is always under way.
fn no_run_commits_after_pause(database: &Database) -> Result<()> {
    let (mut client, name) = (set_up(database)?, &database.name);
    client.execute("INSERT INTO t VALUES (0, 0)")?;
    client.execute(&format!(
        "CREATE JOB {name} ON STREAM s DO 'INSERT INTO t SELECT k + 1, v FROM s; INSERT INTO u SELECT * FROM s'"
    ))?;
    let mut paused_at = -1;
    for _ in 0..10 {
        wait_for_row(
            &mut client,
            &format!("SELECT 1 FROM u WHERE k > {paused_at}"),
        )?;
        client.execute(&format!("PAUSE JOB {name}"))?;
        paused_at = client.number("SELECT MAX(k) FROM u")?;
        client.expect_rows("SELECT k FROM s", &[&(paused_at + 1).to_string()])?;
        ensure!(client.number("SELECT COUNT(*) FROM u")? == paused_at + 1);
        client.execute(&format!("RESUME JOB {name}"))?;
    }
    client.execute(&format!("DROP JOB {name}")).map(drop)
}

pub fn jobs_outlive_a_restart(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut client = set_up(&database)?;
    client.execute("SET @step = 7")?;
    client.execute("CREATE JOB copy ON STREAM s DO INSERT INTO u SELECT k, v + @step FROM s")?;
    client.execute(
        "CREATE JOB once ON SCHEDULE AT '2020-01-01 00:00:00' DO INSERT INTO t VALUES (1, 1)",
    )?;
    client.execute("CREATE JOB idle ON SCHEDULE EVERY 1 SECOND DO INSERT INTO t VALUES (3, 3)")?;
    client.execute("PAUSE JOB idle")?;
    wait_for_row(&mut client, "SELECT 1 FROM u WHERE k = 1")?;

    cluster.restart(0)?;
    let mut client = database.connect()?;
    client.execute("INSERT INTO t VALUES (2, 2)")?;
    wait_for_row(&mut client, "SELECT 1 FROM u WHERE k = 2")?;
    client.expect_rows(
        "SELECT * FROM u WHERE k < 3 ORDER BY k",
        &["1 | 8", "2 | 9"],
    )?;
    let statuses = "SELECT STATUS FROM information_schema.jobs ORDER BY JOB_NAME";
    client.expect_rows(statuses, &["RUNNING", "PAUSED", "FINISHED"])
}
