//! UPDATE and DELETE. Each is planned as a query whose rows are staged, and commits only if no one
//! else has changed those rows since it read them.
//!
//! No key finds a row of a Duplicate Key table. So an UPDATE there is two writes in one commit: a
//! removal of the old rows, which carries that condition, and an insert of the new ones.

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

/// The LSNs that an UPDATE sets aside for its removal, so that every delete comes before every
/// append although both are staged as the rows arrive. No statement lasts for this many rows.
const REMOVAL_LSNS: i64 = 1 << 40;

/// Returns the number of rows matched.
pub async fn update(context: &mut StatementContext<'_>, update: &Update) -> AttemptResult<u64> {
    let (target, query) = update_query(context, update)?;
    let plan = read::bind(context, &query, QueryPurpose::Write)?.add_to(&mut context.work);
    let (table, shape) = (&target.table, target.whole_rows(context.now())?);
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
        let (values, old) = batch.columns().split_at(shape.width());
        if !update.from.is_empty() {
            matched.add_once(&old[table.schema().key_count..], table, "UPDATE")?;
        }
        writer.write(shape.fill(values, batch.num_rows())?).await?;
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

/// Selects each new row whole. With a join, or in a Duplicate Key table, the old row's address
/// follows.
pub fn update_query(
    context: &StatementContext<'_>,
    update: &Update,
) -> Result<(TargetTable, Box<Query>)> {
    let target = TargetTable::new(context, &update.target)?;
    let schema = target.table.schema();
    let removes = schema.model == KeyModel::Duplicate;
    if removes {
        // Before that version a removal leaves no record, so streams would get only the new rows.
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
            Some(with_row(&target, condition)),
        ),
        false => read::select(values, target.joined_with(&update.from), condition),
    };
    Ok((target, limited(context, query, &update.limit)?))
}

/// Rules out the rows that an outer join gives where it finds none of the target.
fn with_row(target: &TargetTable, condition: Option<Expr>) -> Expr {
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

/// Selects each row's address.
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
    Ok((target, limited(context, query, &delete.limit)?))
}

async fn remove(remover: &mut CatalogWriter, addresses: &[ArrayRef]) -> Result<()> {
    let (tablets, rows) = addresses.split_last().expect("the tablet is selected");
    remover.remove(rows.to_vec(), tablets.as_primitive()).await
}

fn limited(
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

/// A job's text may be run by a frontend that has not been upgraded, and could not parse this.
fn require_upgraded(context: &StatementContext<'_>, syntax: &str) -> Result<()> {
    context.state.require_version(ClusterVersion::V2, syntax)
}
