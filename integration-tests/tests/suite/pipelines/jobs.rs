//! Jobs that fail, are paused under load, are restarted, and move between frontends.

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, wait_until};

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

/// The leader is killed, and later a follower is frozen, while every job has changes to copy.
pub fn jobs_spread_and_outlive_their_frontend(cluster: &Cluster) -> Result<()> {
    const JOBS: i64 = 30;
    let database = cluster.create_database()?;
    let mut client = set_up(&database)?;
    for job in 0..JOBS {
        client.execute(&format!("CREATE STREAM s{job} ON TABLE t"))?;
        client.execute(&format!(
            "CREATE JOB j{job} ON STREAM s{job} DO INSERT INTO u SELECT k, {job} FROM s{job}"
        ))?;
    }
    let mut keys = 0;
    let mut write = |client: &mut Client| {
        keys += 1;
        client.execute(&format!("INSERT INTO t VALUES ({keys}, 0)"))?;
        anyhow::Ok(keys)
    };
    let settle = |client: &mut Client, keys: i64, hosts: &[usize]| {
        let mut hosts: Vec<_> = hosts.iter().map(|it| vec![cluster.address(*it)]).collect();
        hosts.sort();
        let shown = "SELECT DISTINCT FRONTEND FROM information_schema.jobs ORDER BY 1";
        wait_until("the jobs have moved", || Ok(client.query(shown)? == hosts))?;
        let copied = format!("SELECT 1 FROM u HAVING COUNT(*) >= {}", keys * JOBS);
        wait_for_row(client, &copied)?;
        client.expect_rows(
            "SELECT COUNT(*), COUNT(DISTINCT k, v) FROM u",
            &[&format!("{0} | {0}", keys * JOBS)],
        )
    };
    let all = cluster.frontends();
    let without = |node| Vec::from_iter(all.iter().copied().filter(|it| *it != node));

    // Each frontend runs its own jobs.
    settle(&mut client, 0, &all)?;
    client.execute("CREATE TABLE hosts (k INT)")?;
    let endless = r#"SELECT MAX(LENGTH(MD5(number))) FROM numbers("number" = "100000000000")"#;
    let leader = cluster.address(cluster.leader()?);
    let mut candidates = 0..100;
    loop {
        let job = format!(
            "slow{}",
            candidates.next().context("the leader got every job")?
        );
        client.execute(&format!(
            "CREATE JOB {job} ON SCHEDULE EVERY 1 SECOND DO INSERT INTO hosts {endless}"
        ))?;
        let shown =
            format!("SELECT FRONTEND FROM information_schema.jobs WHERE JOB_NAME = '{job}'");
        let host = client.query(&shown)?.concat().concat();
        let is_on_follower = host != leader;
        if is_on_follower {
            wait_until("the run is listed on its host", || {
                let processes = client.query("SHOW FULL PROCESSLIST")?;
                let is_run = |row: &Vec<String>| row.iter().any(|it| it.starts_with(&job));
                Ok(processes
                    .iter()
                    .any(|row| is_run(row) && row.contains(&host)))
            })?;
        }
        client.execute(&format!("DROP JOB {job}"))?;
        if is_on_follower {
            break;
        }
    }

    let victim = cluster.leader()?;
    let mut client = database.connect_to(without(victim)[0])?;
    write(&mut client)?;
    cluster.kill(victim);
    let keys = write(&mut client)?;
    settle(&mut client, keys, &without(victim))?;
    cluster.restart(victim)?;
    let keys = write(&mut client)?;
    settle(&mut client, keys, &all)?;

    let leader = cluster.leader()?;
    let (mut client, victim) = (database.connect_to(leader)?, without(leader)[0]);
    write(&mut client)?;
    cluster.freeze(victim)?;
    let keys = write(&mut client)?;
    settle(&mut client, keys, &without(victim))?;
    cluster.thaw(victim)?;
    let keys = write(&mut client)?;
    settle(&mut client, keys, &all)?;

    client.expect_rows(
        "SELECT ERROR FROM information_schema.job_runs WHERE ERROR LIKE '%rolled back%'",
        &[],
    )
}
