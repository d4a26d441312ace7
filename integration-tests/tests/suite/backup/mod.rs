//! Tests of `freshet admin backup` and `restore`, and the helpers that they share.

mod interruptions;
mod partial;
mod refusals;
mod s3;
mod under_load;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use freshet_integration_tests::{
    ChildProcess, Client, Cluster, ProcessOutput, Topology, wait_until,
};
use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::TempDir;

use crate::servers::{PROGRAM, SEPARATE, private_trial};

/// Frequent checkpoints, since the files of dropped tablets are deleted only at a checkpoint.
const FAST_CHECKPOINTS: &str = "checkpoint_interval_ms = 200";
const BALLAST: &str = "SELECT COUNT(*), SUM(k), SUM(LENGTH(v)) FROM ballast";

pub fn trials() -> Vec<Trial> {
    let trial =
        |name, topology, test| private_trial("backup", name, topology, FAST_CHECKPOINTS, test);
    let mut trials = vec![
        private_trial(
            "backup",
            "one_taken_under_load_is_restored_onto_a_smaller_cluster",
            Topology::Replicated,
            under_load::FAST_MAINTENANCE,
            |source| under_load::is_restored(source, &BackupLocation::folder()?),
        ),
        trial(
            "a_restore_outlasts_the_leader_or_leaves_nothing",
            Topology::Replicated,
            interruptions::a_restore_outlasts_the_leader_or_leaves_nothing,
        ),
        trial(
            "a_damaged_replica_is_passed_over",
            SEPARATE,
            interruptions::a_damaged_replica_is_passed_over,
        ),
        trial(
            "an_incomplete_or_damaged_one_is_refused_by_name",
            Topology::Standalone,
            refusals::an_incomplete_or_damaged_one_is_refused_by_name,
        ),
        trial(
            "only_an_empty_cluster_is_restored",
            Topology::Standalone,
            refusals::only_an_empty_cluster_is_restored,
        ),
        trial(
            "a_partial_restore_that_fails_leaves_nothing",
            Topology::Replicated,
            partial::a_partial_restore_that_fails_leaves_nothing,
        ),
        #[cfg(target_os = "linux")]
        trial(
            "one_from_the_future_moves_no_clock_unasked",
            Topology::Standalone,
            partial::a_backup_from_the_future_moves_no_clock_unasked,
        ),
    ];
    for topology in [Topology::Standalone, Topology::Replicated] {
        trials.extend([
            trial(
                "a_database_comes_back_beside_its_original",
                topology,
                partial::a_database_comes_back_beside_its_original,
            ),
            trial(
                "a_table_comes_back_with_its_streams",
                topology,
                partial::a_table_comes_back_with_its_streams,
            ),
        ]);
    }
    trials.extend(s3::trials());
    trials
}

/// Where a backup is kept.
struct BackupLocation {
    url: String,
    /// The AWS_* variables that commands get. Those of the test's own environment are removed.
    variables: Vec<(&'static str, String)>,
    _parent: Option<TempDir>,
}

impl BackupLocation {
    fn folder() -> Result<Self> {
        let parent = TempDir::new()?;
        Ok(Self {
            url: parent.path().join("new/folder").display().to_string(),
            variables: Vec::new(),
            _parent: Some(parent),
        })
    }

    /// Builds the command `freshet admin backup` or `restore`, through one frontend.
    fn command(&self, verb: &str, cluster: &Cluster, frontend: usize) -> Command {
        let mut command = cluster.command();
        for (name, _) in env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("AWS_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.envs(self.variables.iter().cloned());
        command.args(["admin", verb, &self.url, "--json"]);
        command.args(["--frontends", &cluster.address(frontend)]);
        command
    }

    fn attempt(&self, verb: &str, cluster: &Cluster) -> Result<ProcessOutput> {
        ChildProcess::spawn(&mut self.command(verb, cluster, 0))?.wait_for_exit()
    }

    fn run(&self, verb: &str, cluster: &Cluster) -> Result<Value> {
        let exit = self.attempt(verb, cluster)?;
        ensure!(exit.status.success(), "{verb}: {exit:?}");
        Ok(serde_json::from_str(&exit.stdout)?)
    }

    /// Checks that the command fails with an error that contains the URL and each of `texts`.
    fn expect_failure(&self, verb: &str, cluster: &Cluster, texts: &[&str]) -> Result<()> {
        let exit = self.attempt(verb, cluster)?;
        let says = |text: &&str| exit.stderr.contains(text);
        ensure!(
            exit.status.code() == Some(1) && says(&&*self.url) && texts.iter().all(says),
            "{verb}: expected {texts:?}, got {exit:?}"
        );
        Ok(())
    }

    /// The part files of a backup in a folder, in order.
    fn parts(&self) -> Result<Vec<PathBuf>> {
        let mut parts = files_in(Path::new(&self.url))?;
        parts.retain(|path| path.extension().is_some_and(|it| it == "part"));
        parts.sort();
        Ok(parts)
    }
}

fn start(topology: Topology) -> Result<Cluster> {
    Cluster::start(Path::new(PROGRAM), topology, FAST_CHECKPOINTS)
}

/// Creates the database `shop`, with one tablet that is larger than a backup's part and than all
/// the buffers between a backend and the command. As the oldest tablet, it is backed up first.
fn create_shop(cluster: &Cluster) -> Result<Client> {
    let mut client = cluster.connect()?;
    for sql in [
        "CREATE DATABASE shop",
        "USE shop",
        "CREATE TABLE ballast (k INT, v STRING) DISTRIBUTED BY RANDOM BUCKETS 1",
        r#"INSERT INTO ballast SELECT number, REPEAT('x', 1000000) FROM numbers("number" = "12")"#,
    ] {
        client.execute(sql)?;
    }
    Ok(client)
}

/// Connects to `shop`, and checks that `ballast` has its rows.
fn connect_to_shop(cluster: &Cluster) -> Result<Client> {
    let mut client = cluster.connect()?;
    client.execute("USE shop")?;
    client.expect_rows(BALLAST, &["12 | 66 | 12000000"])?;
    Ok(client)
}

/// Checks that the cluster has no `shop`, accepts DDL, and eventually has no segment files.
fn expect_empty(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.connect()?;
    client.expect_error("USE shop", "Unknown database")?;
    wait_until("the restore has been given up", || {
        Ok(client.attempt("CREATE DATABASE probe").is_ok())
    })?;
    client.execute("DROP DATABASE probe")?;
    wait_until("its files are gone", || Ok(segments(cluster)?.is_empty()))
}

fn segments(cluster: &Cluster) -> Result<Vec<PathBuf>> {
    let folders =
        (0..cluster.node_count()).map(|it| cluster.data_directory(it).join("be/segments"));
    let lists = folders.filter(|it| it.exists()).map(|it| files_in(&it));
    Ok(lists.collect::<Result<Vec<_>>>()?.concat())
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect()
}
