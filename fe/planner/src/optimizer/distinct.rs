//! Rewrites `COUNT(DISTINCT x)` and the like so that they can spill to disk.
//!
//! A DISTINCT aggregate keeps its distinct values in memory, whereas grouping can spill. So the
//! node becomes two. The first has a grouping set for each distinct argument, which yields each of
//! its values once for each key. It also has the node's own set, which computes the other calls.
//! The second groups by the keys again, aggregates the values, and picks out those results.
//!
//! If there is one argument, and the other calls can be totalled from partial results, the first
//! node needs only the argument's set.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprFunctionExt, GroupingSet, LogicalPlan, Projection, cast, lit,
};
use datafusion::optimizer::OptimizerConfig;
use freshet_functions::{call, convert};
use itertools::Itertools;

use crate::functions::AGGREGATES;
use crate::nodes;

/// Each argument widens the keys of every set, so the work grows with the square of their number.
const ARGUMENTS_MAX: usize = 8;
/// A grouping id has 64 bits: one for each key, and the rest to tell repeated sets apart.
const KEYS_MAX: usize = 48;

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

/// Returns the argument of a call that needs nothing but that argument's distinct values.
fn distinct_argument(call: &Expr) -> Option<&Expr> {
    match call {
        Expr::Alias(alias) => distinct_argument(&alias.expr),
        Expr::AggregateFunction(call) => match &call.params.args[..] {
            [only] if call.params.distinct && call.params.order_by.is_empty() => Some(only),
            _ => None,
        },
        _ => None,
    }
}

/// Returns the function that totals a call's partial results, if it has one.
fn total_of(call: &Expr) -> Option<&'static str> {
    match call {
        Expr::Alias(alias) => total_of(&alias.expr),
        Expr::AggregateFunction(call) if !call.params.distinct => match call.func.name() {
            "count" | "sum" => Some("sum"),
            "min" => Some("min"),
            "max" => Some("max"),
            _ => None,
        },
        _ => None,
    }
}

fn regrouped(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let calls = &aggregate.aggr_expr;
    let arguments = calls.iter().filter_map(distinct_argument);
    let arguments = arguments.unique().collect_vec();
    let mut keys = aggregate.schema.columns();
    let outputs = keys.split_off(keys.len() - calls.len());
    let (own_sets, has_id) = match &aggregate.group_expr[..] {
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => (sets.clone(), true),
        keys => (vec![keys.to_vec()], false),
    };
    if !(1..=ARGUMENTS_MAX).contains(&arguments.len())
        || keys.len() + arguments.len() > KEYS_MAX
        || arguments.iter().any(|argument| argument.is_volatile())
        || (own_sets.iter().flatten()).any(|key| key.try_as_col().is_none())
    {
        return Ok(None);
    }

    let derived = |role: &str, from: &Column| Column::new_unqualified(format!("{role} {from}"));
    let value = |index: usize| derived(&format!("distinct {index}"), &outputs[0]);
    let id = Column::new_unqualified(Aggregate::INTERNAL_GROUPING_ID);
    // The arguments come last among the keys, so they have the lowest bits of the grouping id.
    let wide_id = cast(id.clone().into(), DataType::UInt64);
    let argument_bits = lit((1_u64 << arguments.len()) - 1);
    let is_own_set = (wide_id.clone() & argument_bits.clone()).eq(argument_bits);

    let mut others = calls.iter().filter(|it| distinct_argument(it).is_none());
    let needs_own_sets = has_id || others.any(|it| arguments.len() > 1 || total_of(it).is_none());

    let (mut first_calls, mut second_calls) = (Vec::new(), Vec::new());
    let mut counts = Vec::new();
    for (call, output) in calls.iter().zip(&outputs) {
        let Expr::AggregateFunction(bare) = call.clone().unalias() else {
            unreachable!("an aggregate holds aggregate calls");
        };
        let place = |argument| arguments.iter().position(|it| *it == argument);
        let second = match distinct_argument(call).and_then(place) {
            Some(index) => bare.func.call(vec![value(index).into()]),
            None => {
                let result = derived("first", output);
                if !needs_own_sets && bare.func.name() == "count" {
                    counts.push(output);
                }
                first_calls.push(nodes::named(Expr::AggregateFunction(bare), &result));
                match total_of(call).filter(|_| !needs_own_sets) {
                    Some(total) => AGGREGATES[total].call(vec![result.into()]),
                    None => (AGGREGATES["max"].call(vec![result.into()]))
                        .filter(is_own_set.clone())
                        .build()?,
                }
            }
        };
        second_calls.push(nodes::named(second, output));
    }

    let mut sets = match needs_own_sets {
        true => own_sets.clone(),
        false => Vec::new(),
    };
    for (index, set) in (0..arguments.len()).cartesian_product(&own_sets) {
        sets.push([&set[..], &[value(index).into()]].concat());
    }
    let first_keys = match sets.len() {
        1 => sets.remove(0),
        _ => vec![Expr::GroupingSet(GroupingSet::GroupingSets(sets))],
    };
    let mut second_keys = keys.into_iter().map(Expr::Column).collect_vec();
    let own_id = derived("own", &id);
    if has_id {
        let id_type = aggregate.schema.field(second_keys.len() - 1).data_type();
        let bits = cast(wide_id >> lit(arguments.len() as u64), id_type.clone());
        second_keys.pop();
        second_keys.push(nodes::named(bits, &own_id));
    }

    let values = arguments.iter().enumerate();
    let values = values.map(|(index, argument)| nodes::named((*argument).clone(), &value(index)));
    let inputs = nodes::columns(&aggregate.input).into_iter().chain(values);
    let inputs = Projection::try_new(inputs.collect(), aggregate.input.clone())?;
    let inputs = Arc::new(LogicalPlan::Projection(inputs));
    let first = LogicalPlan::Aggregate(Aggregate::try_new(inputs, first_keys, first_calls)?);
    let second = Aggregate::try_new(Arc::new(first), second_keys, second_calls)?;
    let result = |column: Column| {
        if column == own_id {
            nodes::named(column.into(), &id)
        } else if counts.contains(&&column) {
            let count = convert(column.clone().into(), &DataType::Int64);
            nodes::named(call("coalesce", vec![count, lit(0_i64)]), &column)
        } else {
            column.into()
        }
    };
    let results = second.schema.columns().into_iter().map(result);
    let results = Projection::try_new(results.collect(), Arc::new(LogicalPlan::Aggregate(second)))?;
    Ok(Some(LogicalPlan::Projection(results)))
}
