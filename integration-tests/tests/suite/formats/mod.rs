//! Every fixture in `integration-tests/fixtures` opens in this build, and a newer format does not.

mod fixture;
mod newer;
mod upgrade;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};
use freshet_integration_tests::{Cluster, Topology};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::servers::{PROGRAM, trial};
use fixture::Fixture;

/// Names a fixture to write, or to replace.
const NEW_FIXTURE_VARIABLE: &str = "FRESHET_NEW_FIXTURE";

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("formats::old_data_directories_open", || {
            each_fixture(data_directory_opens)
        }),
        #[cfg(target_os = "linux")]
        trial("formats::old_fixtures_open_whatever_the_date", || {
            each_fixture(opens_whatever_the_date)
        }),
        trial("formats::old_streams_keep_their_meaning", || {
            stopped_server()?.observe(upgrade::old_streams_keep_their_meaning)
        }),
        trial("formats::a_newer_version_of_each_is_refused", || {
            let folder = TempDir::new()?;
            newer::each_is_refused(&Fixture::make(folder.path())?)
        }),
    ];
    if let Ok(name) = env::var(NEW_FIXTURE_VARIABLE) {
        trials.push(trial("formats::new_fixture", move || new_fixture(&name)));
    }
    trials
}

fn new_fixture(name: &str) -> Result<()> {
    let is_plain = !name.is_empty() && !name.contains(['/', '.']);
    ensure!(is_plain, "{name:?} is not a plain name");
    data_directory_opens(&Fixture::make(&fixtures().join(name))?)
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")
}

fn each_fixture(test: fn(&Fixture) -> Result<()>) -> Result<()> {
    let mut folders = Vec::new();
    for entry in fs::read_dir(fixtures())? {
        folders.extend(Some(entry?.path()).filter(|path| path.is_dir()));
    }
    ensure!(!folders.is_empty(), "there is no fixture");
    for folder in folders {
        let shown = folder.display().to_string();
        test(&Fixture { folder }).map_err(|error| error.context(shown))?;
    }
    Ok(())
}

fn stopped_server() -> Result<Cluster> {
    Cluster::prepare(Path::new(PROGRAM), Topology::Standalone, "")
}

/// A frontend starts from the newest of three sources, so each gets its turn.
fn data_directory_opens(fixture: &Fixture) -> Result<()> {
    for left_out in [&[][..], &["applied"], &["applied", "snapshot"]] {
        stopped_server()?.observe(|cluster| {
            copy(&fixture.data(), &cluster.data_directory(0), left_out)?;
            cluster.restart(0)?;
            fixture.check(cluster)
        })?;
    }
    Ok(())
}

/// Nothing in a fixture expires. And under a clock that is behind a backup's, TSOs still rise.
#[cfg(target_os = "linux")]
fn opens_whatever_the_date(fixture: &Fixture) -> Result<()> {
    const DECADE_MS: i64 = 10 * 365 * 24 * 3600 * 1000;
    for (error_ms, is_restored) in [
        (5 * DECADE_MS, false),
        (5 * DECADE_MS, true),
        (-3 * DECADE_MS, true),
    ] {
        let cluster = Cluster::simulate(Path::new(PROGRAM), Topology::Standalone, "")?;
        cluster.observe(|cluster| {
            cluster.wipe(0)?;
            (cluster.machine(0)).order(|orders| orders.clock_error_ms = error_ms)?;
            if !is_restored {
                copy(&fixture.data(), &cluster.data_directory(0), &[])?;
            }
            cluster.restart(0)?;
            if is_restored {
                cluster.admin_json(&["restore", &fixture.backup().display().to_string()])?;
            }
            ensure!(cluster.latest_log(0)?.contains("ClockMisread"));
            fixture.check(cluster)
        })?;
    }
    Ok(())
}

/// Copies a folder, but for the files and folders with these names.
fn copy(from: &Path, to: &Path, left_out: &[&str]) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name());
        match left_out.iter().any(|it| name == *it) {
            true => {}
            false if path.is_dir() => copy(&path, &to.join(name), left_out)?,
            false => _ = fs::copy(path, to.join(name))?,
        }
    }
    Ok(())
}
