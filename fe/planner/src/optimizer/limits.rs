//! Lets the nodes below a LIMIT stop early.
//!
//! The limit itself always stays in the plan. A node below it is only told that more rows would be
//! wasted.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{FetchType, Limit, LogicalPlan, SkipType};
use datafusion::optimizer::OptimizerConfig;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;

use super::PhysicalNode;
use crate::nodes;

/// Moves each limit below the projections under it. If it then reaches a sort, the sort is told how
/// many rows are needed.
pub fn push_down(plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let push = |node: LogicalPlan| match node {
        LogicalPlan::Limit(limit) => push_one(limit).map(Transformed::yes),
        other => Ok(Transformed::no(other)),
    };
    plan.transform_up(push).data()
}

#[recursive::recursive]
fn push_one(mut limit: Limit) -> Result<LogicalPlan> {
    let rows = match (limit.get_skip_type()?, limit.get_fetch_type()?) {
        (_, FetchType::Literal(Some(0))) => return Ok(nodes::no_rows(&limit.input)),
        (SkipType::Literal(skipped), FetchType::Literal(rows)) => rows.map(|rows| skipped + rows),
        _ => unreachable!("a LIMIT is bound to literals"),
    };
    limit.input = Arc::new(match Arc::unwrap_or_clone(limit.input) {
        LogicalPlan::Projection(mut list) => {
            limit.input = list.input;
            list.input = Arc::new(push_one(limit)?);
            return Ok(LogicalPlan::Projection(list));
        }
        LogicalPlan::Sort(mut sort) => {
            // Unless `fetch` is set, DataFusion drops a sort whose keys are not selected.
            sort.fetch = rows.or(Some(isize::MAX as usize));
            LogicalPlan::Sort(sort)
        }
        other => other,
    });
    Ok(LogicalPlan::Limit(limit))
}

/// Passes a limit on to the filter or hash join below it. Without one, those gather a full batch
/// before they pass any rows on.
pub fn stop_at_limits(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    let limit = node.downcast_ref::<GlobalLimitExec>();
    match limit.and_then(|limit| Some(limit.skip() + limit.fetch()?)) {
        Some(rows) => node.map_children(|input| stop_after(input, rows)),
        None => Ok(Transformed::no(node)),
    }
}

#[recursive::recursive]
fn stop_after(node: PhysicalNode, rows: usize) -> Result<Transformed<PhysicalNode>> {
    if node.is::<ProjectionExec>()
        || node.is::<CoalescePartitionsExec>()
        || node.is::<LocalLimitExec>()
        || node.is::<UnionExec>()
    {
        return node.map_children(|input| stop_after(input, rows));
    }
    let gathers = (node.is::<FilterExec>() || node.is::<HashJoinExec>()) && node.fetch().is_none();
    let limited = gathers.then(|| node.with_fetch(Some(rows))).flatten();
    Ok(limited.map_or(Transformed::no(node), Transformed::yes))
}
