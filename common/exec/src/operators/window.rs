//! Bounds the memory of DataFusion's window operators, which hold rows without reserving memory.
//!
//! `BoundedWindowAggExec` streams its rows, so checking for free memory as they pass is enough.
//! `WindowAggExec` keeps all of its input until the last row, though it needs only one PARTITION BY
//! group at a time. So it is run separately on a few whole groups at a time.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::partition;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use freshet_env::memory;
use freshet_env::memory::{AdvanceReservation, batch_bytes};
use freshet_functions::external;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::runtime::execution_of;
use crate::stream::leaf::as_sorted_plan;
use crate::stream::{RowStream, batch_size};

/// The estimated bytes that a window operator's results take for each row, while they are gathered
/// and concatenated.
const RESULT_ROW_BYTES: usize = 64;

/// Runs a window operator within the memory limit. The operator stays in the plan as this node's
/// child, so that it is sent to backends as usual.
#[derive(Debug)]
pub struct MeterExec {
    window: Arc<dyn ExecutionPlan>,
}

/// Puts a [`MeterExec`] over a window operator. It must run after the rules that look for window
/// operators.
pub fn meter_window(node: Arc<dyn ExecutionPlan>) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    Ok(
        match node.is::<WindowAggExec>() || node.is::<BoundedWindowAggExec>() {
            true => Transformed::yes(MeterExec::over(node)),
            false => Transformed::no(node),
        },
    )
}

impl MeterExec {
    pub(crate) fn over(window: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self { window })
    }
}

/// Runs a copy of the operator on these rows, which must be sorted as its own input is.
fn run(
    window: &Arc<dyn ExecutionPlan>,
    rows: RowStream,
    context: Arc<TaskContext>,
) -> Result<RowStream> {
    let input = as_sorted_plan(rows, window.children()[0])?;
    let window: Arc<dyn ExecutionPlan> = match window.downcast_ref::<BoundedWindowAggExec>() {
        Some(streaming) => {
            let (calls, mode) = (streaming.window_expr(), &streaming.input_order_mode);
            let copy = BoundedWindowAggExec::try_new(calls.to_vec(), input, mode.clone(), false);
            Arc::new(copy?)
        }
        None => {
            let calls = whole(window).window_expr().to_vec();
            Arc::new(WindowAggExec::try_new(calls, input, false)?)
        }
    };
    Ok(window.execute(0, context)?.boxed())
}

fn whole(window: &Arc<dyn ExecutionPlan>) -> &WindowAggExec {
    window.downcast_ref().expect("it is a window operator")
}

fn bytes_with_results(batch: &RecordBatch) -> usize {
    batch_bytes(batch) + batch.num_rows() * RESULT_ROW_BYTES
}

/// Passes rows on, and fails when there is not enough free memory for them.
fn checked(rows: RowStream) -> RowStream {
    let mut passed = 0;
    let check = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        let bytes = bytes_with_results(&batch);
        passed += bytes;
        memory::check(passed, bytes).map_err(external)?;
        Ok(batch)
    };
    rows.map(check).boxed()
}

/// Buffers rows until a batch contains the end of a group, and then runs the operator on the
/// complete groups.
fn by_groups(
    window: Arc<dyn ExecutionPlan>,
    rows: RowStream,
    context: Arc<TaskContext>,
) -> RowStream {
    let next = move |rest: Option<(Vec<RecordBatch>, RowStream)>| {
        let (window, context) = (window.clone(), context.clone());
        async move {
            let Some((mut held, mut rows)) = rest else {
                return Ok::<_, DataFusionError>(None);
            };
            // After its last input row the operator copies all its rows, so set memory aside for
            // the copy.
            let (mut promise, mut rest) = (AdvanceReservation::new(&execution_of(&context)), None);
            while let Some(batch) = rows.try_next().await? {
                promise.grow(bytes_with_results(&batch)).map_err(external)?;
                let cut = start_of_last_group(whole(&window), &batch)?;
                if cut > 0 {
                    held.push(batch.slice(0, cut));
                    rest = Some((vec![batch.slice(cut, batch.num_rows() - cut)], rows));
                    break;
                }
                held.push(batch);
            }
            let results = run(&window, stream::iter(held).map(Ok).boxed(), context)?;
            Ok(Some((results.inspect(move |_| _ = &promise), rest)))
        }
    };
    let runs = stream::try_unfold(Some((Vec::new(), rows)), next);
    runs.try_flatten().boxed()
}

fn start_of_last_group(window: &WindowAggExec, batch: &RecordBatch) -> Result<usize> {
    let keys = window.window_expr()[0].partition_by().iter();
    let keys = keys.map(|key| key.evaluate(batch)?.into_array(batch.num_rows()));
    let keys: Vec<_> = keys.try_collect()?;
    if keys.is_empty() {
        return Ok(0);
    }
    Ok(partition(&keys)?.ranges().last().map_or(0, |it| it.start))
}

impl ExecutionPlan for MeterExec {
    fn name(&self) -> &str {
        "MeterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.window.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.window]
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
        let input = self.window.children()[0].execute(partition, context.clone())?;
        let rows = match self.window.is::<WindowAggExec>() {
            true => by_groups(self.window.clone(), input.boxed(), context.clone()),
            false => run(&self.window, checked(input.boxed()), context.clone())?,
        };
        let rows = batch_size::metered(rows, &context);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}

impl DisplayAs for MeterExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Meter")
    }
}
