//! Nodes that fail in the middle of a backup or a restore.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{ChildProcess, Cluster, Topology, wait_until};

use super::{
    BackupLocation, connect_to_shop, create_shop, expect_empty, files_in, segments, start,
};

pub fn a_restore_outlasts_the_leader_or_leaves_nothing(cluster: &Cluster) -> Result<()> {
    let (source, location) = (start(Topology::Standalone)?, BackupLocation::folder()?);
    create_shop(&source)?;
    location.run("backup", &source)?;
    // Replace the last part with a named pipe, so that a restore pauses until the test writes it.
    let last = location.parts()?.pop().context("no part")?;
    let contents = fs::read(&last)?;
    fs::remove_file(&last)?;
    ensure!(Command::new("mkfifo").arg(&last).status()?.success());
    let begin = |frontend| {
        let restore = ChildProcess::spawn(&mut location.command("restore", cluster, frontend))?;
        wait_until("a file has come", || Ok(!segments(cluster)?.is_empty()))?;
        anyhow::Ok((restore, File::create(&last)?))
    };
    let finish = |(mut restore, mut pipe): (ChildProcess, File)| {
        // The write fails if the restore has already failed.
        let _ = pipe.write_all(&contents);
        drop(pipe);
        restore.wait_for_exit()
    };

    let (mut restore, pipe) = begin(0)?;
    (cluster.connect()?).expect_error("CREATE DATABASE early", "being restored")?;
    restore.kill();
    drop(pipe);
    expect_empty(cluster).context("after the command was killed")?;

    let frontend = (cluster.leader()? + 1) % 3;
    let restore = begin(frontend)?;
    cluster.restart(frontend)?;
    ensure!(!finish(restore)?.status.success());
    expect_empty(cluster).context("after its frontend was killed")?;

    let restore = begin(0)?;
    let file = segments(cluster)?.remove(0);
    let holds_it = |node: &usize| file.starts_with(cluster.data_directory(*node));
    let backend = (3..6).find(holds_it).context("no backend")?;
    cluster.restart(backend)?;
    let exit = finish(restore)?;
    ensure!(exit.stderr.contains(&cluster.address(backend)), "{exit:?}");
    expect_empty(cluster).context("after a backend was killed")?;

    let leader = cluster.leader()?;
    let restore = begin((leader + 1) % 3)?;
    cluster.kill(leader);
    let exit = finish(restore)?;
    ensure!(exit.status.success(), "{exit:?}");
    cluster.restart_all()?;
    connect_to_shop(cluster).map(drop)
}

pub fn a_damaged_replica_is_passed_over(cluster: &Cluster) -> Result<()> {
    let mut client = create_shop(cluster)?;
    client.execute("FLUSH TABLES")?;
    let replicas = cluster.admin_json(&["tablets", "shop.ballast"])?;
    let is_read_first = |node: &usize| replicas["replicas"][0]["backend"] == cluster.address(*node);
    let backend = (1..3).find(is_read_first).context("no backend")?;
    for path in files_in(&cluster.data_directory(backend).join("be/segments"))? {
        File::options()
            .write(true)
            .open(path)?
            .write_all_at(b"damage", 100)?;
    }
    // Retry, since a slow replica can lose the race to the other before its damage is seen.
    let mut location = BackupLocation::folder()?;
    wait_until("a backup meets the damage", || {
        location = BackupLocation::folder()?;
        location.run("backup", cluster)?;
        Ok(cluster.log(0).contains("from another replica"))
    })?;
    client.execute("DROP DATABASE shop")?;
    location.run("restore", cluster)?;
    connect_to_shop(cluster)?
        .execute("ADMIN CHECK TABLE ballast")
        .map(drop)
}
