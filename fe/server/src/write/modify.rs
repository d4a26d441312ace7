//! UPDATE and DELETE. Each is planned as a query whose rows are staged, and commits only if no one
//! else has changed those rows since it read them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int8Array, RecordBatch, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use chrono::NaiveDateTime;
use freshet_common::backend::{Action, WriteKind};
use freshet_common::schema::{Column, KeyModel};
use freshet_common::write::{Rows, Shape, default_text};
use freshet_common::{Result, bail, memory};
use freshet_meta::Table;
use freshet_syntax::{Assignment, Cell, Delete, Read, Source, Target, Update};
use futures::TryStreamExt;
use sqlparser::ast::{Expr, Ident, Query, TableAlias, TableFactor, TableWithJoins};

use super::writer::{finish, open_writer};
use crate::context::Context;
use crate::names::{ROW_LSN, ROW_TABLET, ROW_TSO, column_position};
use crate::read::{self, Purpose};

/// Returns the number of rows matched.
pub async fn update(context: &mut Context<'_>, update: &Update) -> Result<u64> {
    let (target, query) = update_query(context, update)?;
    let plan = read::plan(context, &query, Purpose::Write)?;
    let shape = target.whole_rows(context.now())?;
    let mut writer = open_writer(context, &target.table, WriteKind::Rows)?;
    let mut matched = Matched::default();
    let mut count = 0;
    let mut batches = plan.execute().await?;
    while let Some(batch) = batches.try_next().await? {
        let (values, identity) = batch.columns().split_at(shape.width());
        if !identity.is_empty() {
            matched.add_once(identity, &target.table, "UPDATE")?;
        }
        writer.write(shape.fill(values, batch.num_rows())?).await?;
        count += batch.num_rows() as u64;
    }
    finish(writer, &mut context.work, Some(context.snapshot.clone())).await?;
    Ok(count)
}

/// Selects each new row whole. With a join, the old row's identity follows.
pub fn update_query(context: &Context<'_>, update: &Update) -> Result<(TargetTable, Box<Query>)> {
    let target = TargetTable::keyed(context, &update.target, "UPDATE")?;
    let assigned = target.assigned(&update.assignments, context.now())?;
    let columns = target.table.schema().columns.iter().zip(assigned);
    let mut values: Vec<_> = columns
        .map(|(column, new)| new.unwrap_or_else(|| target.column(&column.name)))
        .collect();
    if !update.from.is_empty() {
        values.extend(target.identity());
    }
    let query = read::select(
        values,
        target.joined_with(&update.from),
        update.condition.clone(),
    );
    Ok((target, query))
}

/// Returns the number of rows deleted.
pub async fn delete(context: &mut Context<'_>, delete: &Delete) -> Result<u64> {
    let (target, query) = delete_query(context, delete)?;
    let plan = read::plan(context, &query, Purpose::Write)?;
    let schema = target.table.schema();
    let kind = match schema.model {
        KeyModel::Unique => WriteKind::Rows,
        KeyModel::Duplicate => WriteKind::Removal,
    };
    let mut writer = open_writer(context, &target.table, kind)?;
    let mut matched = Matched::default();
    let mut count = 0;
    let mut batches = plan.execute().await?;
    while let Some(mut batch) = batches.try_next().await? {
        if !delete.using.is_empty() {
            batch =
                filter_record_batch(&batch, &matched.add(&batch.columns()[schema.key_count..])?)?;
        }
        match schema.model {
            KeyModel::Unique => writer.write(target.deletions(&batch, 0)).await?,
            KeyModel::Duplicate => {
                let (tablets, rows) = batch
                    .columns()
                    .split_last()
                    .expect("the tablet is selected");
                writer.remove(rows.to_vec(), tablets.as_primitive()).await?;
            }
        }
        count += batch.num_rows() as u64;
    }
    finish(writer, &mut context.work, Some(context.snapshot.clone())).await?;
    Ok(count)
}

/// Selects each row's keys, identity and tablet.
pub fn delete_query(context: &Context<'_>, delete: &Delete) -> Result<(TargetTable, Box<Query>)> {
    let target = TargetTable::new(context, &delete.target)?;
    let keys = target
        .table
        .schema()
        .keys()
        .iter()
        .map(|key| target.column(&key.name));
    let values = keys
        .chain(target.identity())
        .chain([target.column(ROW_TABLET)]);
    let query = read::select(
        values,
        target.joined_with(&delete.using),
        delete.condition.clone(),
    );
    Ok((target, query))
}

/// The table that a statement changes, as its query names it.
pub struct TargetTable {
    pub table: Arc<Table>,
    pub factor: TableFactor,
    qualifier: Ident,
}

impl TargetTable {
    fn new(context: &Context<'_>, target: &Target) -> Result<Self> {
        let table = context.names().table(&target.table, None)?.clone();
        let qualifier = Ident::with_quote('`', target.alias.as_ref().unwrap_or(&target.table.name));
        let alias = target.alias.as_ref().map(|_| TableAlias {
            explicit: true,
            name: qualifier.clone(),
            columns: Vec::new(),
            at: None,
        });
        let source = Source::Table {
            name: target.table.clone(),
            read: Read::Present,
            partitions: target.partitions.clone(),
            tablets: None,
        };
        Ok(Self {
            table,
            factor: source.into_factor(alias),
            qualifier,
        })
    }

    pub fn keyed(context: &Context<'_>, target: &Target, verb: &str) -> Result<Self> {
        let target = Self::new(context, target)?;
        if target.table.schema().model != KeyModel::Unique {
            bail!(
                Unsupported,
                "{verb} is not supported on Duplicate Key table '{}'; it needs a Unique Key table",
                target.table.name
            );
        }
        Ok(target)
    }

    pub fn column(&self, name: &str) -> Expr {
        Expr::CompoundIdentifier(vec![self.qualifier.clone(), Ident::with_quote('`', name)])
    }

    pub fn identity(&self) -> [Expr; 2] {
        [self.column(ROW_TSO), self.column(ROW_LSN)]
    }

    /// The target goes last, so that a hash join builds on the other side, which is usually small.
    fn joined_with(&self, others: &[TableWithJoins]) -> Vec<TableWithJoins> {
        let target = TableWithJoins {
            relation: self.factor.clone(),
            joins: Vec::new(),
        };
        others.iter().cloned().chain([target]).collect()
    }

    /// The shape of rows that have every column, hidden ones too.
    pub fn whole_rows(&self, now: NaiveDateTime) -> Result<Shape> {
        let names: Vec<_> = self
            .table
            .schema()
            .columns
            .iter()
            .map(|column| column.name.clone())
            .collect();
        Shape::new(self.table.target(), Some(&names), false, now)
    }

    /// The new value of each column of the table that is assigned one.
    pub fn assigned(
        &self,
        assignments: &[Assignment],
        now: NaiveDateTime,
    ) -> Result<Vec<Option<Expr>>> {
        let schema = self.table.schema();
        let mut values = vec![None; schema.columns.len()];
        for Assignment {
            column: name,
            value,
        } in assignments
        {
            let position = column_position(schema, name, &self.table.name)?;
            if position < schema.key_count {
                bail!(
                    Unsupported,
                    "Updating key column '{name}' is not supported; delete the row and insert it again"
                );
            }
            let value = expression(value, default_text(&schema.columns[position], now));
            if values[position].replace(value).is_some() {
                bail!(DuplicateColumn, "Column '{name}' specified twice");
            }
        }
        Ok(values)
    }

    /// Rows that delete the keys which start at column `first_key` of a batch.
    pub fn deletions(&self, batch: &RecordBatch, first_key: usize) -> Rows {
        let (schema, count) = (self.table.schema(), batch.num_rows());
        let keys = batch.columns()[first_key..][..schema.key_count]
            .iter()
            .cloned();
        let nulls = |column: &Column| new_null_array(&column.column_type.arrow(), count);
        Rows {
            columns: keys.chain(schema.values().iter().map(nulls)).collect(),
            actions: Int8Array::from_value(Action::Delete as i8, count),
        }
    }
}

/// A cell as an expression, given what `DEFAULT` stands for.
pub fn expression(cell: &Cell, default: Option<String>) -> Expr {
    let cell = match cell {
        Cell::Default => default.map_or(Cell::Null, Cell::Text),
        other => other.clone(),
    };
    cell.into_expr().expect("only DEFAULT has no expression")
}

/// The target rows that a join has matched so far.
#[derive(Default)]
pub struct Matched(HashSet<(i64, i64)>);

impl Matched {
    /// Tells which rows are new. `identity` starts with their TSOs and LSNs.
    fn add(&mut self, identity: &[ArrayRef]) -> Result<BooleanArray> {
        let [tsos, lsns] = [0, 1].map(|index| identity[index].as_primitive::<Int64Type>().values());
        let wanted = self.0.len() + tsos.len();
        if wanted > self.0.capacity() {
            // A hash table doubles, and keeps some of its slots free.
            memory::check(0, 3 * wanted * size_of::<(i64, i64)>())?;
        }
        let rows = tsos.iter().zip(lsns);
        Ok(rows.map(|(tso, lsn)| self.0.insert((*tso, *lsn))).collect())
    }

    pub fn add_once(&mut self, identity: &[ArrayRef], table: &Table, verb: &str) -> Result<()> {
        if self.add(identity)?.false_count() > 0 {
            bail!(
                Invalid,
                "{verb} matches a row of table '{}' with more than one source row",
                table.name
            );
        }
        Ok(())
    }
}
