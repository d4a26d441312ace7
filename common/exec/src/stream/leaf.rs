//! Wraps streams in plan leaves, so that one of DataFusion's operators can be run on rows that we
//! already have.

use std::fmt;
use std::sync::{Arc, Mutex};

use arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use crate::stream::RowStream;

/// Wraps the rows in a plan leaf that can be executed once.
pub fn as_plan(rows: RowStream, schema: SchemaRef) -> Result<Arc<dyn ExecutionPlan>> {
    as_plan_of(vec![rows], schema)
}

/// Like [`as_plan`], for rows that came from `source` and are still in its order.
pub fn as_sorted_plan(
    rows: RowStream,
    source: &Arc<dyn ExecutionPlan>,
) -> Result<Arc<dyn ExecutionPlan>> {
    leaf(
        vec![rows],
        source.schema(),
        source.output_ordering().cloned(),
    )
}

/// Like [`as_plan`], with one output partition for each stream.
pub fn as_plan_of(streams: Vec<RowStream>, schema: SchemaRef) -> Result<Arc<dyn ExecutionPlan>> {
    leaf(streams, schema, None)
}

fn leaf(
    streams: Vec<RowStream>,
    schema: SchemaRef,
    order: Option<LexOrdering>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let inputs = streams.into_iter().map(|rows| {
        Arc::new(OneShotInput {
            schema: schema.clone(),
            rows: Mutex::new(Some(rows)),
        }) as _
    });
    let plan =
        StreamingTableExec::try_new(schema.clone(), inputs.collect(), None, order, false, None)?;
    Ok(Arc::new(plan))
}

struct OneShotInput {
    schema: SchemaRef,
    rows: Mutex<Option<RowStream>>,
}

impl PartitionStream for OneShotInput {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = self.rows.lock().ok().and_then(|mut rows| rows.take());
        let rows = rows.expect("an operator reads its input once");
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), rows))
    }
}

impl fmt::Debug for OneShotInput {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Input")
    }
}
