//! Backups that cannot be restored, and clusters that cannot take one.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use freshet_integration_tests::{Client, Cluster};

use super::{BackupLocation, connect_to_shop, create_shop, expect_empty};

pub fn an_incomplete_or_damaged_one_is_refused_by_name(cluster: &Cluster) -> Result<()> {
    let location = BackupLocation::folder()?;
    location.expect_failure("restore", cluster, &["there is no backup"])?;
    let mut client = create_shop(cluster)?;
    location.run("backup", cluster)?;
    location.expect_failure("backup", cluster, &["already holds one"])?;
    client.execute("DROP DATABASE shop FORCE")?;

    let [first, last] = &location.parts()?[..] else {
        bail!("the backup does not have two parts");
    };
    let manifest = &Path::new(&location.url).join("backup.manifest");
    let flipped = |path| {
        let mut bytes = fs::read(path)?;
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        anyhow::Ok(bytes)
    };
    for (path, contents, verdict) in [
        (manifest, None, "incomplete"),
        (manifest, Some(flipped(manifest)?), "damaged"),
        (last, None, "incomplete"),
        (last, Some(flipped(last)?), "damaged"),
        (last, Some(fs::read(last)?[..1000].to_vec()), "damaged"),
        (last, Some(fs::read(first)?), "damaged"),
        (first, Some(Vec::new()), "damaged"),
    ] {
        let intact = fs::read(path)?;
        match contents {
            Some(contents) => fs::write(path, contents)?,
            None => fs::remove_file(path)?,
        }
        let name = path.file_name().context("no name")?.to_string_lossy();
        location.expect_failure("restore", cluster, &[&name, verdict])?;
        client.execute("CREATE DATABASE shop")?;
        client.execute("DROP DATABASE shop FORCE")?;
        fs::write(path, intact)?;
    }
    expect_empty(cluster)?;

    // Without a checkpoint, a restart replays the drop of the failed restore's tablets when the
    // next restore's are already in place.
    cluster.configure("checkpoint_interval_ms = 3600000")?;
    cluster.restart(0)?;
    let intact = fs::read(last)?;
    fs::write(last, flipped(last)?)?;
    location.expect_failure("restore", cluster, &["damaged"])?;
    fs::write(last, intact)?;
    location.run("restore", cluster)?;
    cluster.restart(0)?;
    connect_to_shop(cluster)?.execute("ADMIN COMPACT TABLE ballast")?;
    connect_to_shop(cluster).map(drop)
}

pub fn only_an_empty_cluster_is_restored(cluster: &Cluster) -> Result<()> {
    let port = cluster.ports(0).query.context("no query port")?;
    let mut client = cluster.connect()?;
    let mut location = BackupLocation::folder()?;
    client.execute("SET PASSWORD = PASSWORD('old')")?;
    location.run("backup", cluster)?;
    for (create, name, drop) in [
        ("CREATE DATABASE d", "database 'd'", "DROP DATABASE d"),
        ("CREATE USER u", "account 'u'", "DROP USER u"),
    ] {
        client.execute(create)?;
        location.expect_failure("restore", cluster, &["needs an empty cluster", name])?;
        client.execute(drop)?;
    }

    location.url = format!("file://{}", location.url);
    for (own, kept) in [("new", "new"), ("", "old")] {
        client.execute(&format!("SET PASSWORD = PASSWORD('{own}')"))?;
        let restored = location.run("restore", cluster)?;
        ensure!(restored["tables"] == 0, "{restored}");
        client = Client::log_in(port, "root", kept, None)?;
    }
    location.url = "ftp://nowhere/monday".into();
    location.expect_failure("backup", cluster, &["ftp:// is not supported"])
}
