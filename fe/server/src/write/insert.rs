//! INSERT in all its forms.

use std::sync::Arc;

use freshet_common::backend::{Condition, WriteKind};
use freshet_common::{Error, Result, WriteId, bail};
use freshet_meta::{Label, Table};
use freshet_planner::Plan;
use freshet_syntax::{Insert, InsertSource};
use futures::TryStreamExt;

use super::shape::{Shape, missing_default};
use super::values;
use super::writer::{STATEMENT_TIMEOUT, TableWriter};
use crate::context::Context;
use crate::ddl;
use crate::read::{self, Purpose};

const VALUES_PER_BATCH: usize = 8192;

/// Returns the number of rows supplied.
pub async fn insert(context: &mut Context<'_>, insert: &Insert) -> Result<u64> {
    let table = context.names().table(&insert.table, None)?.clone();
    let partial = context.variables.enable_unique_key_partial_update;
    let shape = Shape::new(&table, insert.columns.as_deref(), partial, context.now())?;
    if let Some(label) = &insert.label {
        freshet_load::check_label(label)?;
        context.state.check_label(table.database, label)?;
    }

    // The query reads the table as it was, so it is resolved before an overwrite replaces anything.
    let before = context.state.clone();
    let plan = match &insert.source {
        InsertSource::Query(query) => Some(read::plan(context, query, Purpose::Write)?),
        InsertSource::Values(_) => None,
    };
    let partitions = insert.partitions.as_deref();
    if insert.overwrite {
        ddl::truncate(context, &table, partitions).await?;
    }
    let after = context.state.clone();
    let mut writer = open_writer(
        context,
        after.table(table.id)?,
        partitions,
        shape.write_kind(),
    )?;
    let mut count = 0;
    if let Some(plan) = &plan {
        count = write_query(&mut writer, &shape, plan).await?;
    } else if let InsertSource::Values(rows) = &insert.source {
        for (index, row) in rows.iter().enumerate() {
            // MySQL reads `VALUES ()` as a row of defaults.
            if !row.is_empty() || insert.columns.is_some() {
                shape.check_width(row.len(), format_args!("at row {}", index + 1))?;
            }
        }
        context.state = before;
        for chunk in rows.chunks(VALUES_PER_BATCH) {
            let columns = values::columns(context, &shape, chunk).await?;
            writer.write(shape.fill(&columns, chunk.len())?).await?;
        }
        context.state = after;
        count = rows.len() as u64;
    }

    let write = writer.id();
    let based_on = shape.needed_by_new_keys().map(|_| context.snapshot.clone());
    writer.finish(&mut context.work, based_on).await?;
    if let Some(column) = shape.needed_by_new_keys()
        && !all_keys_live(context).await?
    {
        let cause = missing_default(column);
        return Err(Error::new(
            cause.kind,
            format!("A partial update cannot add a new key: {cause}"),
        ));
    }
    if let Some(name) = &insert.label {
        add_label(context, &table, name, write)?;
    }
    Ok(count)
}

/// Fills a table that this statement creates.
pub async fn insert_planned(
    context: &mut Context<'_>,
    table: &Arc<Table>,
    plan: &Plan,
) -> Result<u64> {
    let shape = Shape::new(table, None, false, context.now())?;
    let mut writer = open_writer(context, table, None, WriteKind::Rows)?;
    writer.keep_new_partitions_private(context.state.clone());
    let count = write_query(&mut writer, &shape, plan).await?;
    writer.finish(&mut context.work, None).await?;
    Ok(count)
}

pub(super) fn open_writer(
    context: &Context<'_>,
    table: &Arc<Table>,
    partitions: Option<&[String]>,
    kind: WriteKind,
) -> Result<TableWriter> {
    let last_lsn = context.work.last_lsn;
    TableWriter::new(
        context.node,
        &context.snapshot,
        &context.state,
        table,
        partitions,
        kind,
        STATEMENT_TIMEOUT,
        last_lsn,
    )
}

async fn write_query(writer: &mut TableWriter, shape: &Shape, plan: &Plan) -> Result<u64> {
    shape.check_width(plan.columns().len(), "in the query")?;
    let mut batches = plan.execute().await?;
    let mut count = 0;
    while let Some(batch) = batches.try_next().await? {
        writer
            .write(shape.fill(batch.columns(), batch.num_rows())?)
            .await?;
        count += batch.num_rows() as u64;
    }
    Ok(count)
}

/// Whether the statement's write only puts keys that the transaction sees as live.
async fn all_keys_live(context: &Context<'_>) -> Result<bool> {
    let write = context
        .work
        .writes
        .last()
        .expect("the statement has staged its write");
    for tablet in write.shares.keys().copied() {
        let condition = Condition::KeysLive {
            earlier: context.earlier.staged_in(tablet),
        };
        let is_new_partition = context.state.tablet(tablet).is_none();
        if is_new_partition
            || !write
                .check(context.node, &context.state, tablet, condition)
                .await?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

fn add_label(context: &mut Context<'_>, table: &Table, name: &str, write: WriteId) -> Result<()> {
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
    let keep = context.node.settings.label_keep;
    context.work.labels.push(Label {
        database,
        name: name.to_owned(),
        write,
        keep,
    });
    Ok(())
}
