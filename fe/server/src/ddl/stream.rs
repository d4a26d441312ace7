//! CREATE, ALTER and DROP STREAM.

use std::sync::Arc;

use freshet_common::backend::ChangeMode;
use freshet_common::schema::Recording;
use freshet_common::{Result, StreamId, bail, error};
use freshet_meta::{Change, Object, Stream};
use freshet_syntax::{CreateStream, Name};

use super::properties::{parse_flag, refuse_unknown};
use crate::context::Context;
use crate::names::{Kind, to_drop};
use crate::read::has_old_values;

const TYPE: &str = "type";
const SHOW_INITIAL_ROWS: &str = "show_initial_rows";

pub async fn create_stream(context: &mut Context<'_>, create: &CreateStream) -> Result<()> {
    if !context.node.settings.enable_table_stream {
        bail!(
            Invalid,
            "Table Stream is experimental. Please set enable_table_stream=true to enable it."
        );
    }
    let names = context.names();
    let Some(database) = names.vacancy(&create.name, Kind::Stream, create.if_not_exists)? else {
        return Ok(());
    };
    let Object::Table(id) = names.object(&create.base)? else {
        bail!(
            WrongObject,
            "'{}' is not a table, and is not supported for create table stream",
            create.base
        );
    };
    let table = context.state.table(*id)?;

    let property = |key: &str| {
        let found = create
            .properties
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(key));
        found.map(|(_, value)| value.as_str())
    };
    let mode = property(TYPE).map_or(Ok(ChangeMode::MinDelta), |name| {
        ChangeMode::named(name).ok_or_else(|| {
            error!(
                Invalid,
                "not supported type: {name}; use append_only, min_delta or detail"
            )
        })
    })?;
    let show_initial_rows = parse_flag(
        SHOW_INITIAL_ROWS,
        property(SHOW_INITIAL_ROWS).unwrap_or("false"),
    )?;
    let is_known = |key: &str| {
        [TYPE, SHOW_INITIAL_ROWS]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(key))
    };
    refuse_unknown(create.properties.iter().filter(|(key, _)| !is_known(key)))?;

    if table.schema().recording == Recording::Off {
        bail!(
            Invalid,
            "Base Olap table {} need to enable row binlog for table stream",
            table.name
        );
    }
    if mode != ChangeMode::AppendOnly && !has_old_values(table.schema()) {
        bail!(
            Invalid,
            "{} table stream requires base mow table to enable binlog.need_historical_value=true",
            mode.name()
        );
    }
    let stream = Stream {
        id: StreamId(context.node.reserve_id().await?),
        database,
        name: create.name.name.clone(),
        table: table.id,
        mode,
        show_initial_rows,
        comment: create.comment.clone(),
    };
    context.change(Change::CreateStream(Arc::new(stream)))
}

pub fn comment_stream(context: &mut Context<'_>, name: &Name, comment: &str) -> Result<()> {
    let stream = context.names().stream(name, Some("ALTER"))?.id;
    context.change(Change::CommentStream {
        stream,
        comment: comment.to_owned(),
    })
}

pub fn drop_stream(
    context: &mut Context<'_>,
    name: &Name,
    if_exists: bool,
    force: bool,
) -> Result<()> {
    let names = context.names();
    let Some(stream) = to_drop(names.stream(name, Some("DROP")), if_exists)? else {
        return Ok(());
    };
    if !force && names.base_table(stream).is_err() {
        bail!(
            Invalid,
            "The base table of stream '{name}' was dropped; use DROP STREAM {name} FORCE"
        );
    }
    context.change(Change::DropStream(stream.id))
}
