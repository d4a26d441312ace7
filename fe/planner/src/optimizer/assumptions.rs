//! Keeps DataFusion from acting on what it infers about uniqueness, order and constants.
//!
//! It carries those properties up through each node, and gets some wrong: a key still counts as
//! unique after a join that repeats it, and a column as constant after an outer join that makes it
//! NULL. Our scans promise none of these properties, so little is lost without them.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, FunctionalDependencies};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::OptimizerConfig;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowExpr};
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions};
use freshet_exec::BarrierExec;

use super::PhysicalNode;

/// Clears each node's functional dependencies. This rule must run just before
/// `OptimizeProjections`, which drops the group keys that seem to be implied by others.
pub fn forget_unique_keys(plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let forget = |mut node: LogicalPlan| {
        let schema = match &mut node {
            LogicalPlan::Aggregate(node) => &mut node.schema,
            LogicalPlan::EmptyRelation(node) => &mut node.schema,
            LogicalPlan::Join(node) => &mut node.schema,
            LogicalPlan::Projection(node) => &mut node.schema,
            LogicalPlan::Union(node) => &mut node.schema,
            LogicalPlan::Unnest(node) => &mut node.schema,
            LogicalPlan::Window(node) => &mut node.schema,
            _ => return Ok(Transformed::no(node)),
        };
        if !schema.functional_dependencies().is_empty() {
            let none = FunctionalDependencies::empty();
            *schema = Arc::new(DFSchema::clone(schema).with_functional_dependencies(none)?);
        }
        Ok(Transformed::yes(node))
    };
    plan.transform_up(forget).data()
}

/// Puts a [`BarrierExec`] under each operator that has keys, to hide what DataFusion has inferred
/// about its input. This rule must run before sorts are placed.
pub fn add_barriers(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    if !has_keys(node.as_ref()) {
        return Ok(Transformed::no(node));
    }
    let inputs = node.children().into_iter().cloned();
    let inputs = inputs.map(BarrierExec::over).collect();
    let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
    node.replace_children(inputs, options).map(Transformed::yes)
}

fn has_keys(node: &dyn ExecutionPlan) -> bool {
    let keyed = |calls: &[Arc<dyn WindowExpr>]| {
        !calls[0].partition_by().is_empty() || !calls[0].order_by().is_empty()
    };
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        let reads_rows = !matches!(
            aggregate.mode(),
            AggregateMode::Final | AggregateMode::FinalPartitioned
        );
        reads_rows && !aggregate.group_expr().is_empty()
    } else if let Some(window) = node.downcast_ref::<BoundedWindowAggExec>() {
        keyed(window.window_expr())
    } else if let Some(window) = node.downcast_ref::<WindowAggExec>() {
        keyed(window.window_expr())
    } else {
        node.is::<SortExec>() || node.is::<HashJoinExec>()
    }
}
