//! Rewrites `COUNT(DISTINCT x)` and the like so that they can spill to disk.
//!
//! A DISTINCT aggregate keeps its distinct values in memory. If all such calls of a node have the
//! same argument, the rows are first grouped by it, and grouping can spill. The node's other calls
//! are then computed in two steps, as partial results and their totals.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection, lit};
use datafusion::optimizer::OptimizerConfig;
use freshet_functions::{call, convert};
use itertools::Itertools;

use crate::functions::AGGREGATES;
use crate::nodes;

/// This rule must run before expressions are simplified.
pub fn group_first(plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let rewrite = |node: LogicalPlan| {
        let regrouped = match &node {
            LogicalPlan::Aggregate(aggregate) => regrouped(aggregate)?,
            _ => None,
        };
        Ok(regrouped.map_or(Transformed::no(node), Transformed::yes))
    };
    plan.transform_up(rewrite).data()
}

fn regrouped(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let calls = aggregate.aggr_expr.iter().map(|named| {
        let Expr::AggregateFunction(call) = named.clone().unalias() else {
            unreachable!("an aggregate holds aggregate calls");
        };
        (call, Column::new_unqualified(named.qualified_name().1))
    });
    let calls = calls.collect_vec();
    let (distinct, plain): (Vec<_>, Vec<_>) = calls.iter().partition(|(it, _)| it.params.distinct);
    let has_steps =
        |call: &AggregateFunction| matches!(call.func.name(), "count" | "sum" | "min" | "max");
    let mut arguments = distinct.iter().map(|(call, _)| &call.params.args[..]);
    let Ok([argument]) = arguments.all_equal_value() else {
        return Ok(None);
    };
    let keys = &aggregate.group_expr;
    if argument.is_volatile()
        || keys.iter().any(|key| key.try_as_col().is_none())
        || !plain.iter().all(|(call, _)| has_steps(call))
    {
        return Ok(None);
    }

    let derived = |from: &Column, role| Column::new_unqualified(format!("{role} {}", from.name));
    let value = derived(&distinct[0].1, "distinct");
    let (mut first, mut second, mut results) = (Vec::new(), Vec::new(), keys.clone());
    for (original, output) in &calls {
        let (partial, mut total) = (derived(output, "partial"), derived(output, "total"));
        let is_count = original.func.name() == "count" && !original.params.distinct;
        let function = if is_count {
            &AGGREGATES["sum"]
        } else {
            &original.func
        };
        let input = if original.params.distinct {
            &value
        } else {
            &partial
        };
        if !original.params.distinct {
            first.push(nodes::named(
                Expr::AggregateFunction(original.clone()),
                &partial,
            ));
        }
        if is_count {
            let count = convert(total.clone().into(), &DataType::Int64);
            results.push(nodes::named(
                call("coalesce", vec![count, lit(0_i64)]),
                output,
            ));
        } else {
            total = output.clone();
            results.push(output.clone().into());
        }
        second.push(nodes::named(
            function.call(vec![input.clone().into()]),
            &total,
        ));
    }
    let by_value = [keys.clone(), vec![nodes::named(argument.clone(), &value)]].concat();
    let first = Aggregate::try_new(aggregate.input.clone(), by_value, first)?;
    let second = Aggregate::try_new(
        Arc::new(LogicalPlan::Aggregate(first)),
        keys.clone(),
        second,
    )?;
    let results = Projection::try_new(results, Arc::new(LogicalPlan::Aggregate(second)))?;
    Ok(Some(LogicalPlan::Projection(results)))
}
