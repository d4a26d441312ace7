//! Lets one part of a condition guard the next, as in `JSON_VALID(note) AND note -> '$.kind' = 1`.
//!
//! DataFusion evaluates both sides of an AND or an OR for every row of a batch, so a function could
//! fail on a row that the first side has already decided. This rule rewrites such conditions as a
//! CASE, which evaluates only the branches that it needs.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, LogicalPlan, Operator, binary_expr, lit};
use datafusion::optimizer::OptimizerConfig;

use crate::conditions::{balanced, calls_no_function};

/// Limits on a guard's branches and nesting. DataFusion's time to plan a CASE grows quickly with
/// both.
const PARTS_MAX: usize = 64;
const DEPTH_MAX: usize = 3;

/// This rule must run after the rules that take conditions apart.
pub fn add(plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let add = |node: LogicalPlan| {
        let mut node = node
            .map_expressions(|it| it.transform_up(within_test))?
            .data;
        let condition = match &mut node {
            LogicalPlan::Filter(filter) => Some(&mut filter.predicate),
            LogicalPlan::Join(join) => join.filter.as_mut(),
            LogicalPlan::Projection(list) => {
                for item in &mut list.expr {
                    if let Expr::Alias(alias) = item {
                        *alias.expr = guarded_value(std::mem::take(&mut alias.expr));
                    }
                }
                None
            }
            _ => None,
        };
        if let Some(condition) = condition {
            *condition = guarded(std::mem::take(condition), DEPTH_MAX);
        }
        Ok(Transformed::yes(node))
    };
    plan.transform_up(add).data()
}

/// Adds guards to a condition that is not part of a plan.
pub fn guard_condition(condition: Expr) -> Expr {
    guarded(within_tests(condition), DEPTH_MAX)
}

/// Adds guards to a value that is not part of a plan.
pub fn guard_value(value: Expr) -> Expr {
    guarded_value(within_tests(value))
}

fn within_tests(expr: Expr) -> Expr {
    let guarded = expr.transform_up(within_test);
    guarded.expect("the walk has no failing step").data
}

/// Adds guards within CASE WHEN and IS TRUE, which ask only whether a condition is true.
fn within_test(mut expr: Expr) -> Result<Transformed<Expr>> {
    let conditions = match &mut expr {
        Expr::Case(case) => case.when_then_expr.iter_mut().map(|(it, _)| it).collect(),
        Expr::IsTrue(condition) | Expr::IsNotTrue(condition) => vec![condition],
        _ => Vec::new(),
    };
    for condition in conditions {
        **condition = guarded(std::mem::take(condition), DEPTH_MAX);
    }
    Ok(Transformed::yes(expr))
}

/// Adds a guard to an AND or an OR whose exact value is needed, NULL included. The operands that
/// cannot fail are evaluated a second time, as the guard.
fn guarded_value(value: Expr) -> Expr {
    let Some((operator, plain, calls)) = parts(&value) else {
        return value;
    };
    let (Some(plain), Some(calls)) = (plain, joined(calls, operator)) else {
        return value;
    };
    let is_open = match operator {
        Operator::And => plain.clone().is_not_false(),
        _ => plain.clone().is_not_true(),
    };
    let rest = Case::new(None, vec![(Box::new(is_open), Box::new(calls))], None);
    binary_expr(plain, operator, Expr::Case(rest))
}

/// Takes apart an AND or an OR that calls a function. Returns its operator, the operands that
/// cannot fail combined into one, and the other operands.
fn parts(condition: &Expr) -> Option<(Operator, Option<Expr>, Vec<Expr>)> {
    let Expr::BinaryExpr(BinaryExpr {
        op: operator @ (Operator::And | Operator::Or),
        ..
    }) = *condition
    else {
        return None;
    };
    let parts = split_binary(condition, operator);
    (!calls_no_function(condition)).then(|| {
        let (plain, calls) = parts.into_iter().cloned().partition(calls_no_function);
        (operator, joined(plain, operator), calls)
    })
}

fn joined(parts: Vec<Expr>, operator: Operator) -> Option<Expr> {
    balanced(parts, |left, right| binary_expr(left, operator, right))
}

/// Returns a guarded condition that is true for the same rows. It may be FALSE where the original
/// is NULL.
fn guarded(condition: Expr, depth_left: usize) -> Expr {
    let Some((operator, plain, calls)) = parts(&condition).filter(|_| depth_left > 0) else {
        return condition;
    };
    let calls = calls.into_iter().map(|part| guarded(part, depth_left - 1));
    let mut parts: Vec<_> = plain.into_iter().chain(calls).collect();
    let last = parts.split_off((parts.len() - 1).min(PARTS_MAX));
    let last = joined(last, operator).map(Box::new);
    let branches = parts
        .into_iter()
        .map(|part| match operator == Operator::And {
            true => (Box::new(part.is_not_true()), Box::new(lit(false))),
            false => (Box::new(part), Box::new(lit(true))),
        });
    Expr::Case(Case::new(None, branches.collect(), last))
}
