//! Lets a sort with a large LIMIT spill.
//!
//! DataFusion keeps the best rows so far in a heap, which is quick for a few, and cannot spill.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;

const HEAP_ROWS_MAX: usize = 100_000;

#[derive(Debug)]
pub struct SortBeforeLargeLimits;

impl PhysicalOptimizerRule for SortBeforeLargeLimits {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let split = |node: Arc<dyn ExecutionPlan>| {
            if let Some(sort) = node.downcast_ref::<SortExec>()
                && let Some(limit) = sort.fetch().filter(|rows| *rows > HEAP_ROWS_MAX)
            {
                let whole = SortExec::new(sort.expr().clone(), sort.input().clone());
                let whole = whole.with_preserve_partitioning(sort.preserve_partitioning());
                return Ok(Transformed::yes(
                    Arc::new(LocalLimitExec::new(Arc::new(whole), limit)) as _,
                ));
            }
            Ok(Transformed::no(node))
        };
        plan.transform_up(split).data()
    }

    fn name(&self) -> &str {
        "sort_before_large_limits"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
