//! Joins a subquery to the rows that need its result.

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

/// A subquery that no longer reads the outer row, with the conditions that join it to that row.
struct DecorrelatedSubquery {
    plan: LogicalPlan,
    conditions: Vec<Expr>,
    /// The columns of the join that hold the subquery's result.
    results: Vec<Column>,
}

impl Binder<'_> {
    /// Joins in each subquery whose result `readers` use and `plan` does not have yet.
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

    /// Keeps the rows for which a condition is true. A conjunct that only asks whether a subquery
    /// has a match becomes a semi or anti join, which builds its hash table from the subquery.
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

    /// Joins in the subquery behind each of `columns` that `plan` lacks. `outer` is `plan` before
    /// any of these joins. Decorrelation reads the outer rows again, and that plan is the cheaper
    /// one.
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

/// Splits "`condition` is `wanted`" into the same kind of test on each of its parts. For example,
/// `NOT (a OR b)` is true if `a` is false and `b` is false.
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

/// Whether `condition` can never have the wanted value, because it is NULL or needs a NULL to have
/// that value. `both` is the operator that needs both sides: AND for true, OR for false.
fn can_never_pass(condition: &Expr, both: Operator) -> bool {
    match condition {
        Expr::Literal(value, _) => ScalarValue::is_null(value),
        Expr::BinaryExpr(sides) => sides.op == both && can_never_pass(&sides.right, both),
        _ => false,
    }
}
