//! Tables whose number of replicas follows the number of backends.

use std::path::Path;

use anyhow::{Result, ensure};
use freshet_integration_tests::{Client, Cluster, Topology, wait_until};
use tempfile::TempDir;

use super::{replicas_on, wait_for_under_replicated};
use crate::servers::PROGRAM;

fn create(client: &mut Client, table: &str, replicas: Option<usize>) -> Result<()> {
    let properties = replicas.map(|count| format!(r#"PROPERTIES ("replication_num" = "{count}")"#));
    let properties = properties.unwrap_or_default();
    client.execute(&format!(
        "CREATE TABLE {table} (k INT) DISTRIBUTED BY HASH (k) BUCKETS 1 {properties}"
    ))?;
    (client.execute(&format!("INSERT INTO {table} VALUES (1), (2)"))).map(drop)
}

/// Waits until each table, which has one tablet, has its given number of normal replicas.
fn wait_for_replicas(client: &mut Client, tables: &[(&str, usize)]) -> Result<()> {
    for (table, count) in tables {
        wait_until(&format!("{table} has {count} replicas"), || {
            let rows = client.query(&format!("SHOW TABLETS FROM {table}"))?;
            let is_normal = |row: &Vec<String>| row.last().is_some_and(|state| state == "NORMAL");
            Ok(rows.len() == *count && rows.iter().all(is_normal))
        })?;
    }
    Ok(())
}

fn names_its_replicas(client: &mut Client, table: &str) -> Result<bool> {
    let shown = client.query(&format!("SHOW CREATE TABLE {table}"))?;
    Ok(shown[0][1].contains("replication_num"))
}

pub fn a_table_with_no_number_follows_the_backends(cluster: &Cluster) -> Result<()> {
    let mut client = cluster.create_database()?.connect()?;
    create(&mut client, "free", None)?;
    create(&mut client, "fixed", Some(1))?;
    create(&mut client, "altered", None)?;
    client.execute(r#"ALTER TABLE altered SET ("replication_num" = "1")"#)?;
    client.execute("CREATE TABLE twin LIKE free")?;
    ensure!(!names_its_replicas(&mut client, "twin")? && names_its_replicas(&mut client, "fixed")?);
    wait_for_under_replicated(cluster, 0)?;

    for count in [2, 3] {
        cluster.add_backend()?;
        client.execute("INSERT INTO free VALUES (3)")?;
        wait_for_replicas(&mut client, &[("free", count), ("twin", count)])?;
        wait_for_under_replicated(cluster, 0)?;
    }
    wait_for_replicas(&mut client, &[("fixed", 1), ("altered", 1)])?;
    client.execute("ADMIN CHECK TABLE free")?;

    // Neither a table in the recycle bin nor the loss of a backend holds up a decommission.
    create(&mut client, "binned", Some(3))?;
    client.execute("DROP TABLE binned")?;
    client.execute("DROP TABLE fixed FORCE")?;
    client.execute("DROP TABLE altered FORCE")?;
    cluster.kill(2);
    for (node, count) in [(2, 2), (1, 1)] {
        let address = cluster.address(node);
        client.execute(&format!(r#"ALTER SYSTEM DECOMMISSION BACKEND "{address}""#))?;
        client.execute("TRUNCATE TABLE twin")?;
        wait_until("the backend is removed", || {
            Ok(replicas_on(cluster, &mut client, node)?.is_none())
        })?;
        wait_for_replicas(&mut client, &[("free", count), ("twin", count)])?;
        client.execute("INSERT INTO free VALUES (4)")?;
    }
    client.execute("RECOVER TABLE binned")?;
    wait_for_under_replicated(cluster, 0)?;
    client.expect_rows("SELECT SUM(k) FROM binned", &["3"])?;
    client.expect_rows("SELECT SUM(k) FROM free", &["17"])
}

pub fn a_restored_table_gets_its_replicas_back(source: &Cluster) -> Result<()> {
    let database = source.create_database()?;
    let mut client = database.connect()?;
    for (table, replicas) in [("free", None), ("two", Some(2)), ("one", Some(1))] {
        create(&mut client, table, replicas)?;
    }
    let binned = source.create_database()?;
    create(&mut binned.connect()?, "t", None)?;
    client.execute(&format!("DROP DATABASE {}", binned.name))?;
    let folder = TempDir::new()?;
    let url = folder.path().display().to_string();
    source.admin_json(&["backup", &url])?;

    let target = Cluster::start(Path::new(PROGRAM), Topology::Standalone, super::USUAL)?;
    target.with_logs(|target| {
        target.admin_json(&["restore", &url])?;
        wait_for_under_replicated(target, 0)?;
        target.add_backend()?;
        target.add_backend()?;
        let mut client = target.connect()?;
        client.execute(&format!("USE {}", database.name))?;
        wait_for_replicas(&mut client, &[("free", 3), ("two", 2), ("one", 1)])?;
        client.execute("ADMIN CHECK TABLE two")?;
        client.execute(&format!("RECOVER DATABASE {}", binned.name))?;
        client.execute(&format!("USE {}", binned.name))?;
        wait_for_replicas(&mut client, &[("t", 3)])?;
        client.expect_rows("SELECT SUM(k) FROM t", &["3"])
    })?;
    target.check_no_panic()
}
