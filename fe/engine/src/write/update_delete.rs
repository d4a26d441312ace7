//! UPDATE and DELETE. Each is planned as a query whose rows are staged, and commits only if no one
//! else has changed those rows since it read them.
//!
//! A key does not identify a row of a Duplicate Key table. So an UPDATE there is two writes in one
//! commit: a removal of the old rows, which is checked for conflicts, and an insert of the new.

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::filter_record_batch;
use freshet_api::backend::WriteKind;
use freshet_syntax::{Delete, RowLimit, Update};
use freshet_types::schema::KeyModel;
use freshet_types::{ClusterVersion, Result};
use futures::TryStreamExt;
use sqlparser::ast::{BinaryOperator, Expr, LimitClause, OrderBy, OrderByKind, Query, Value};

use super::target::{MatchedRows, TargetTable};
use super::writer::{CatalogPlacement, CatalogWriter, finish_write, open_writer};
use crate::catalog::ROW_LSN;
use crate::context::StatementContext;
use crate::read;
use crate::read::{AttemptResult, QueryPurpose};

/// How many LSNs an UPDATE reserves for its removal, so that every delete comes before every append
/// although both are staged as the rows arrive. No statement can reach this many rows.
const REMOVAL_LSNS: i64 = 1 << 40;

/// Returns the number of rows matched.
pub async fn update(context: &mut StatementContext<'_>, update: &Update) -> AttemptResult<u64> {
    let (target, query) = update_query(context, update)?;
    let plan = read::bind(context, &query, QueryPurpose::Write)?.add_to(&mut context.work);
    let (table, column_list) = (&target.table, target.whole_rows(context.now())?);
    let mut remover = match table.schema().model {
        KeyModel::Unique => None,
        KeyModel::Duplicate => Some(open_writer(context, table, WriteKind::Removal)?),
    };
    let mut writer = CatalogPlacement::of(context, table).open(
        update.target.partitions.as_deref(),
        WriteKind::Rows,
        context.cluster.settings.limits.transaction_timeout,
        context.work.last_lsn + remover.as_ref().map_or(0, |_| REMOVAL_LSNS),
    )?;
    let mut matched = MatchedRows::default();
    let mut count = 0;
    let mut batches = plan.execute().await?;
    while let Some(batch) = batches.try_next().await? {
        let (values, old) = batch.columns().split_at(column_list.width());
        if !update.from.is_empty() {
            matched.add_once(&old[table.schema().key_count..], table, "UPDATE")?;
        }
        writer
            .write(column_list.fill(values, batch.num_rows())?)
            .await?;
        if let Some(remover) = &mut remover {
            remove(remover, old).await?;
        }
        count += batch.num_rows() as u64;
    }
    let mut based_on = Some(context.snapshot.clone());
    if let Some(remover) = remover {
        finish_write(remover, &mut context.work, based_on.take()).await?;
    }
    finish_write(writer, &mut context.work, based_on).await?;
    Ok(count)
}

/// Builds the query behind an UPDATE, which selects every column of each new row. With a join, or
/// in a Duplicate Key table, the old row's address follows.
pub fn update_query(
    context: &StatementContext<'_>,
    update: &Update,
) -> Result<(TargetTable, Box<Query>)> {
    let target = TargetTable::new(context, &update.target)?;
    let schema = target.table.schema();
    let removes = schema.model == KeyModel::Duplicate;
    if removes {
        // Before cluster version 2, removing a row leaves no record, so streams would get only the
        // new rows.
        (context.state).require_version(ClusterVersion::V2, "UPDATE on a Duplicate Key table")?;
    }
    if update.is_target_joined {
        require_upgraded(context, "A join before SET")?;
    }
    let assigned = target.assigned(&update.assignments, context.now())?;
    let columns = schema.columns.iter().zip(assigned);
    let mut values: Vec<_> = columns
        .map(|(column, new)| new.unwrap_or_else(|| target.column(&column.name)))
        .collect();
    if removes || !update.from.is_empty() {
        values.extend(target.address());
    }
    let condition = update.condition.clone();
    let query = match update.is_target_joined {
        true => read::select(
            values,
            update.from.clone(),
            Some(require_target_row(&target, condition)),
        ),
        false => read::select(values, target.joined_with(&update.from), condition),
    };
    Ok((target, with_order_and_limit(context, query, &update.limit)?))
}

/// Extends the condition to skip the rows of an outer join that matched no target row.
fn require_target_row(target: &TargetTable, condition: Option<Expr>) -> Expr {
    let exists = Expr::IsNotNull(Box::new(target.column(ROW_LSN)));
    condition
        .into_iter()
        .fold(exists, |exists, condition| Expr::BinaryOp {
            left: Box::new(exists),
            op: BinaryOperator::And,
            right: Box::new(Expr::Nested(Box::new(condition))),
        })
}

/// Returns the number of rows deleted.
pub async fn delete(context: &mut StatementContext<'_>, delete: &Delete) -> AttemptResult<u64> {
    let (target, query) = delete_query(context, delete)?;
    let plan = read::bind(context, &query, QueryPurpose::Write)?.add_to(&mut context.work);
    let schema = target.table.schema();
    let kind = match schema.model {
        KeyModel::Unique => WriteKind::Rows,
        KeyModel::Duplicate => WriteKind::Removal,
    };
    let mut writer = open_writer(context, &target.table, kind)?;
    let mut matched = MatchedRows::default();
    let mut count = 0;
    let mut batches = plan.execute().await?;
    while let Some(mut batch) = batches.try_next().await? {
        if !delete.using.is_empty() {
            batch =
                filter_record_batch(&batch, &matched.add(&batch.columns()[schema.key_count..])?)?;
        }
        match schema.model {
            KeyModel::Unique => writer.write(target.deletions(&batch, 0)).await?,
            KeyModel::Duplicate => remove(&mut writer, batch.columns()).await?,
        }
        count += batch.num_rows() as u64;
    }
    finish_write(writer, &mut context.work, Some(context.snapshot.clone())).await?;
    Ok(count)
}

/// Builds the query behind a DELETE, which selects the address of each row to delete.
pub fn delete_query(
    context: &StatementContext<'_>,
    delete: &Delete,
) -> Result<(TargetTable, Box<Query>)> {
    let target = TargetTable::new(context, &delete.target)?;
    let query = read::select(
        target.address(),
        target.joined_with(&delete.using),
        delete.condition.clone(),
    );
    Ok((target, with_order_and_limit(context, query, &delete.limit)?))
}

async fn remove(remover: &mut CatalogWriter, addresses: &[ArrayRef]) -> Result<()> {
    let (tablets, rows) = addresses.split_last().expect("the tablet is selected");
    remover.remove(rows.to_vec(), tablets.as_primitive()).await
}

fn with_order_and_limit(
    context: &StatementContext<'_>,
    mut query: Box<Query>,
    limit: &RowLimit,
) -> Result<Box<Query>> {
    if *limit != RowLimit::default() {
        require_upgraded(context, "ORDER BY or LIMIT in a write")?;
    }
    query.order_by = (!limit.order.is_empty()).then(|| OrderBy {
        kind: OrderByKind::Expressions(limit.order.clone()),
        interpolate: None,
    });
    query.limit_clause = limit.count.map(|count| LimitClause::LimitOffset {
        limit: Some(Expr::value(Value::Number(count.to_string(), false))),
        offset: None,
        limit_by: Vec::new(),
    });
    Ok(query)
}

/// Refuses new syntax until the cluster is upgraded, because a job's body may be run by an older
/// frontend that cannot parse it.
fn require_upgraded(context: &StatementContext<'_>, syntax: &str) -> Result<()> {
    context.state.require_version(ClusterVersion::V2, syntax)
}
