//! Subqueries in expressions.
//!
//! Binding one gives a column that does not exist yet. The step that first reads that column joins
//! the subquery in beneath itself (`attach`), making it independent of the outer row if it has to
//! (`decorrelate`). IN, ANY and ALL are written in terms of EXISTS.

mod attach;
mod decorrelate;

use std::collections::BTreeSet;

use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, lit};
use sqlparser::ast::Query;

pub use attach::MARK;

use crate::binder::Binder;
use crate::error::{Result, wrong_operand_count};
use crate::expression::compare_rows;
use crate::nodes;
use crate::scope::Scope;
use crate::typed::Typed;

#[derive(Clone)]
pub struct Subquery {
    plan: LogicalPlan,
    usage: Usage,
}

#[derive(Clone)]
enum Usage {
    /// The value in its only column and only row.
    Value,
    /// Whether it has a row that meets the condition, which also reads the outer row.
    Exists(Option<Expr>),
}

impl Subquery {
    /// The columns of enclosing queries that its plan reads.
    pub fn outer_references(&self) -> BTreeSet<Column> {
        decorrelate::outer_references(&self.plan)
    }

    pub fn condition_mut(&mut self) -> Option<&mut Expr> {
        match &mut self.usage {
            Usage::Value => None,
            Usage::Exists(condition) => condition.as_mut(),
        }
    }

    /// The columns of the outer row that its condition reads.
    fn operands(&self) -> BTreeSet<Column> {
        let Usage::Exists(Some(condition)) = &self.usage else {
            return BTreeSet::new();
        };
        let columns = condition.column_refs().into_iter();
        let outer = columns.filter(|column| !self.plan.schema().has_column(column));
        outer.cloned().collect()
    }
}

impl Binder<'_> {
    pub fn scalar_subquery(&mut self, query: &Query, scope: &Scope) -> Result<Typed> {
        let rows = self.query(query, scope.for_subquery())?;
        let [only] = rows.columns.as_slice() else {
            return wrong_operand_count(1);
        };
        Ok(only.value.read_from(self.defer(rows.plan, Usage::Value)))
    }

    pub fn exists(&mut self, query: &Query, scope: &Scope) -> Result<Expr> {
        let rows = self.query(query, scope.for_subquery())?;
        Ok(self.defer(rows.plan, Usage::Exists(None)).into())
    }

    /// `operands operator ANY (query)`: true if some comparison is, or else NULL if some is NULL.
    pub fn any(
        &mut self,
        operands: Vec<Typed>,
        operator: Operator,
        query: &Query,
        scope: &Scope,
    ) -> Result<Expr> {
        let rows = self.query(query, scope.for_subquery())?;
        let values: Vec<_> = rows.columns.into_iter().map(|item| item.value).collect();
        let is_single = operands.len() == 1;
        let comparison = compare_rows(operands, operator, values)?;
        let unknown = match &comparison {
            // All that matters of the subquery's rows is which are NULL, and that leaves two at most.
            Expr::BinaryExpr(sides) if is_single && sides.op == operator => {
                let is_null = self.fresh("null");
                let flags = vec![nodes::named(sides.right.clone().is_null(), &is_null)];
                let flags = nodes::distinct(nodes::project(rows.plan.clone(), flags)?);
                let condition = Expr::Column(is_null).or(sides.left.clone().is_null());
                self.defer(flags, Usage::Exists(Some(condition)))
            }
            _ => {
                let condition = comparison.clone().is_null();
                self.defer(rows.plan.clone(), Usage::Exists(Some(condition)))
            }
        };
        let found = self.defer(rows.plan, Usage::Exists(Some(comparison)));
        let null = lit(ScalarValue::Boolean(None));
        Ok(Expr::Column(found).or(Expr::Column(unknown).and(null)))
    }

    /// If a subquery gives this column, all the columns that it depends on.
    pub fn subquery_inputs(&self, column: &Column) -> Option<BTreeSet<Column>> {
        let subquery = self.subqueries.get(column)?;
        let mut inputs = subquery.outer_references();
        for operand in subquery.operands() {
            inputs.extend(self.subquery_inputs(&operand).into_iter().flatten());
            inputs.insert(operand);
        }
        Some(inputs)
    }

    fn defer(&mut self, plan: LogicalPlan, usage: Usage) -> Column {
        let column = self.fresh("subquery");
        let subquery = Subquery { plan, usage };
        self.subqueries.insert(column.clone(), subquery);
        column
    }
}
