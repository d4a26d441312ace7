//! Lets a sort with a large LIMIT spill to disk.
//!
//! For a sort with a limit, DataFusion keeps the best rows so far in a heap. That is quick for a
//! few rows, but cannot spill. So a large limit becomes a full sort with a limit above it.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::PhysicalNode;

const HEAP_ROWS_MAX: usize = 32_768;

pub fn sort_first(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    if let Some(sort) = node.downcast_ref::<SortExec>()
        && let Some(limit) = sort.fetch().filter(|rows| *rows > HEAP_ROWS_MAX)
    {
        let whole = SortExec::new(sort.expr().clone(), sort.input().clone());
        let whole = whole.with_preserve_partitioning(sort.preserve_partitioning());
        let limited = LocalLimitExec::new(Arc::new(whole), limit);
        return Ok(Transformed::yes(Arc::new(limited)));
    }
    Ok(Transformed::no(node))
}
