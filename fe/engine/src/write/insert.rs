//! INSERT in all its forms.

use std::sync::Arc;

use freshet_api::backend::CheckCondition;
use freshet_client::write::ColumnList;
use freshet_meta::{Table, WriteLabel};
use freshet_planner::QueryPlan;
use freshet_syntax::{AssignedValue, Insert, InsertSource};
use freshet_types::{ClusterVersion, Result, WriteId, bail};

use super::dry_run_query;
use super::insert_stager::InsertStager;
use super::label::claim_label;
use super::truncate::truncate;
use crate::context::StatementContext;
use crate::read;
use crate::read::{AttemptResult, ColumnBindings, QueryPurpose};
use crate::transaction::check_fragment;

pub const REFUSING_NEW_KEYS: &str = "partial_update_new_key_behavior = ERROR";

/// Returns the number of rows supplied.
pub async fn insert(context: &mut StatementContext<'_>, insert: &Insert) -> AttemptResult<u64> {
    let (table, column_list) = target_of(context, insert)?;
    if let Some(label) = &insert.label {
        freshet_load::check_label(label)?;
        let claim = claim_label(context.cluster, table.database, label, WriteId::random());
        claim.await.map_err(|failure| failure.error)?;
    }

    // The rows are computed from the table as it was before an overwrite replaced anything.
    let before = context.state.clone();
    let partitions = insert.partitions.as_deref();
    if insert.overwrite {
        truncate(context, &table, partitions).await?;
    }
    let table = context.state.table(table.id)?.clone();
    let stager = InsertStager::new(context, &table, partitions, &column_list);
    let after = std::mem::replace(&mut context.state, before);
    let count = match &insert.source {
        InsertSource::Query(query) => {
            let plan = read::bind(context, query, QueryPurpose::Write)?.add_to(&mut context.work);
            stager.query(context, &plan).await?
        }
        InsertSource::Values(rows) => {
            check_widths(insert, &column_list, rows)?;
            stager.values(context, rows).await?
        }
    };
    context.state = after;

    check_new_keys(context, &column_list).await?;
    if let Some(name) = &insert.label {
        let first = context.work.writes.iter().next();
        let write = first.expect("an INSERT makes a write").id();
        add_label(context, &table, name, write)?;
    }
    Ok(count)
}

/// Fills a table or a partition that this statement creates.
pub async fn insert_planned(
    context: &mut StatementContext<'_>,
    table: &Arc<Table>,
    columns: Option<&[String]>,
    plan: &QueryPlan,
) -> Result<u64> {
    let column_list = ColumnList::new(table.target(), columns, false, context.now())?;
    let stager = InsertStager::new(context, table, None, &column_list);
    stager.query(context, plan).await
}

pub(super) async fn explain(
    context: &StatementContext<'_>,
    insert: &Insert,
) -> AttemptResult<Option<String>> {
    let (table, column_list) = target_of(context, insert)?;
    let InsertSource::Query(query) = &insert.source else {
        return Ok(None);
    };
    let plan = read::bind(context, query, QueryPurpose::Explain)?.plan;
    let stager = InsertStager::new(context, &table, insert.partitions.as_deref(), &column_list);
    Ok(Some(plan.explain(Some(&|| stager.sink())).await?))
}

pub(super) fn dry_run(
    context: &mut StatementContext<'_>,
    insert: &Insert,
) -> AttemptResult<ColumnBindings> {
    let (table, column_list) = target_of(context, insert)?;
    table.select_partitions(insert.partitions.as_deref())?;
    match &insert.source {
        InsertSource::Query(query) => {
            let (plan, columns) = dry_run_query(context, query)?;
            column_list.check_width(plan.columns().len(), "in the query")?;
            Ok(columns)
        }
        InsertSource::Values(rows) => {
            let mut columns = ColumnBindings::new();
            for cell in rows.iter().flatten() {
                if let AssignedValue::Expr(value) = cell {
                    let query = read::select([(**value).clone()], Vec::new(), None);
                    columns.extend(dry_run_query(context, &query)?.1);
                }
            }
            check_widths(insert, &column_list, rows)?;
            Ok(columns)
        }
    }
}

fn check_widths(
    insert: &Insert,
    column_list: &ColumnList,
    rows: &[Vec<AssignedValue>],
) -> Result<()> {
    for (index, row) in rows.iter().enumerate() {
        // MySQL reads `VALUES ()` as a row of defaults.
        if !row.is_empty() || insert.columns.is_some() {
            column_list.check_width(row.len(), format_args!("at row {}", index + 1))?;
        }
    }
    Ok(())
}

fn target_of(context: &StatementContext<'_>, insert: &Insert) -> Result<(Arc<Table>, ColumnList)> {
    let table = context.names().table(&insert.table, None)?.clone();
    let partial = context.variables.enable_unique_key_partial_update;
    let columns = insert.columns.as_deref();
    let mut column_list = ColumnList::new(table.target(), columns, partial, context.now())?;
    // As in Doris, an INSERT that lists every column is an upsert.
    if partial && context.variables.refuses_new_keys && column_list.omits_visible_column() {
        (context.state).require_version(ClusterVersion::V2, REFUSING_NEW_KEYS)?;
        column_list.refuse_new_keys();
    }
    Ok((table, column_list))
}

/// Fails a partial update that wrote a new key, if new keys are refused.
pub async fn check_new_keys(
    context: &StatementContext<'_>,
    column_list: &ColumnList,
) -> Result<()> {
    match column_list.new_key_error() {
        Some(error) if !all_keys_live(context).await? => Err(error),
        _ => Ok(()),
    }
}

/// Whether every key that the statement wrote already exists, as the transaction sees the table.
async fn all_keys_live(context: &StatementContext<'_>) -> Result<bool> {
    for write in context.work.writes.iter() {
        for (tablet, fragment) in write.fragments() {
            let condition = CheckCondition::KeysLive {
                earlier: context.earlier.writes.fragments_in(tablet),
            };
            let is_new_partition = context.state.tablet(tablet).is_none();
            if is_new_partition
                || !check_fragment(context.cluster, &context.state, tablet, fragment, condition)
                    .await?
            {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn add_label(
    context: &mut StatementContext<'_>,
    table: &Table,
    name: &str,
    write: WriteId,
) -> Result<()> {
    let database = table.database;
    if context
        .earlier
        .labels
        .iter()
        .any(|label| label.database == database && label.name == name)
    {
        bail!(
            LabelUsed,
            "Label [{name}] has already been used in this transaction"
        );
    }
    let keep = context.cluster.settings.label_keep;
    context.work.labels.push(WriteLabel {
        database,
        name: name.to_owned(),
        write,
        keep,
    });
    Ok(())
}
