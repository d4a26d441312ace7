//! The table that an UPDATE, DELETE or MERGE changes.

use std::ops::ControlFlow;
use std::sync::Arc;

use chrono::NaiveDateTime;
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
