//! The statements that change or list accounts and grants.

use freshet_common::access::{AccountName, Level};
use freshet_common::{Password, Result};
use freshet_meta::{AccountChange, Change};
use freshet_mysql::Response;
use freshet_syntax::{AccountStatement, Grant, GrantTarget};

use crate::context::Context;
use crate::names::{Names, check_new_name};
use crate::session::done;
use crate::show;

pub fn run(context: &mut Context<'_>, statement: &AccountStatement) -> Result<Response> {
    let (state, own) = (context.state.clone(), context.rights.account().name.clone());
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
    Ok(done(0))
}

pub fn level_of(names: Names<'_>, target: &GrantTarget) -> Result<Level> {
    Ok(match target {
        GrantTarget::Global => Level::Global,
        GrantTarget::Database(name) => {
            Level::Database(names.database_name(name.as_deref())?.to_owned())
        }
        GrantTarget::Object(name) => names.level(name)?,
    })
}

fn change_grants(context: &mut Context<'_>, grant: &Grant, is_giving: bool) -> Result<()> {
    let level = level_of(context.names(), &grant.target)?;
    if let Some(database) = level.database() {
        check_new_name("database", database)?;
    }
    if let Level::Object(_, name) = &level {
        check_new_name("table", name)?;
    }
    let wanted = match is_giving {
        true => AccountChange::Grant(level, grant.privileges.clone()),
        false => AccountChange::Revoke(level, grant.privileges.clone()),
    };
    let mut accounts = grant.accounts.iter();
    accounts.try_for_each(|name| change(context, name, wanted.clone()))
}

fn change(context: &mut Context<'_>, name: &AccountName, change: AccountChange) -> Result<()> {
    context.change(Change::Account(name.clone(), change))
}

fn warn_if_open(context: &mut Context<'_>, name: &AccountName, password: &Password) {
    if *password == Password::None {
        let warning =
            format!("Account {name} has no password, so it can log in only from loopback");
        context.warnings.push(warning);
    }
}
