//! Lets joins spill to disk when they do not fit in memory.
//!
//! The join stays in the plan as the child of a [`SpillExec`], so it is optimized, cut into stages
//! and sent to backends as usual. When the plan runs, that node reads the join's inputs itself, and
//! hands DataFusion's operator only as much as fits.

mod build;
mod grace;
mod nested;
mod pace;

use std::fmt;
use std::sync::{Arc, OnceLock};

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

use self::grace::GraceJoin;
use self::nested::{NestedLoop, SharedLeft};
use crate::stream::batch_size;

/// Puts a [`SpillExec`] over each join that can spill, and replaces a cross join with a nested
/// loop. It must run after the rules that look for joins.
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
                return Ok(Transformed::yes(SpillExec::over(Arc::new(join))));
            }
            Ok(
                match node.is::<NestedLoopJoinExec>() || can_spill(node.as_ref()).is_some() {
                    true => Transformed::yes(SpillExec::over(node)),
                    false => Transformed::no(node),
                },
            )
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

/// Returns the node if it is a hash join that can spill, which requires each stream to have its own
/// hash table. The optimizer shares a hash table between streams only if it is known to be small.
fn can_spill(node: &dyn ExecutionPlan) -> Option<&HashJoinExec> {
    let join = node.downcast_ref::<HashJoinExec>()?;
    let is_single =
        |side: &Arc<dyn ExecutionPlan>| side.output_partitioning().partition_count() == 1;
    let has_own_table = join.mode == PartitionMode::Partitioned
        || is_single(join.left()) && is_single(join.right());
    (has_own_table && !join.null_aware).then_some(join)
}

/// Runs the join below it, and spills its inputs if they do not fit in memory.
pub struct SpillExec {
    join: Arc<dyn ExecutionPlan>,
    /// The left input of a nested loop, which is read once for all streams.
    left: OnceLock<SharedLeft>,
}

impl SpillExec {
    pub fn over(join: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        let left = OnceLock::new();
        Arc::new(Self { join, left })
    }
}

impl fmt::Debug for SpillExec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_tuple("SpillExec")
            .field(&self.join)
            .finish()
    }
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
        Ok(Self::over(children.remove(0)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let rows = if let Some(join) = can_spill(self.join.as_ref()) {
            let left = join.left().execute(partition, context.clone())?.boxed();
            let right = join.right().execute(partition, context.clone())?.boxed();
            GraceJoin::new(join, context.clone())?.run(left, right)
        } else if self.join.is::<NestedLoopJoinExec>() {
            let (plan, context) = (self.join.clone(), context.clone());
            let join = NestedLoop { plan, context };
            let left = self.left.get_or_init(|| join.clone().read_left());
            join.run(left.clone(), partition)
        } else {
            return self.join.execute(partition, context);
        };
        let rows =
            RecordBatchStreamAdapter::new(self.schema(), batch_size::metered(rows, &context));
        let metrics = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), partition);
        Ok(Box::pin(LimitStream::new(
            Box::pin(rows),
            0,
            self.join.fetch(),
            metrics,
        )))
    }
}

impl DisplayAs for SpillExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Spill")
    }
}
