//! The statements that change or list accounts and grants.

use std::collections::BTreeSet;

use freshet_cluster::check_new_name;
use freshet_meta::{AccountChange, CatalogChange};
use freshet_syntax::{AccountStatement, Grant};
use freshet_types::access::{AccountName, GrantLevel, Privilege};
use freshet_types::{ClusterVersion, Password, Result};

use crate::context::StatementContext;
use crate::result::StatementResult;
use crate::show;

pub fn run(
    context: &mut StatementContext<'_>,
    statement: &AccountStatement,
) -> Result<StatementResult> {
    let (state, own) = (
        context.state.clone(),
        context.privileges.account().name.clone(),
    );
    let exists = |name| state.account(name).is_ok();
    match statement {
        AccountStatement::Create {
            if_not_exists,
            name,
            password,
        } => {
            if !(*if_not_exists && exists(name)) {
                change(context, name, AccountChange::Create(password.clone()))?;
                warn_if_open(context, name, password);
            }
        }
        AccountStatement::SetPassword {
            if_exists,
            name,
            password,
        } => {
            let name = name.as_ref().unwrap_or(&own);
            if !*if_exists || exists(name) {
                change(context, name, AccountChange::SetPassword(password.clone()))?;
                warn_if_open(context, name, password);
            }
        }
        AccountStatement::Drop { if_exists, names } => {
            for name in names.iter().filter(|name| !*if_exists || exists(name)) {
                change(context, name, AccountChange::Drop)?;
            }
        }
        AccountStatement::Grant(grant) => change_grants(context, grant, true)?,
        AccountStatement::Revoke(grant) => change_grants(context, grant, false)?,
        AccountStatement::ShowGrants(name) => {
            let account = state.account(name.as_ref().unwrap_or(&own))?;
            return show::grants(&format!("Grants for {}", account.name), [account]);
        }
        AccountStatement::ShowAllGrants => return show::grants("Grants", state.accounts()),
    }
    Ok(StatementResult::done(0))
}

fn change_grants(context: &mut StatementContext<'_>, grant: &Grant, is_giving: bool) -> Result<()> {
    let level = context.names().grant_level(&grant.target)?;
    if let Some(database) = level.database() {
        check_new_name("database", database)?;
    }
    if let GrantLevel::Object(_, name) = &level {
        check_new_name("table", name)?;
    }
    let privileges = privileges_meant(context, grant);
    let wanted = match is_giving {
        true => AccountChange::Grant(level, privileges),
        false => AccountChange::Revoke(level, privileges),
    };
    let mut accounts = grant.accounts.iter();
    accounts.try_for_each(|name| change(context, name, wanted.clone()))
}

/// At cluster version 1, each of INSERT, UPDATE and DELETE is another name for `LOAD_PRIV`.
fn privileges_meant(context: &mut StatementContext<'_>, grant: &Grant) -> BTreeSet<Privilege> {
    let mut privileges = grant.privileges.clone();
    if context.state.cluster_version() < ClusterVersion::V2
        && privileges.iter().any(|it| it.is_part_of_load())
    {
        privileges.retain(|it| !it.is_part_of_load());
        privileges.insert(Privilege::Load);
        let warning = "INSERT, UPDATE and DELETE each stand for all of LOAD_PRIV until every node has been upgraded";
        context.warnings.push(warning.to_owned());
    }
    privileges
}

fn change(
    context: &mut StatementContext<'_>,
    name: &AccountName,
    change: AccountChange,
) -> Result<()> {
    context.change(CatalogChange::Account(name.clone(), change))
}

fn warn_if_open(context: &mut StatementContext<'_>, name: &AccountName, password: &Password) {
    if *password == Password::None {
        let warning =
            format!("Account {name} has no password, so it can log in only from loopback");
        context.warnings.push(warning);
    }
}
