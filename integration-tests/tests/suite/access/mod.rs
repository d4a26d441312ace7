//! Tests of accounts and grants, and the database and account that they start from.

mod accounts;
mod privileges;
mod visibility;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{Client, Cluster, Database, Topology};
use itertools::Itertools;
use libtest_mimic::Trial;

use crate::FULL_BINLOG;
use crate::servers::{DatabaseTest, PROGRAM, SharedCluster, private_trial, trial};

const PASSWORD: &str = "it's ä secret";

pub fn trials(standalone: &SharedCluster, separate: &SharedCluster) -> Vec<Trial> {
    let mut trials = standalone.database_trials(
        "access",
        &[
            (
                "each_statement_needs_its_privileges",
                privileges::each_statement,
            ),
            (
                "connections_are_their_users_own",
                visibility::connections_are_their_users_own,
            ),
            ("strangers_see_nothing", visibility::strangers_see_nothing),
            (
                "views_read_as_their_definer",
                privileges::views_read_as_their_definer,
            ),
            (
                "materialized_views_read_as_their_definer",
                privileges::materialized_views_read_as_their_definer,
            ),
            ("renaming_gains_nothing", privileges::renaming_gains_nothing),
            ("grants_are_listed_and_checked", accounts::grants_are_listed),
        ],
    );
    let routes: DatabaseTest = ("each_route_needs_its_privileges", privileges::each_route);
    trials.extend(separate.database_trials("access", &[routes]));
    let on_both: [DatabaseTest; 3] = [
        ("truncate_needs_delete_or_drop", privileges::truncating),
        (
            "a_load_that_deletes_needs_delete",
            privileges::deleting_loads,
        ),
        (
            "a_reader_cannot_consume",
            privileges::a_reader_cannot_consume,
        ),
    ];
    for cluster in [standalone, separate] {
        trials.extend(cluster.database_trials("access", &on_both));
    }
    trials.push(trial("access::grants_and_jobs_outlast_an_upgrade", || {
        Cluster::prepare(Path::new(PROGRAM), Topology::Standalone, "")?
            .with_logs(accounts::upgrading)
    }));
    trials.push(private_trial(
        "access",
        "accounts_hold_on_every_frontend",
        Topology::Replicated,
        "",
        accounts::accounts_hold_on_every_frontend,
    ));
    trials
}

/// A database with tables `t` and `u`, a view `v` and a stream `s`, and an account that has the
/// database's name and no useful privileges.
pub struct AccountFixture<'a> {
    pub database: &'a Database<'a>,
    pub root: Client,
    pub user: Client,
}

impl<'a> AccountFixture<'a> {
    pub fn new(database: &'a Database<'a>) -> Result<Self> {
        let (mut root, name) = (database.connect()?, &database.name);
        for table in ["t", "u"] {
            root.execute(&format!(
                "CREATE TABLE {table} (k INT, v INT) UNIQUE KEY(k) {FULL_BINLOG}"
            ))?;
        }
        root.execute("CREATE VIEW v AS SELECT k FROM t")?;
        root.execute("CREATE STREAM s ON TABLE t")?;
        root.execute("INSERT INTO t VALUES (1, 10)")?;
        root.execute(&format!("CREATE USER {name} IDENTIFIED BY \"{PASSWORD}\""))?;
        // Any grant within the database lets the account USE it.
        root.execute(&format!("GRANT SHOW_PRIV ON nothing TO {name}"))?;
        let mut user = log_in(database.cluster, 0, name, PASSWORD)?;
        user.execute(&format!("USE {name}"))?;
        Ok(Self {
            database,
            root,
            user,
        })
    }

    /// Runs GRANT or REVOKE for the account. `grant` is a privilege without `_PRIV` and an object,
    /// as in "SELECT t".
    pub fn change(&mut self, verb: &str, grant: &str) -> Result<()> {
        let (privilege, object) = grant.split_once(' ').context("no object")?;
        let preposition = if verb == "GRANT" { "TO" } else { "FROM" };
        let name = &self.database.name;
        let suffix = match privilege {
            "INSERT" | "UPDATE" | "DELETE" => "",
            _ => "_PRIV",
        };
        let sql = format!("{verb} {privilege}{suffix} ON {object} {preposition} {name}");
        self.root.execute(&sql).map(drop)
    }

    pub fn expect_denied(&mut self, sql: &str) -> Result<()> {
        let error = self.user.expect_error(sql, "denied")?;
        ensure!(error.code() == Some(1142), "{sql}: {error}");
        Ok(())
    }

    pub fn with_grants(
        &mut self,
        grants: &[String],
        act: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let grants = || grants.iter().unique();
        grants().try_for_each(|grant| self.change("GRANT", grant))?;
        act(self).with_context(|| format!("holding {:?}", grants().collect_vec()))?;
        grants().try_for_each(|grant| self.change("REVOKE", grant))
    }
}

pub fn log_in(cluster: &Cluster, frontend: usize, user: &str, password: &str) -> Result<Client> {
    let port = cluster.ports(frontend).query.context("it is a backend")?;
    Client::log_in(port, user, password, None)
}
