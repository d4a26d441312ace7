//! Accounts and their grants are listed correctly, apply on every frontend, and survive an upgrade.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Cluster, Database, TestNodeRole, wait_until};

use super::{AccountFixture, PASSWORD, log_in};

pub fn grants_are_listed(database: &Database) -> Result<()> {
    let AccountFixture {
        mut root, mut user, ..
    } = AccountFixture::new(database)?;
    let name = &database.name;
    root.execute(&format!(
        "GRANT ALL PRIVILEGES ON `{name}`.* TO '{name}'@'%'"
    ))?;
    root.execute(&format!(
        "REVOKE INSERT, DROP, SHOW VIEW ON internal.{name}.* FROM {name}"
    ))?;
    root.execute(&format!("REVOKE ALL ON nothing FROM {name}"))?;
    for (change, writes) in [
        ("GRANT UPDATE ON * TO", "UPDATE, DELETE, "),
        ("GRANT INSERT ON * TO", "LOAD_PRIV, "),
        ("GRANT DELETE ON * TO", "LOAD_PRIV, "),
        ("REVOKE UPDATE, DELETE ON * FROM", "INSERT, "),
        ("REVOKE LOAD_PRIV ON * FROM", ""),
    ] {
        root.execute(&format!("{change} {name}"))?;
        let granted = format!(
            "GRANT SELECT_PRIV, {writes}ALTER_PRIV, CREATE_PRIV ON `{name}`.* TO '{name}'@'%'"
        );
        user.expect_rows("SHOW GRANTS", &[&granted])?;
        root.execute(&granted)?;
    }
    for (sql, cause) in [
        (format!("REVOKE SELECT ON t FROM {name}"), "no such grant"),
        (format!("CREATE USER {name}"), "already exists"),
        (
            format!("GRANT SELECT ON t TO {name}@localhost"),
            "does not exist",
        ),
        (format!("GRANT SELECT (k) ON t TO {name}"), "not supported"),
        (
            format!("GRANT SELECT ON t TO {name} WITH GRANT OPTION"),
            "not supported",
        ),
        (format!("GRANT FILE ON *.* TO {name}"), "a privilege"),
        ("CREATE USER a@'db.example'".to_owned(), "Incorrect host"),
        (
            "CREATE USER a IDENTIFIED BY 'b' ACCOUNT LOCK".to_owned(),
            "not supported",
        ),
        ("DROP USER root".to_owned(), "cannot be dropped"),
    ] {
        root.expect_error(&sql, cause)?;
    }
    Ok(())
}

pub fn accounts_hold_on_every_frontend(cluster: &Cluster) -> Result<()> {
    let database = cluster.create_database()?;
    let mut fixture = AccountFixture::new(&database)?;
    let name = &database.name;
    let expect_refused = |frontend, user: &str, password| {
        let refusal = log_in(cluster, frontend, user, password).err();
        let refusal = format!("{:#}", refusal.context("the login succeeded")?);
        ensure!(refusal.contains("1045"), "{refusal}");
        Ok(())
    };
    for frontend in cluster.frontends() {
        let mut user = log_in(cluster, frontend, name, PASSWORD)?;
        let read = format!("SELECT v FROM {name}.t");
        fixture.change("GRANT", "SELECT t")?;
        user.expect_rows(&read, &["10"])?;
        fixture.change("REVOKE", "SELECT t")?;
        user.expect_error(&read, "denied")?;
        for (user, password) in [
            (&**name, ""),
            (name, "wrong"),
            ("nobody", ""),
            ("root", "x"),
        ] {
            expect_refused(frontend, user, password)?;
        }
    }

    fixture.user.execute("SET PASSWORD = 'another secret'")?;
    cluster.restart_all()?;
    expect_refused(1, name, PASSWORD)?;
    let mut user = log_in(cluster, 2, name, "another secret")?;

    // A new account of the same name does not inherit a dropped account's open connections.
    let mut root = database.connect()?;
    root.execute(&format!("DROP USER {name}"))?;
    root.execute(&format!(
        "CREATE USER {name}@localhost IDENTIFIED BY 'near'"
    ))?;
    root.execute(&format!("CREATE USER {name} IDENTIFIED BY 'far'"))?;
    let refusal = user.attempt("SELECT 1").err().context("it still works")?;
    ensure!(refusal.mentions("has been dropped"), "{refusal}");
    expect_refused(0, name, "far")?;
    let account = format!("{name}@localhost");
    log_in(cluster, 0, name, "near")?.expect_rows("SELECT CURRENT_USER()", &[&account])?;

    for node in cluster.frontends() {
        ensure!(
            !cluster.log(node).contains("secret"),
            "a password was logged"
        );
    }
    Ok(())
}

/// The frontend of the version 1 fixture stays at that version for as long as its backend is down.
pub fn upgrading(cluster: &Cluster) -> Result<()> {
    let old = cluster.add(TestNodeRole::Frontend, &[])?;
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1/data");
    let mut copy = Command::new("cp");
    copy.arg("-R").arg(fixture).arg(cluster.data_directory(old));
    ensure!(copy.status()?.success());
    cluster.restart(old)?;
    let mut root = cluster.connect_to(old)?;
    for sql in [
        "CREATE USER etl",
        "GRANT SELECT, CREATE ON shop.* TO etl",
        "GRANT INSERT ON shop.mirror TO etl",
        "DROP JOB copier",
    ] {
        root.execute(sql)?;
    }
    let body = "INSERT INTO mirror SELECT id, 'by etl' FROM by_job";
    let job = format!("CREATE OR REPLACE JOB etl ON STREAM by_job DO {body}");
    let mut user = log_in(cluster, old, "etl", "")?;
    user.execute("USE shop")?;
    user.execute(&job)?;
    cluster.kill(old);

    fs::rename(cluster.data_directory(old), cluster.data_directory(0))?;
    cluster.restart(0)?;
    wait_until("the version has risen", || {
        Ok(cluster.admin_json(&["status"])?["cluster_version"] != 1)
    })?;
    let mut user = log_in(cluster, 0, "etl", "")?;
    user.execute("USE shop")?;
    user.execute("DELETE FROM mirror WHERE id > 0")?;
    (cluster.connect()?).execute("INSERT INTO shop.orders SELECT * FROM shop.orders")?;
    wait_until("the job has run", || {
        Ok(user.number("SELECT COUNT(*) FROM mirror")? > 0)
    })?;
    user.execute("PAUSE JOB etl")?;
    user.expect_error(body, "to consume")?;
    user.expect_error(&job, "to consume").map(drop)
}
