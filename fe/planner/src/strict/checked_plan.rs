//! A plan with the deferred errors of its rows, and the nodes that store and raise those errors.

use std::collections::HashMap;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use freshet_functions::deferred;
use itertools::Itertools;

use super::{ColumnErrors, ErrorDeriver, StrictPass};
use crate::error::Result;
use crate::nodes;

/// A rewritten plan with its deferred errors, each an expression over the plan's columns.
pub struct CheckedPlan {
    pub plan: LogicalPlan,
    pub columns: ColumnErrors,
    /// Is not NULL for a row whose very presence depends on a lossy conversion.
    pub row_error: Option<Expr>,
}

impl CheckedPlan {
    pub fn new(plan: LogicalPlan) -> Self {
        Self {
            plan,
            columns: ColumnErrors::new(),
            row_error: None,
        }
    }

    pub fn errors(&self) -> ErrorDeriver<'_> {
        ErrorDeriver::new(self.plan.schema(), &self.columns)
    }
}

impl StrictPass<'_> {
    /// Projects `items`, and stores each error in a column of its own. The column errors of `input`
    /// must already be those of the items.
    pub(super) fn project_with_errors(
        &mut self,
        mut input: CheckedPlan,
        mut items: Vec<Expr>,
    ) -> Result<CheckedPlan> {
        let mut stored = HashMap::new();
        let columns = input.columns.iter_mut();
        let columns = columns.sorted_by_key(|(column, _)| *column);
        for error in columns.map(|(_, error)| error).chain(&mut input.row_error) {
            let column = stored.entry(error.clone()).or_insert_with(|| {
                let column = self.column_names.fresh("error");
                items.push(nodes::named(error.clone(), &column));
                column
            });
            *error = Expr::Column(column.clone());
        }
        Ok(CheckedPlan {
            plan: nodes::project(input.plan, items)?,
            ..input
        })
    }

    /// Adds a filter that fails on the first row that has a row error, or an error in one of
    /// `values`. The optimizer can still move other conditions below this filter, but cannot move
    /// it down.
    pub(super) fn raise_errors(
        &mut self,
        mut input: CheckedPlan,
        values: &[Expr],
    ) -> Result<CheckedPlan> {
        let values = input.errors().of_all(values)?;
        if let Some(error) = deferred::first(input.row_error.take().into_iter().chain(values)) {
            let column = self.column_names.fresh("error");
            let pinned = vec![nodes::named(deferred::pin(error), &column)];
            let raise = deferred::raise(lit(true), column.into(), Vec::new());
            input.plan = nodes::filter(nodes::extend(input.plan, pinned)?, vec![raise])?;
        }
        Ok(input)
    }

    /// Computes each `RAND()` in `values` into a column, if the value can have an error. A value
    /// and its error are separate expressions, and must both see the same random number.
    pub(super) fn fix_random_values(
        &mut self,
        mut input: CheckedPlan,
        values: &mut [Expr],
    ) -> Result<CheckedPlan> {
        let mut fixed = Vec::new();
        for value in values {
            if !value.is_volatile() || input.errors().of(value)?.is_none() {
                continue;
            }
            let replaced = std::mem::take(value).transform_up(|part| match &part {
                Expr::ScalarFunction(call) if call.args.is_empty() && part.is_volatile_node() => {
                    let column = self.column_names.fresh("random");
                    fixed.push(nodes::named(part, &column));
                    Ok(Transformed::yes(column.into()))
                }
                _ => Ok(Transformed::no(part)),
            });
            *value = replaced?.data;
        }
        input.plan = nodes::extend(input.plan, fixed)?;
        Ok(input)
    }
}
