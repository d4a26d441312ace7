//! CREATE, ALTER and DROP STREAM.

use std::sync::Arc;

use freshet_api::backend::ChangeMode;
use freshet_meta as meta;
use freshet_meta::{CatalogChange, CatalogObject, OnTruncate, Stream, Table};
use freshet_syntax::{CreateMaterializedView, CreateStream, Properties, QualifiedName, SeekClause};
use freshet_types::schema::BinlogRecording;
use freshet_types::{ClusterVersion, Result, StreamId, Tso, bail, error};

use super::materialized_view::{add_view, with_binlog};
use crate::catalog::create_statement::identifier;
use crate::catalog::{ObjectKind, parse_flag, refuse_unknown};
use crate::context::StatementContext;
use crate::read::{AttemptResult, Unfinished, has_old_values, needs_refresh};

const TYPE: &str = "type";
const SHOW_INITIAL_ROWS: &str = "show_initial_rows";
const ON_TRUNCATE: &str = "on_truncate";

pub async fn create_stream(
    context: &mut StatementContext<'_>,
    create: &CreateStream,
) -> AttemptResult<()> {
    if !context.cluster.settings.enable_table_stream {
        bail!(
            Invalid,
            "Table Stream is experimental. Please set enable_table_stream=true to enable it."
        );
    }
    let names = context.names();
    let Some(database) =
        names.database_for_new(&create.name, ObjectKind::Stream, create.if_not_exists)?
    else {
        return Ok(());
    };
    let id = StreamId(context.cluster.reserve_id().await?);
    let table = &base_table(context, create, id).await?;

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
    let is_upgraded = context.state.cluster_version() >= ClusterVersion::V2;
    let on_truncate = match property(ON_TRUNCATE) {
        Some(value) => parse_on_truncate(value)?,
        None if is_upgraded => OnTruncate::Delete,
        None => OnTruncate::Ignore,
    };
    if on_truncate == OnTruncate::Delete {
        context
            .state
            .require_version(ClusterVersion::V2, r#""on_truncate" = "delete""#)?;
    }
    let is_known = |key: &str| {
        [TYPE, SHOW_INITIAL_ROWS, ON_TRUNCATE]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(key))
    };
    refuse_unknown(create.properties.iter().filter(|(key, _)| !is_known(key)))?;

    if table.schema().recording == BinlogRecording::Off {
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
    if show_initial_rows && create.start.is_some() {
        bail!(
            Invalid,
            "A stream that starts in the past cannot have {SHOW_INITIAL_ROWS}; its @snapshot() gives \
             the table at that point"
        );
    }
    let start = create
        .start
        .as_ref()
        .map(|start| resolve_seek_point(context, table, start));
    let start = start.transpose()?;
    let stream = Stream {
        id,
        database,
        name: create.name.name.clone(),
        table: table.id,
        mode,
        show_initial_rows,
        stale_on_truncate: on_truncate == OnTruncate::Stale,
        on_truncate: is_upgraded.then_some(on_truncate),
        comment: create.comment.clone(),
        generation: 0,
        stale: None,
        is_recycled: false,
    };
    context.change(CatalogChange::CreateStream(Arc::new(stream)))?;
    if let Some(start) = start {
        context.change(CatalogChange::SeekStream(id, start))?;
    }
    Ok(())
}

/// Returns the table whose binlog a new stream reads. A materialized view gets a binlog now if it
/// has none, and a plain view gets a materialized view that only this stream knows of.
async fn base_table(
    context: &mut StatementContext<'_>,
    create: &CreateStream,
    stream: StreamId,
) -> AttemptResult<Arc<Table>> {
    let (names, base) = (context.names(), &create.base);
    let id = match names.object(base)? {
        CatalogObject::Table(id) if context.state.materialized_view(*id).is_some() => {
            // Earlier commits are not among the stream's changes.
            if needs_refresh(context, *id) {
                return Err(Unfinished::Refresh([*id].into()));
            }
            *id
        }
        CatalogObject::Table(id) if !create.is_on_view => {
            return Ok(context.state.table(*id)?.clone());
        }
        CatalogObject::View(_) if create.is_on_view && create.start.is_none() => {
            let (database, name) = (names.database_name(base.database.as_deref())?, &base.name);
            let text = format!(
                "SELECT * FROM {}.{}",
                identifier(database),
                identifier(name)
            );
            let view = CreateMaterializedView {
                name: base.clone(),
                if_not_exists: false,
                columns: Vec::new(),
                is_deferred: false,
                refresh: None,
                storage: Default::default(),
                comment: String::new(),
                properties: Vec::new(),
                query: freshet_syntax::parse_query(&text)?,
                text,
            };
            let database = names.database_of(base)?;
            add_view(context, &view, database, Some(stream)).await?.id
        }
        CatalogObject::View(_) if create.is_on_view => {
            bail!(
                Unsupported,
                "A start in the past is not supported for a stream on plain view '{base}'"
            )
        }
        _ if create.is_on_view => bail!(
            WrongObject,
            "'{base}' is not a view; use ON TABLE for a table"
        ),
        _ => bail!(
            WrongObject,
            "'{base}' is not a table, and is not supported for create table stream; use ON VIEW for a view"
        ),
    };
    if let Some(change) = with_binlog(context, id)? {
        context.change(change)?;
    }
    Ok(context.state.table(id)?.clone())
}

pub fn seek_stream(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    point: &SeekClause,
) -> AttemptResult<()> {
    let names = context.names();
    let stream = names.stream(name, Some("ALTER"))?;
    let (id, table) = (stream.id, names.base_table(stream)?.clone());
    let point = resolve_seek_point(context, &table, point)?;
    Ok(context.change(CatalogChange::SeekStream(id, point))?)
}

fn resolve_seek_point(
    context: &StatementContext<'_>,
    table: &Table,
    point: &SeekClause,
) -> AttemptResult<meta::SeekTarget> {
    let (tso, written) = match point {
        SeekClause::Earliest => return Ok(meta::SeekTarget::Earliest),
        SeekClause::Latest => return Ok(meta::SeekTarget::Latest),
        SeekClause::Version(tso) => (*tso, format!("Version {tso}")),
        SeekClause::Time(time) => (
            Tso::last_of(context.parse_unix_ms(time)?),
            format!("Time '{time}'"),
        ),
    };
    let now = Tso::last_of(context.environment.now.timestamp_millis());
    if tso > now.max(context.state.last_tso()) {
        bail!(
            Invalid,
            "{written} is in the future, so a stream cannot be put there"
        );
    }
    if let Some(earliest) = table.earliest_version.filter(|earliest| tso < *earliest) {
        return Err(context.before_history_error(table, earliest).into());
    }
    if context.must_wait_for(tso) {
        return Err(Unfinished::WaitForTso(tso));
    }
    Ok(meta::SeekTarget::Version(tso))
}

fn parse_on_truncate(value: &str) -> Result<OnTruncate> {
    OnTruncate::named(value).ok_or_else(|| {
        error!(
            Invalid,
            "{ON_TRUNCATE} must be `delete`, `ignore` or `stale`, not '{value}'"
        )
    })
}

pub fn set_stream_properties(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    properties: &Properties,
) -> Result<()> {
    context
        .state
        .require_version(ClusterVersion::V2, "ALTER STREAM ... SET")?;
    let stream = context.names().stream(name, Some("ALTER"))?.id;
    let is = |key: &str, known: &str| key.eq_ignore_ascii_case(known);
    if let Some((key, _)) = properties
        .iter()
        .find(|(key, _)| is(key, TYPE) || is(key, SHOW_INITIAL_ROWS))
    {
        bail!(
            Invalid,
            "Property '{key}' is fixed when a stream is created"
        );
    }
    refuse_unknown(properties.iter().filter(|(key, _)| !is(key, ON_TRUNCATE)))?;
    for (_, value) in properties {
        context.change(CatalogChange::SetOnTruncate(
            stream,
            parse_on_truncate(value)?,
        ))?;
    }
    Ok(())
}

pub fn comment_stream(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    comment: &str,
) -> Result<()> {
    let stream = context.names().stream(name, Some("ALTER"))?.id;
    context.change(CatalogChange::CommentStream {
        stream,
        comment: comment.to_owned(),
    })
}

pub fn drop_stream(
    context: &mut StatementContext<'_>,
    name: &QualifiedName,
    if_exists: bool,
    force: bool,
) -> Result<()> {
    let names = context.names();
    if !names.exists_to_drop(name, if_exists)? {
        return Ok(());
    }
    let stream = names.stream(name, Some("DROP"))?;
    if !force && names.base_table(stream).is_err() {
        bail!(
            Invalid,
            "The base table of stream '{name}' was dropped; use DROP STREAM {name} FORCE"
        );
    }
    context.change(CatalogChange::DropStream(stream.id))
}
