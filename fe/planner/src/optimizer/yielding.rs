//! Lets a query be cancelled in the middle of a join.
//!
//! A task can be cancelled only when it yields, and DataFusion yields only where it takes rows from
//! a scan or an exchange. A chain of joins can work for hours on one batch of those rows, so this
//! rule makes each join yield too.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};

use super::PhysicalNode;

pub fn yield_after_joins(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    let is_join =
        node.is::<HashJoinExec>() || node.is::<NestedLoopJoinExec>() || node.is::<CrossJoinExec>();
    Ok(match is_join {
        true => Transformed::yes(Arc::new(CooperativeExec::new(node))),
        false => Transformed::no(node),
    })
}
