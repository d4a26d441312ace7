//! DDL. Each statement is checked against its snapshot and becomes a list of catalog changes,
//! which the session commits.

mod alter;
mod column;
mod partitions;
mod properties;
mod recycle_bin;
mod removal;
mod stream;
mod table;

use std::sync::Arc;

use freshet_common::{DatabaseId, ErrorKind, Result, bail};
use freshet_meta::{Change, View};
use freshet_syntax::{CreateView, Name};
use itertools::Itertools;

pub use alter::alter_table;
pub use partitions::automatic_partitions;
pub use properties::properties_of;
pub use recycle_bin::{purge, recover};
pub use removal::truncate;
pub use stream::{comment_stream, create_stream, drop_stream, seek_stream, set_stream_properties};
pub use table::{create_index, create_table, create_table_like, drop_table};

use crate::context::Context;
use crate::names::{Kind, MYSQL_DATABASE, check_new_name, is_system_database, to_drop};
use crate::read;
use recycle_bin::recycles;

pub async fn create_database(
    context: &mut Context<'_>,
    name: &str,
    if_not_exists: bool,
) -> Result<()> {
    match check_new_database(context, name) {
        Err(error) if if_not_exists && error.kind == ErrorKind::DatabaseExists => return Ok(()),
        checked => checked?,
    }
    let id = DatabaseId(context.node.reserve_id().await?);
    context.change(Change::CreateDatabase {
        id,
        name: name.to_owned(),
    })
}

fn check_new_database(context: &Context<'_>, name: &str) -> Result<()> {
    check_new_name("database", name)?;
    if is_system_database(name) || name == MYSQL_DATABASE || context.state.database(name).is_ok() {
        bail!(
            DatabaseExists,
            "Can't create database '{name}'; database exists"
        );
    }
    Ok(())
}

pub fn drop_database(
    context: &mut Context<'_>,
    name: &str,
    if_exists: bool,
    force: bool,
) -> Result<()> {
    if is_system_database(name) {
        bail!(Invalid, "Database '{name}' is read-only");
    }
    let name = name.to_owned();
    match context.state.database(&name) {
        Ok(_) if recycles(context, force) => context.change(Change::RecycleDatabase { name }),
        Ok(_) => context.change(Change::DropDatabase { name }),
        Err(_) if if_exists => Ok(()),
        Err(_) => bail!(
            NoDatabaseToDrop,
            "Can't drop database '{name}'; database doesn't exist"
        ),
    }
}

pub fn create_view(context: &mut Context<'_>, create: &CreateView) -> Result<()> {
    let may_exist = create.if_not_exists || create.or_replace;
    let names = context.names();
    if names
        .vacancy(&create.name, Kind::View, may_exist)?
        .is_none()
        && create.if_not_exists
    {
        return Ok(());
    }
    let view = View {
        query: create.text.clone(),
        default_database: context.environment.database.clone(),
        columns: create.columns.clone().unwrap_or_default(),
        definer: context.rights.account().identity(),
        comment: create.comment.clone(),
    };
    context.change(Change::CreateView {
        database: names.database_of(&create.name)?,
        name: create.name.name.clone(),
        view: Arc::new(view),
        replace: create.or_replace,
    })?;
    // Reading the new view also finds a definition that leads back to itself.
    let columns = read::columns_of(context, &create.name)?;
    if let Some(column) = columns
        .iter()
        .duplicates_by(|column| column.name.to_lowercase())
        .next()
    {
        bail!(DuplicateColumn, "Duplicate column name '{}'", column.name);
    }
    Ok(())
}

pub fn drop_view(context: &mut Context<'_>, name: &Name, if_exists: bool) -> Result<()> {
    let names = context.names();
    if to_drop(names.view(name, Some("DROP")), if_exists)?.is_none() {
        return Ok(());
    }
    context.change(Change::DropView {
        database: names.database_of(name)?,
        name: name.name.clone(),
    })
}
