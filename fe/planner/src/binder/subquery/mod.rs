//! Binds subqueries in expressions, and turns each into a join.
//!
//! Binding a subquery gives a column that does not exist yet. When the binder builds the first node
//! that reads that column, it joins the subquery in below that node (`attach`). If the subquery
//! reads the outer row, it is first rewritten not to (`decorrelate`). IN, ANY and ALL are expressed
//! in terms of EXISTS.

mod attach;
mod decorrelate;

use std::collections::{BTreeSet, HashSet};

use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Case, Distinct, Expr, FetchType, LogicalPlan, Operator, lit};
use freshet_functions::call;
use sqlparser::ast::Query;

pub use decorrelate::outer_references;

use crate::binder::Binder;
use crate::binder::expression::compare_rows;
use crate::binder::scope::{BoundRelation, ClauseScope};
use crate::error::Result;
use crate::nodes;
use crate::typed::TypedExpr;

#[derive(Clone)]
pub struct BoundSubquery {
    plan: LogicalPlan,
    usage: SubqueryUsage,
}

#[derive(Clone)]
enum SubqueryUsage {
    /// The query wants the values in the subquery's only row, and these columns will hold them. If
    /// the subquery may have more rows, one more column at the end will hold their number.
    Row(Vec<Column>),
    /// The query asks whether the subquery has a row that meets the condition, which may also read
    /// the outer row.
    Exists(Option<Expr>),
}

/// The columns by which the strict pass recognises the joins that subqueries have become.
#[derive(Default)]
pub struct SubqueryColumns {
    /// The columns that hold the value of a scalar subquery.
    pub values: HashSet<Column>,
    /// The columns that count a scalar subquery's rows.
    pub counts: HashSet<Column>,
    /// The columns that list the outer values for which a correlated subquery is computed.
    pub keys: HashSet<Column>,
}

impl BoundSubquery {
    /// Returns the columns of enclosing queries that the subquery's plan reads.
    pub fn outer_references(&self) -> BTreeSet<Column> {
        outer_references(&self.plan)
    }

    pub fn condition_mut(&mut self) -> Option<&mut Expr> {
        match &mut self.usage {
            SubqueryUsage::Row(_) => None,
            SubqueryUsage::Exists(condition) => condition.as_mut(),
        }
    }

    /// Returns the outer columns that the subquery's condition reads, such as `x` in `x IN (...)`.
    fn operands(&self) -> BTreeSet<Column> {
        let SubqueryUsage::Exists(Some(condition)) = &self.usage else {
            return BTreeSet::new();
        };
        let columns = condition.column_refs().into_iter();
        let outer = columns.filter(|column| !self.plan.schema().has_column(column));
        outer.cloned().collect()
    }
}

impl Binder<'_> {
    /// Binds a scalar or row subquery, and returns the values in its only row.
    pub fn bind_row_subquery(
        &mut self,
        query: &Query,
        scope: &ClauseScope,
    ) -> Result<Vec<TypedExpr>> {
        let BoundRelation { plan, columns } = self.bind_query(query, scope.for_subquery())?;
        let mut results: Vec<_> = columns
            .iter()
            .map(|_| self.fresh_column("subquery"))
            .collect();
        let count = (!has_one_row_at_most(&plan)).then(|| self.fresh_column("rows"));
        let values = columns.iter().zip(&results).map(|(column, result)| {
            let mut value = column.value.read_from(result.clone());
            // Having several rows is an error only for an outer row that needs the value.
            if let Some(count) = &count {
                let is_single = call("single_row", vec![count.clone().into()]);
                let branch = (Box::new(is_single), Box::new(value.expr));
                value.expr = Expr::Case(Case::new(None, vec![branch], None));
            }
            value
        });
        let values = values.collect();
        results.extend(count);
        let usage = SubqueryUsage::Row(results.clone());
        let subquery = BoundSubquery { plan, usage };
        (self.subqueries).extend(results.into_iter().map(|it| (it, subquery.clone())));
        Ok(values)
    }

    pub fn bind_exists(&mut self, query: &Query, scope: &ClauseScope) -> Result<Expr> {
        let rows = self.bind_query(query, scope.for_subquery())?;
        Ok(self
            .register_subquery(rows.plan, SubqueryUsage::Exists(None))
            .into())
    }

    /// Binds `operands operator ANY (query)`. It is true if some comparison is true, otherwise NULL
    /// if some comparison is NULL, and otherwise false.
    pub fn bind_any(
        &mut self,
        operands: Vec<TypedExpr>,
        operator: Operator,
        query: &Query,
        scope: &ClauseScope,
    ) -> Result<Expr> {
        let rows = self.bind_query(query, scope.for_subquery())?;
        let values: Vec<_> = rows.columns.into_iter().map(|item| item.value).collect();
        let is_single = operands.len() == 1;
        let comparison = compare_rows(operands, operator, values)?;
        let unknown = match &comparison {
            // Only whether each of the subquery's values is NULL matters here, so it shrinks to two
            // rows at most.
            Expr::BinaryExpr(sides) if is_single && sides.op == operator => {
                let is_null = self.fresh_column("null");
                let flags = vec![nodes::named(sides.right.clone().is_null(), &is_null)];
                let flags = nodes::distinct(nodes::project(rows.plan.clone(), flags)?);
                let condition = Expr::Column(is_null).or(sides.left.clone().is_null());
                self.register_subquery(flags, SubqueryUsage::Exists(Some(condition)))
            }
            _ => {
                let condition = comparison.clone().is_null();
                self.register_subquery(rows.plan.clone(), SubqueryUsage::Exists(Some(condition)))
            }
        };
        let found = self.register_subquery(rows.plan, SubqueryUsage::Exists(Some(comparison)));
        let null = lit(ScalarValue::Boolean(None));
        Ok(Expr::Column(found).or(Expr::Column(unknown).and(null)))
    }

    /// If `column` is a subquery's result, returns all the outer columns that the result depends
    /// on.
    pub fn subquery_inputs(&self, column: &Column) -> Option<BTreeSet<Column>> {
        let subquery = self.subqueries.get(column)?;
        let mut inputs = subquery.outer_references();
        for operand in subquery.operands() {
            inputs.extend(self.subquery_inputs(&operand).into_iter().flatten());
            inputs.insert(operand);
        }
        Some(inputs)
    }

    fn register_subquery(&mut self, plan: LogicalPlan, usage: SubqueryUsage) -> Column {
        let column = self.fresh_column("subquery");
        let subquery = BoundSubquery { plan, usage };
        self.subqueries.insert(column.clone(), subquery);
        column
    }
}

fn has_one_row_at_most(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::EmptyRelation(_) => true,
        LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
        LogicalPlan::Limit(limit) => {
            matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(0 | 1))))
        }
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Distinct(Distinct::All(_)) => has_one_row_at_most(plan.inputs()[0]),
        _ => false,
    }
}
