//! Sorts a stream of batches within the query's memory, spilling to disk if needed.

use std::fmt;
use std::sync::{Arc, Mutex};

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::StreamExt;

use crate::read::Rows;

/// Sorts by the columns at the given positions. There must be at least one.
pub fn sorted(
    rows: Rows,
    schema: SchemaRef,
    by: impl IntoIterator<Item = (usize, SortOptions)>,
    context: Arc<TaskContext>,
) -> Result<Rows> {
    let order = by.into_iter().map(|(position, options)| {
        let column = Column::new(schema.field(position).name(), position);
        PhysicalSortExpr::new(Arc::new(column), options)
    });
    let order = LexOrdering::new(order).expect("there is a column to sort by");
    sorted_by(rows, schema, order, context)
}

pub fn sorted_by(
    rows: Rows,
    schema: SchemaRef,
    order: LexOrdering,
    context: Arc<TaskContext>,
) -> Result<Rows> {
    let sort = SortExec::new(order, as_plan(rows, schema)?);
    Ok(sort.execute(0, context)?.boxed())
}

/// Wraps the rows in a plan leaf that can be executed once.
pub fn as_plan(rows: Rows, schema: SchemaRef) -> Result<Arc<dyn ExecutionPlan>> {
    as_plan_of(vec![rows], schema)
}

/// Like [`as_plan`], for rows that came from `source` and are still in its order.
pub fn as_sorted_plan(
    rows: Rows,
    source: &Arc<dyn ExecutionPlan>,
) -> Result<Arc<dyn ExecutionPlan>> {
    leaf(
        vec![rows],
        source.schema(),
        source.output_ordering().cloned(),
    )
}

/// Like [`as_plan`], with one output partition for each stream.
pub fn as_plan_of(streams: Vec<Rows>, schema: SchemaRef) -> Result<Arc<dyn ExecutionPlan>> {
    leaf(streams, schema, None)
}

fn leaf(
    streams: Vec<Rows>,
    schema: SchemaRef,
    order: Option<LexOrdering>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let inputs = streams.into_iter().map(|rows| {
        Arc::new(Input {
            schema: schema.clone(),
            rows: Mutex::new(Some(rows)),
        }) as _
    });
    let plan =
        StreamingTableExec::try_new(schema.clone(), inputs.collect(), None, order, false, None)?;
    Ok(Arc::new(plan))
}

struct Input {
    schema: SchemaRef,
    rows: Mutex<Option<Rows>>,
}

impl PartitionStream for Input {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = self.rows.lock().ok().and_then(|mut rows| rows.take());
        let rows = rows.expect("an operator reads its input once");
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), rows))
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Input")
    }
}
