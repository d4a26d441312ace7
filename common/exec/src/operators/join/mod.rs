//! Lets joins spill to disk when they do not fit in memory, and prune scans by their keys.
//!
//! The join stays in the plan as the child of a [`SpillExec`], so it is optimized, cut into stages
//! and sent to backends as usual. When the plan runs, that node reads the join's inputs itself, and
//! hands DataFusion's operator only as much as fits.

mod build;
mod grace;
mod nested;
mod operator;
mod pace;
mod pruning;
mod shared;

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::DataType;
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
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties,
    ReplaceChildrenOptions,
};
use futures::StreamExt;

use self::grace::GraceJoin;
use self::nested::{NestedLoop, SharedLeft};
use self::operator::JoinOperators;
use self::pruning::pruned_columns;
use self::shared::{SharedJoin, SharedStreams};
use crate::stream::batch_size;

/// Puts a [`SpillExec`] over each join, and replaces a cross join with a nested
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
                match node.is::<NestedLoopJoinExec>() || node.is::<HashJoinExec>() {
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

/// Whether a cast between these types keeps every value as it is, so that a join's keys can prune a
/// scan through it.
pub fn widens_exactly(from: &DataType, to: &DataType) -> bool {
    let scale = |number: &DataType| match number {
        DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => Some(*scale),
        _ => number.is_integer().then_some(0),
    };
    scale(from).is_some() && scale(from) <= scale(to)
}

/// Runs the join below it, and spills its inputs if they do not fit in memory.
pub struct SpillExec {
    join: Arc<dyn ExecutionPlan>,
    /// The left input of a nested loop, which is read once for all streams.
    left: OnceLock<SharedLeft>,
    /// The streams of a hash join that shares its hash table.
    streams: OnceLock<SharedStreams>,
    probed: Arc<OnceLock<Arc<dyn ExecutionPlan>>>,
    metrics: ExecutionPlanMetricsSet,
}

impl SpillExec {
    pub const NAME: &str = "SpillExec";

    pub fn over(join: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self {
            join,
            left: OnceLock::new(),
            streams: OnceLock::new(),
            probed: Arc::default(),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// Returns the pruned copy of the join's probe side that ran in its place, if one did.
    pub fn probed(&self) -> Option<Arc<dyn ExecutionPlan>> {
        self.probed.get().cloned()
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
        Self::NAME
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
        let child = children.remove(0);
        if !child.is::<ProjectionExec>() {
            return Ok(Self::over(child));
        }
        // The distributed planner has swapped the join's sides, and restored the columns' order.
        let join = Self::over(child.children()[0].clone());
        let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        child.replace_children(vec![join], options)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (plan, metrics) = (
            self.join.clone(),
            BaselineMetrics::new(&self.metrics, partition),
        );
        let operators = JoinOperators {
            context: context.clone(),
            time: metrics.elapsed_compute().clone(),
        };
        let rows = match self.join.downcast_ref::<HashJoinExec>() {
            Some(join) if join.mode == PartitionMode::Partitioned => {
                let left = join.left().execute(partition, context.clone())?.boxed();
                let right = join.right().execute(partition, context.clone())?.boxed();
                GraceJoin::new(join, operators)?.run(left, right)
            }
            Some(_) => {
                let probed = self.probed.clone();
                let join = SharedJoin {
                    plan,
                    operators,
                    probed,
                };
                SharedJoin::stream(self.streams.get_or_init(|| join.start()).clone(), partition)
            }
            None => {
                let join = NestedLoop { plan, operators };
                let left = self.left.get_or_init(|| join.clone().read_left());
                join.run(left.clone(), partition)
            }
        };
        let rows =
            RecordBatchStreamAdapter::new(self.schema(), batch_size::metered(rows, &context));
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
        let join = self.join.downcast_ref::<HashJoinExec>();
        let shared = join.filter(|join| join.mode == PartitionMode::CollectLeft);
        match &shared
            .and_then(|join| pruned_columns(join).ok())
            .unwrap_or_default()[..]
        {
            [] => formatter.write_str("Spill"),
            columns => write!(formatter, "Spill: keys prune [{}]", columns.join(", ")),
        }
    }
}
