//! Asks for memory on behalf of DataFusion's window operators, which hold rows without asking.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties,
    ReplaceChildrenOptions,
};
use freshet_common::memory::{self, Promise, batch_bytes};
use freshet_functions::external;
use futures::StreamExt;

use crate::runtime::execution_of;

/// What a window operator's results take for each row, as they are gathered and then joined up.
const RESULT_ROW_BYTES: usize = 64;

/// Puts a [`MeterExec`] under each window operator. It must be the last rule.
#[derive(Debug)]
pub struct MeterWindows;

impl PhysicalOptimizerRule for MeterWindows {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let meter = |node: Arc<dyn ExecutionPlan>| {
            let holds_all = node.is::<WindowAggExec>();
            if !holds_all && !node.is::<BoundedWindowAggExec>() {
                return Ok(Transformed::no(node));
            }
            let input = node.children()[0].clone();
            let meter = Arc::new(MeterExec { input, holds_all });
            let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
            Ok(Transformed::yes(
                node.replace_children(vec![meter], options)?,
            ))
        };
        plan.transform_up(meter).data()
    }

    fn name(&self) -> &str {
        "meter_windows"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Passes rows on for as long as there is room for them.
#[derive(Debug)]
pub struct MeterExec {
    pub input: Arc<dyn ExecutionPlan>,
    /// The reader keeps every row, and copies them all once more after the last.
    pub holds_all: bool,
}

impl ExecutionPlan for MeterExec {
    fn name(&self) -> &str {
        "MeterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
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
            input: children.remove(0),
            holds_all: self.holds_all,
        }))
    }

    fn execute(
        &self,
        share: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (holds_all, mut passed) = (self.holds_all, 0);
        let mut promise = Promise::new(&execution_of(&context));
        let batches = self.input.execute(share, context)?.map(move |batch| {
            let batch = batch?;
            let bytes = batch_bytes(&batch) + batch.num_rows() * RESULT_ROW_BYTES;
            passed += bytes;
            let room = match holds_all {
                true => promise.grow(bytes),
                false => memory::check(passed, bytes),
            };
            room.map(|()| batch).map_err(external)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}

impl DisplayAs for MeterExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Meter")
    }
}
