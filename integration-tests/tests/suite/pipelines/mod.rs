//! Tests of waiting reads, outside consumers, jobs and `freshet tail` that a SQL script cannot
//! express.

mod jobs;
mod partitions;
mod reads;
mod tail;

use anyhow::Result;
use freshet_integration_tests::{Client, Cluster, Database, Topology, wait_until};
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::{SharedCluster, private_trial};

const GROUP: &str = "pipelines";

pub fn trials([standalone, _, replicated]: &[SharedCluster; 3]) -> Vec<Trial> {
    let trial = |name, topology, test: fn(&Cluster) -> Result<()>| {
        private_trial(GROUP, name, topology, "", test)
    };
    let mut trials = vec![
        trial(
            "jobs_outlive_a_restart",
            Topology::Standalone,
            jobs::jobs_outlive_a_restart,
        ),
        trial(
            "jobs_spread_and_outlive_their_frontend",
            Topology::Replicated,
            jobs::jobs_spread_and_outlive_their_frontend,
        ),
        trial(
            "a_consume_logs_only_its_partitions",
            Topology::Standalone,
            partitions::a_consume_logs_only_its_partitions,
        ),
        trial(
            "a_restart_keeps_the_backlog",
            Topology::Standalone,
            partitions::a_restart_keeps_the_backlog,
        ),
    ];
    trials.extend(standalone.database_trials(GROUP, jobs::TESTS));
    trials.extend(standalone.database_trials(GROUP, tail::TESTS));
    for cluster in [standalone, replicated] {
        trials.extend(cluster.database_trials(GROUP, reads::TESTS));
    }
    trials
}

/// Makes a table `t (k, v)`, a table `u` like it without a key, and a `detail` stream `s` on `t`.
fn set_up(database: &Database) -> Result<Client> {
    let mut client = database.connect()?;
    client.execute(&format!(
        "CREATE TABLE t (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}"
    ))?;
    client.execute("CREATE TABLE u (k INT, v INT)")?;
    client.execute(r#"CREATE STREAM s ON TABLE t PROPERTIES ("type" = "detail")"#)?;
    Ok(client)
}

fn wait_for_row(client: &mut Client, sql: &str) -> Result<()> {
    wait_until(sql, || Ok(!client.query(sql)?.is_empty()))
}
