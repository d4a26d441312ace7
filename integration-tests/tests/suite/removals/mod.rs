//! Truncations, overwrites and drops: what they leave on disk, and how they fare in a backup.
//! The fault tests play the same [`Churn`].

mod churn;
mod disk;

use std::path::Path;

use anyhow::Result;
use freshet_integration_tests::{Cluster, Topology};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::servers::{PROGRAM, SEPARATE, TINY_STORAGE, private_trial};
pub use churn::Churn;

pub fn trials() -> Vec<Trial> {
    let mut trials = disk::trials();
    trials.push(private_trial(
        "removals",
        "pending_deletes_and_the_recycle_bin_are_backed_up",
        SEPARATE,
        TINY_STORAGE,
        pending_deletes_and_the_recycle_bin_are_backed_up,
    ));
    trials
}

fn pending_deletes_and_the_recycle_bin_are_backed_up(source: &Cluster) -> Result<()> {
    let database = source.create_database()?;
    let mut client = database.connect()?;
    let mut churn = Churn::create(&mut client, "keep", 1)?;
    churn.play_rounds(&mut client)?;
    client.execute("PAUSE JOB keep_stock")?;
    // An overwrite, a batch that is not acknowledged, a delete and a dropped partition.
    (0..4).try_for_each(|_| churn.step(&mut client))?;
    client.execute("CREATE TABLE gone AS SELECT 7 AS k")?;
    client.execute("DROP TABLE gone")?;
    let folder = TempDir::new()?;
    let place = folder.path().display().to_string();
    source.admin_json(&["backup", &place])?;

    let target = Cluster::start(Path::new(PROGRAM), Topology::Standalone, "")?;
    target.observe(|target| {
        target.admin_json(&["restore", &place])?;
        let mut client = target.connect()?;
        client.execute(&format!("USE {}", database.name))?;
        client.execute("RESUME JOB keep_stock")?;
        churn.check(&mut client)?;
        client.execute("RECOVER TABLE gone")?;
        client.expect_rows("SELECT k FROM gone", &["7"])?;
        (0..4).try_for_each(|_| churn.step(&mut client))?;
        churn.check(&mut client)
    })?;
    target.check_no_panic()
}
