//! Takes conditions apart, draws conclusions from them, and puts them together again.
//!
//! The optimizer uses this to decide where a condition can move, and the binder and the strict pass
//! share its simpler tests. A list of conditions always means that all of them are true.

use std::collections::{HashMap, HashSet};

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::utils::{split_binary, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};
use itertools::Itertools;

/// Splits a condition into its conjuncts, and factors out those that every branch of an OR has. So
/// `(a AND b) OR (a AND c)` gives `a` and `b OR c`, and `a` can become the key of a join.
pub fn split(condition: Expr) -> Vec<Expr> {
    let mut parts = Vec::new();
    for part in split_conjunction_owned(condition) {
        let branches = branches(&part);
        let mut common = branches[0].clone();
        for branch in &branches[1..] {
            let branch: HashSet<_> = branch.iter().collect();
            common.retain(|it| branch.contains(it) && can_run_first(it));
        }
        if branches.len() == 1 || common.is_empty() {
            parts.extend((part != lit(true)).then_some(part));
            continue;
        }
        parts.extend(common.iter().copied().cloned());
        let common: HashSet<_> = common.into_iter().collect();
        parts.extend(any_branch(&branches, |it| !common.contains(it)));
    }
    parts
}

/// Whether a conjunct can be evaluated before the others, which may have been meant to guard it.
fn can_run_first(part: &Expr) -> bool {
    let is_key =
        |(left, _, right): (&Expr, _, &Expr)| left.any_column_refs() && right.any_column_refs();
    calls_no_function(part) || equated(part).is_some_and(is_key) && !part.is_volatile()
}

/// For an OR that also reads other columns, returns what it implies for those of `schema` alone. So
/// `(t.a = 1 AND u.b = 2) OR t.a = 3` implies `t.a = 1 OR t.a = 3`.
pub fn implied_for(condition: &Expr, schema: &DFSchema) -> Option<Expr> {
    let is_own = |part: &Expr| calls_no_function(part) && reads_only(part, schema);
    let branches = branches(condition);
    (branches.len() > 1 && !reads_only(condition, schema))
        .then(|| any_branch(&branches, is_own))
        .flatten()
}

/// Returns the branches of an OR, each as a list of its conjuncts.
fn branches(condition: &Expr) -> Vec<Vec<&Expr>> {
    let branches = split_binary(condition, Operator::Or).into_iter();
    branches.map(split_conjunction).collect()
}

/// Rebuilds an OR from the conjuncts that `keeps` accepts. Returns `None` if some branch has none
/// left, which makes the whole OR true.
fn any_branch(branches: &[Vec<&Expr>], keeps: impl Fn(&Expr) -> bool) -> Option<Expr> {
    let kept = branches.iter().map(|branch| {
        let parts = branch.iter().copied().filter(|part| keeps(part));
        balanced(parts.cloned().collect(), Expr::and)
    });
    balanced(kept.collect::<Option<_>>()?, Expr::or)
}

/// Repeats each single-column test in `known` for every column that `equalities` make equal to that
/// column. So `a > 1` and `a = b` give `b > 1`.
pub fn inferred_by_equality<'e>(
    known: &[Expr],
    equalities: impl Iterator<Item = &'e Expr>,
) -> Vec<Expr> {
    let mut equal: HashMap<&Column, Vec<&Column>> = HashMap::new();
    for (left, _, right) in equalities.filter_map(equated) {
        if let (Some(left), Some(right)) = (left.try_as_col(), right.try_as_col()) {
            equal.entry(left).or_default().push(right);
            equal.entry(right).or_default().push(left);
        }
    }
    let mut carried = Vec::new();
    for test in known
        .iter()
        .filter(|it| !equal.is_empty() && calls_no_function(it))
    {
        let Ok(column) = test.column_refs().into_iter().exactly_one() else {
            continue;
        };
        let (mut seen, mut pending) = (HashSet::from([column]), vec![column]);
        while let Some(next) = pending.pop() {
            for other in equal.get(next).into_iter().flatten() {
                if seen.insert(other) {
                    pending.push(other);
                    carried.push(substituted(test.clone(), |_| {
                        Expr::from(Column::clone(other))
                    }));
                }
            }
        }
    }
    carried
}

/// Returns the left side, the operator and the right side of an `=` or a `<=>`.
pub fn equated(condition: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    match condition {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (Operator::Eq | Operator::IsNotDistinctFrom),
            right,
        }) => Some((left, *op, right)),
        _ => None,
    }
}

/// Whether the condition cannot be true when all of these columns are NULL.
pub fn rejects_nulls(condition: &Expr, columns: &DFSchema) -> bool {
    let is_null = |value: &Expr| {
        let value = match value {
            Expr::Cast(cast) => &cast.expr,
            other => other,
        };
        value.try_as_col().is_some_and(|it| columns.has_column(it))
    };
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => rejects_nulls(left, columns) || rejects_nulls(right, columns),
            Operator::Or => rejects_nulls(left, columns) && rejects_nulls(right, columns),
            _ => op.returns_null_on_null() && (is_null(left) || is_null(right)),
        },
        Expr::IsNotNull(value) => is_null(value),
        Expr::InList(list) => is_null(&list.expr),
        Expr::Like(like) => is_null(&like.expr),
        other => is_null(other),
    }
}

/// Whether a condition calls no function. Such a condition can be evaluated on any row without an
/// error or a warning.
pub fn calls_no_function(condition: &Expr) -> bool {
    let calls = condition.exists(|part| Ok(matches!(part, Expr::ScalarFunction(_))));
    !calls.expect("the walk has no failing step")
}

pub fn reads_only(expr: &Expr, schema: &DFSchema) -> bool {
    let mut columns = expr.column_refs().into_iter();
    columns.all(|column| schema.has_column(column))
}

pub fn substituted(expr: Expr, value_of: impl Fn(&Column) -> Expr) -> Expr {
    let replaced = expr.transform_up(|part| {
        Ok(match &part {
            Expr::Column(column) => Transformed::yes(value_of(column)),
            _ => Transformed::no(part),
        })
    });
    replaced.expect("the walk has no failing step").data
}

/// Combines terms with an associative operator into a tree of the least height, keeping their
/// order.
pub fn balanced<T>(mut terms: Vec<T>, combine: impl Fn(T, T) -> T + Copy) -> Option<T> {
    if terms.len() <= 1 {
        return terms.pop();
    }
    let later = terms.split_off(terms.len().div_ceil(2));
    Some(combine(
        balanced(terms, combine)?,
        balanced(later, combine)?,
    ))
}
