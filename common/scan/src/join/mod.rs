//! Lets a hash join spill, which DataFusion's cannot.
//!
//! The join stays in the plan as the child of a [`SpillExec`], so that it is optimized, cut into
//! stages and sent as usual. When the plan runs, that node reads the join's inputs itself.

mod grace;
mod pace;
mod spill;

use std::fmt;
use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::StreamExt;

use crate::wide_rows;
use grace::Join;

/// The name under which a join asks for memory.
pub(crate) const CONSUMER: &str = "SpillingJoin";

/// Puts a [`SpillExec`] over each hash join, and turns each cross join into a nested loop, which
/// spills by itself. It must follow the rules that look for joins.
#[derive(Debug)]
pub struct SpillJoins;

impl PhysicalOptimizerRule for SpillJoins {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let wrap = |node: Arc<dyn ExecutionPlan>| {
            if let Some(cross) = node.downcast_ref::<CrossJoinExec>() {
                let (left, right) = (cross.left.clone(), cross.right.clone());
                let join = NestedLoopJoinExec::try_new(left, right, None, &JoinType::Inner, None)?;
                return Ok(Transformed::yes(Arc::new(join) as _));
            }
            Ok(match can_spill(node.as_ref()) {
                Some(_) => Transformed::yes(Arc::new(SpillExec { join: node }) as _),
                None => Transformed::no(node),
            })
        };
        plan.transform_up(wrap).data()
    }

    fn name(&self) -> &str {
        "spill_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Each stream must have a hash table of its own. One that several share is known to be small.
fn can_spill(node: &dyn ExecutionPlan) -> Option<&HashJoinExec> {
    let join = node.downcast_ref::<HashJoinExec>()?;
    let is_single =
        |side: &Arc<dyn ExecutionPlan>| side.output_partitioning().partition_count() == 1;
    let has_own_table = join.mode == PartitionMode::Partitioned
        || is_single(join.left()) && is_single(join.right());
    (has_own_table && !join.null_aware).then_some(join)
}

#[derive(Debug)]
pub struct SpillExec {
    pub join: Arc<dyn ExecutionPlan>,
}

impl ExecutionPlan for SpillExec {
    fn name(&self) -> &str {
        "SpillExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.join.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.join]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            join: children.remove(0),
        }))
    }

    fn execute(
        &self,
        share: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(join) = can_spill(self.join.as_ref()) else {
            return self.join.execute(share, context);
        };
        let left = join.left().execute(share, context.clone())?.boxed();
        let right = join.right().execute(share, context.clone())?.boxed();
        let rows = Join::new(join, context.clone())?.run(left, right);
        let rows = RecordBatchStreamAdapter::new(self.schema(), wide_rows::counted(rows, &context));
        let metrics = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), share);
        Ok(Box::pin(LimitStream::new(
            Box::pin(rows),
            0,
            join.fetch(),
            metrics,
        )))
    }
}

impl DisplayAs for SpillExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Spill")
    }
}
