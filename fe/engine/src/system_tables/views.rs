//! The listings of materialized views: our own system table, and Doris's two table functions.

use std::sync::Arc;
use std::time::Duration;

use chrono::DateTime;
use freshet_cluster::ClusterManager;
use freshet_meta::{MaterializedView, MetaSnapshot, RefreshCause, RefreshOutcome};
use freshet_syntax::Properties;
use freshet_types::schema::ColumnType::{BigInt, Boolean};
use freshet_types::{Result, bail};
use futures::{FutureExt, StreamExt, stream};
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};

use super::{EXACT_TIME, TEXT};
use crate::catalog::{create_statement, properties_of};
use crate::context::StatementContext;
use crate::listing::{Listing, ListingRow, NULL, cells};

const VIEWS_AT_ONCE: usize = 16;
/// What the backends have not told within this time is shown as NULL.
const BACKEND_WAIT: Duration = Duration::from_secs(5);

pub fn materialized_views(context: &StatementContext<'_>, listing: &mut Listing) -> Result<()> {
    let (state, mut views) = (&context.snapshot.state, Vec::new());
    for (database, table, view) in context.visible().materialized_views()? {
        let (progress, definer) = (state.view_progress(view), &view.definition.definer.name);
        listing.push(cells![
            database,
            table.name,
            view.policy.method_in_use(),
            view.policy.trigger,
            state.view_status(view).name(),
            progress.refreshed,
            progress
                .last_error()
                .map(|it| context.visible().view_error(database, table, it)),
            format!("{}@{}", definer.user, definer.host),
            view.definition.query,
            NULL,
            NULL,
            NULL
        ]);
        views.push(view.clone());
    }
    let (cluster, snapshot) = (context.cluster.clone(), context.snapshot.clone());
    listing.defer(3, move || {
        measure(cluster.clone(), snapshot.clone(), views.clone()).boxed()
    });
    Ok(())
}

async fn measure(
    cluster: Arc<ClusterManager>,
    snapshot: MetaSnapshot,
    views: Vec<Arc<MaterializedView>>,
) -> Vec<ListingRow> {
    let (cluster, snapshot, deadline) = (&cluster, &snapshot, Instant::now() + BACKEND_WAIT);
    let measure = |view: Arc<MaterializedView>| async move {
        let lag = timeout_at(deadline, cluster.view_lag(snapshot, &view)).await;
        let mut row = cells![lag.ok().and_then(Result::ok).map(|it| it.as_millis())];
        for tables in [&[view.table], view.state_tables()] {
            let bytes = timeout_at(deadline, cluster.stored_bytes(&snapshot.state, tables)).await;
            row.extend(cells![bytes.ok().flatten()]);
        }
        row
    };
    stream::iter(views)
        .map(measure)
        .buffered(VIEWS_AT_ONCE)
        .collect()
        .await
}

/// `mv_infos("database" = "name")`.
pub fn mv_infos(context: &StatementContext<'_>, parameters: &Properties) -> Result<Listing> {
    let wanted = only_parameter("mv_infos", "database", parameters)?;
    context.privileges.require_database(wanted)?;
    let state = &context.snapshot.state;
    state.database(wanted)?;
    #[rustfmt::skip]
    let mut listing = Listing::new(&[
        ("Id", BigInt), ("Name", TEXT), ("JobName", TEXT), ("State", TEXT),
        ("SchemaChangeDetail", TEXT), ("RefreshState", TEXT), ("RefreshInfo", TEXT),
        ("QuerySql", TEXT), ("EnvInfo", TEXT), ("MvProperties", TEXT), ("MvPartitionInfo", TEXT),
        ("SyncWithBaseTables", Boolean),
    ]);
    let views = context.visible().materialized_views()?.into_iter();
    for (_, table, view) in views.filter(|(database, ..)| *database == wanted) {
        let (progress, broken) = (state.view_progress(view), state.broken_source(view));
        let braced = |pairs: &Properties| {
            format!(
                "{{{}}}",
                pairs
                    .iter()
                    .map(|(key, value)| format!("{key}={value}"))
                    .join(", ")
            )
        };
        let mut upstream = state.with_upstream_views([view]).into_iter();
        listing.push(cells![
            table.id,
            table.name,
            view.job_name(),
            match (&broken, progress.refreshed) {
                (Some(_), _) => "SCHEMA_CHANGE",
                (None, None) => "INIT",
                (None, Some(_)) => "NORMAL",
            },
            broken.unwrap_or_default(),
            match (progress.last_error(), progress.refreshed) {
                (Some(_), _) => "FAIL",
                (None, None) => "INIT",
                (None, Some(_)) => "SUCCESS",
            },
            create_statement::refresh_clauses(view),
            view.definition.query,
            braced(&view.settings.system),
            braced(&properties_of(&table.definition)),
            table
                .definition
                .partition_columns()
                .iter()
                .map(|it| &it.name)
                .join(", "),
            upstream.all(|it| !state.has_unread_changes(it))
        ]);
    }
    Ok(listing)
}

/// `tasks("type" = "mv")`, which lists each view's latest refreshes.
pub fn tasks(context: &StatementContext<'_>, parameters: &Properties) -> Result<Listing> {
    if !only_parameter("tasks", "type", parameters)?.eq_ignore_ascii_case("mv") {
        bail!(
            Unsupported,
            "tasks() is supported only with \"type\" = \"mv\"; the runs of jobs are in \
             information_schema.job_runs"
        );
    }
    #[rustfmt::skip]
    let mut listing = Listing::new(&[
        ("TaskId", BigInt), ("JobId", BigInt), ("JobName", TEXT), ("MvId", BigInt), ("MvName", TEXT),
        ("MvDatabaseId", BigInt), ("MvDatabaseName", TEXT), ("Status", TEXT), ("ErrorMsg", TEXT),
        ("CreateTime", EXACT_TIME), ("StartTime", EXACT_TIME), ("FinishTime", EXACT_TIME),
        ("DurationMs", BigInt), ("TaskContext", TEXT), ("RefreshMode", TEXT),
        ("NeedRefreshPartitions", TEXT), ("CompletedPartitions", TEXT), ("Progress", TEXT),
        ("LastQueryId", TEXT), ("IvmFallbackReason", TEXT), ("ChangesRead", BigInt),
        ("RowsWritten", BigInt),
    ]);
    let time = |unix_ms| {
        context
            .environment
            .time_zone
            .local(DateTime::from_timestamp_millis(unix_ms).unwrap_or_default())
    };
    for (database, table, view) in context.visible().materialized_views()? {
        for run in &context.snapshot.state.view_progress(view).runs {
            let (mode, error, reason, changes, rows) = match &run.outcome {
                RefreshOutcome::Incremental {
                    changes: 0,
                    rows_written: 0,
                } => (Some("NOT_REFRESH"), None, None, Some(0), Some(0)),
                RefreshOutcome::Incremental {
                    changes,
                    rows_written,
                } => (
                    Some("INCREMENTAL"),
                    None,
                    None,
                    Some(*changes),
                    Some(*rows_written),
                ),
                RefreshOutcome::Complete {
                    reason,
                    rows_written,
                } => (
                    Some("COMPLETE"),
                    None,
                    reason.as_ref(),
                    None,
                    Some(*rows_written),
                ),
                RefreshOutcome::Failed(message) => (None, Some(message), None, None, None),
            };
            let trigger = match run.cause {
                RefreshCause::Statement => "MANUAL",
                RefreshCause::Commit => "COMMIT",
                RefreshCause::System => "SYSTEM",
            };
            listing.push(cells![
                run.ended,
                table.id,
                view.job_name(),
                table.id,
                table.name,
                table.database,
                database,
                error.map_or("SUCCESS", |_| "FAILED"),
                error.map_or("", |it| context.visible().view_error(database, table, it)),
                time(run.started_ms),
                time(run.started_ms),
                time(run.ended.unix_ms()),
                run.ended.unix_ms() - run.started_ms,
                format!(r#"{{"triggerMode":"{trigger}"}}"#),
                mode,
                NULL,
                NULL,
                error.is_none().then_some("100.00%"),
                NULL,
                reason,
                changes,
                rows
            ]);
        }
    }
    Ok(listing)
}

fn only_parameter<'a>(function: &str, name: &str, parameters: &'a Properties) -> Result<&'a str> {
    match &parameters[..] {
        [(key, value)] if key.eq_ignore_ascii_case(name) => Ok(value),
        _ => bail!(
            FunctionArguments,
            "{function}() takes one parameter, \"{name}\""
        ),
    }
}
