//! The table that an UPDATE, DELETE or MERGE changes, and the rows of it that a join has matched.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int8Array, RecordBatch, new_null_array};
use arrow::datatypes::Int64Type;
use chrono::NaiveDateTime;
use freshet_api::backend::RowAction;
use freshet_client::write::{ColumnList, FullRows};
use freshet_env::memory;
use freshet_meta::Table;
use freshet_syntax::{AssignedValue, Assignment, ReadMode, TableSource, TargetClause};
use freshet_types::schema::{Column, KeyModel, column_position, default_text};
use freshet_types::{Result, bail};
use sqlparser::ast::{Expr, Ident, TableAlias, TableFactor, TableWithJoins, visit_expressions};

use crate::catalog::{ROW_LSN, ROW_TABLET, ROW_TSO};
use crate::context::StatementContext;

/// The table that a statement changes, as its query names it.
pub struct TargetTable {
    pub table: Arc<Table>,
    pub factor: TableFactor,
    qualifier: Ident,
}

impl TargetTable {
    pub fn new(context: &StatementContext<'_>, target: &TargetClause) -> Result<Self> {
        let table = context.names().table(&target.table, None)?.clone();
        let qualifier = Ident::with_quote('`', target.alias.as_ref().unwrap_or(&target.table.name));
        let alias = target.alias.as_ref().map(|_| TableAlias {
            explicit: true,
            name: qualifier.clone(),
            columns: Vec::new(),
            at: None,
        });
        let source = TableSource::Table {
            name: target.table.clone(),
            read: ReadMode::Present,
            partitions: target.partitions.clone(),
            tablets: None,
        };
        Ok(Self {
            table,
            factor: source.into_factor(alias),
            qualifier,
        })
    }

    pub fn keyed(
        context: &StatementContext<'_>,
        target: &TargetClause,
        verb: &str,
    ) -> Result<Self> {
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

    /// The TSO and LSN that a stored row was written with, which together identify it.
    pub fn identity(&self) -> [Expr; 2] {
        [self.column(ROW_TSO), self.column(ROW_LSN)]
    }

    /// The expressions that locate a stored row: its keys, its identity and its tablet.
    pub fn address(&self) -> Vec<Expr> {
        let keys = self.table.schema().keys().iter();
        keys.map(|key| self.column(&key.name))
            .chain(self.identity())
            .chain([self.column(ROW_TABLET)])
            .collect()
    }

    /// The target goes last, so that a hash join builds on the other side, which is usually small.
    pub fn joined_with(&self, others: &[TableWithJoins]) -> Vec<TableWithJoins> {
        let target = TableWithJoins {
            relation: self.factor.clone(),
            joins: Vec::new(),
        };
        others.iter().cloned().chain([target]).collect()
    }

    /// The list of all columns of the table, hidden ones included.
    pub fn whole_rows(&self, now: NaiveDateTime) -> Result<ColumnList> {
        let names: Vec<_> = self
            .table
            .schema()
            .columns
            .iter()
            .map(|column| column.name.clone())
            .collect();
        ColumnList::new(self.table.target(), Some(&names), false, now)
    }

    /// Returns the new value of each column of the table, or `None` where it is not assigned.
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
            if schema.model == KeyModel::Unique && position < schema.key_count {
                bail!(
                    Unsupported,
                    "Updating key column '{name}' is not supported; delete the row and insert it again"
                );
            }
            let value = expression(value, default_text(&schema.columns[position], now));
            // If a column is assigned twice, the last value wins. That value may not read the
            // column, because MySQL would give it the earlier assignment and we would give it the
            // stored value.
            if values[position].is_some() && mentions(&value, &schema.columns[position]) {
                bail!(
                    DuplicateColumn,
                    "Column '{name}' specified twice, with a later value that reads it"
                );
            }
            values[position] = Some(value);
        }
        Ok(values)
    }

    /// Builds rows that delete the keys in a batch. The key columns start at `first_key`.
    pub fn deletions(&self, batch: &RecordBatch, first_key: usize) -> FullRows {
        let (schema, count) = (self.table.schema(), batch.num_rows());
        let keys = batch.columns()[first_key..][..schema.key_count]
            .iter()
            .cloned();
        let nulls = |column: &Column| new_null_array(&column.column_type.arrow(), count);
        FullRows {
            columns: keys.chain(schema.values().iter().map(nulls)).collect(),
            actions: Int8Array::from_value(RowAction::Delete as i8, count),
        }
    }
}

/// Converts an assigned value to an expression. `default` is what `DEFAULT` stands for.
pub fn expression(cell: &AssignedValue, default: Option<String>) -> Expr {
    let cell = match cell {
        AssignedValue::Default => default.map_or(AssignedValue::Null, AssignedValue::Text),
        other => other.clone(),
    };
    cell.into_expr().expect("only DEFAULT has no expression")
}

fn mentions(value: &Expr, column: &Column) -> bool {
    let search = visit_expressions(value, |part| {
        let name = match part {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(path) => path.last(),
            _ => None,
        };
        match name.is_some_and(|name| column.is_named(&name.value)) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    });
    search.is_break()
}

/// The target rows that a join has matched so far.
#[derive(Default)]
pub struct MatchedRows(HashSet<(i64, i64)>);

impl MatchedRows {
    /// Adds rows, and returns for each whether this is its first match. The first two arrays of
    /// `identity` are their TSOs and LSNs.
    pub fn add(&mut self, identity: &[ArrayRef]) -> Result<BooleanArray> {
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
