//! Joining a subquery to the rows that need its result.

use std::collections::BTreeSet;

use datafusion::common::{Column, JoinType, ScalarValue};
use datafusion::functions_aggregate::expr_fn::{count, max};
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, lit};
use freshet_types::bail;

use super::decorrelate::OuterRows;
use super::{BoundSubquery, SubqueryUsage};
use crate::binder::Binder;
use crate::column_names::label;
use crate::error::Result;
use crate::nodes::{self, MARK};

/// A subquery that no longer reads the outer row, and how to match its rows with the outer ones.
struct DecorrelatedSubquery {
    plan: LogicalPlan,
    conditions: Vec<Expr>,
    /// The columns of the join that answer the subquery.
    results: Vec<Column>,
}

impl Binder<'_> {
    /// Adds the columns that these expressions expect from subqueries.
    pub fn join_subqueries<'e>(
        &mut self,
        plan: LogicalPlan,
        readers: impl IntoIterator<Item = &'e Expr>,
    ) -> Result<LogicalPlan> {
        let columns = readers.into_iter().flat_map(Expr::column_refs);
        let missing = columns.filter(|column| !plan.schema().has_column(column));
        let missing: BTreeSet<_> = missing.cloned().collect();
        if missing.is_empty() {
            return Ok(plan);
        }
        let outer = plan.clone();
        self.nested(missing.len(), |binder| {
            binder.join_missing_columns(plan, missing, &outer)
        })
    }

    /// Keeps the rows for which a condition is true. A part of it that only asks whether a subquery
    /// has a match becomes a semi or anti join, which hashes the subquery.
    pub fn filter(&mut self, plan: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
        let mut parts = Vec::new();
        split(condition, true, &mut parts);
        let (mut plain, mut tests, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for (part, wanted) in parts {
            let is_known = |column: &&Column| plan.schema().has_column(column);
            let subquery = part.try_as_col().and_then(|one| self.subqueries.get(one));
            let list = match subquery {
                _ if part.column_refs().iter().all(is_known) => &mut plain,
                Some(subquery) if matches!(subquery.usage, SubqueryUsage::Exists(_)) => {
                    tests.push((subquery.clone(), wanted));
                    continue;
                }
                _ => &mut others,
            };
            list.push(if wanted { part } else { !part });
        }
        plain.retain(|part| *part != lit(true));
        let mut plan = nodes::filter(plan, plain)?;
        let outer = plan.clone();
        self.nested(tests.len(), |binder| {
            for (subquery, wanted) in tests {
                let kind = match wanted {
                    true => JoinType::RightSemi,
                    false => JoinType::RightAnti,
                };
                plan = binder.join_missing_columns(plan, subquery.operands(), &outer)?;
                let inner = binder.decorrelate(subquery, &outer)?;
                plan = nodes::join(inner.plan, plan, kind, inner.conditions)?;
            }
            nodes::filter(binder.join_subqueries(plan, &others)?, others)
        })
    }

    /// `outer` is `plan` before any of these joins, which is cheaper to read a second time.
    fn join_missing_columns(
        &mut self,
        mut plan: LogicalPlan,
        columns: BTreeSet<Column>,
        outer: &LogicalPlan,
    ) -> Result<LogicalPlan> {
        for column in columns {
            if plan.schema().has_column(&column) {
                continue;
            }
            let Some(subquery) = self.subqueries.get(&column).cloned() else {
                let name = label(&column).to_uppercase();
                bail!(
                    MisplacedAggregate,
                    "Invalid use of group or window function {name}"
                );
            };
            plan = self.join_missing_columns(plan, subquery.operands(), outer)?;
            let mut kept = nodes::columns(&plan);
            let (kind, columns) = match &subquery.usage {
                SubqueryUsage::Exists(_) => (JoinType::LeftMark, vec![column]),
                SubqueryUsage::Row(columns) => (JoinType::Left, columns.clone()),
            };
            let inner = self.decorrelate(subquery, outer)?;
            let results = inner.results.into_iter().zip(&columns);
            kept.extend(results.map(|(result, column)| nodes::named(result.into(), column)));
            plan = nodes::project(nodes::join(plan, inner.plan, kind, inner.conditions)?, kept)?;
        }
        Ok(plan)
    }

    fn decorrelate(
        &mut self,
        subquery: BoundSubquery,
        outer: &LogicalPlan,
    ) -> Result<DecorrelatedSubquery> {
        let outer = OuterRows::new(outer, &subquery.plan);
        if let SubqueryUsage::Exists(condition) = subquery.usage {
            let (plan, mut conditions) = match outer.pull_up_filters(&subquery.plan)? {
                Some(pulled) => pulled,
                None => {
                    let (plan, keys) = self.for_all_outer_values(&subquery.plan, &outer)?;
                    (plan, nodes::same_values(&outer.columns(), &keys))
                }
            };
            conditions.extend(condition);
            return Ok(DecorrelatedSubquery {
                plan,
                conditions,
                results: vec![Column::new_unqualified(MARK)],
            });
        }
        let (mut plan, keys) = self.for_all_outer_values(&subquery.plan, &outer)?;
        let mut results = subquery.plan.schema().columns();
        self.subquery_columns.values.extend(results.clone());
        if matches!(&subquery.usage, SubqueryUsage::Row(columns) if columns.len() > results.len()) {
            let rows = self.fresh_column("rows");
            self.subquery_columns.counts.insert(rows.clone());
            let values = results
                .iter()
                .map(|it| nodes::named(max(it.clone().into()), it));
            let calls = values
                .chain([nodes::named(count(lit(1_i64)), &rows)])
                .collect();
            plan = nodes::aggregate(plan, keys.clone(), calls)?;
            results.push(rows);
        }
        Ok(DecorrelatedSubquery {
            plan,
            conditions: nodes::same_values(&outer.columns(), &keys),
            results,
        })
    }
}

/// Breaks up the demand that a condition be true, or be false, into such demands on its parts.
fn split(condition: Expr, wanted: bool, parts: &mut Vec<(Expr, bool)>) {
    let (both, either) = match wanted {
        true => (Operator::And, Operator::Or),
        false => (Operator::Or, Operator::And),
    };
    match condition {
        Expr::Not(inner) => split(*inner, !wanted, parts),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op == both => {
            split(*left, wanted, parts);
            split(*right, wanted, parts);
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if op == either && can_never_pass(&right, both) =>
        {
            split(*left, wanted, parts)
        }
        other => parts.push((other, wanted)),
    }
}

/// Whether this is NULL, or needs NULL to pass, where `both` is the operator that needs both sides.
fn can_never_pass(condition: &Expr, both: Operator) -> bool {
    match condition {
        Expr::Literal(value, _) => ScalarValue::is_null(value),
        Expr::BinaryExpr(sides) => sides.op == both && can_never_pass(&sides.right, both),
        _ => false,
    }
}
