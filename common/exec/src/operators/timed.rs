//! Runs a copy of one of DataFusion's operators, and counts its time for EXPLAIN ANALYZE.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::Time;
use futures::{Stream, StreamExt};

use crate::stream::RowStream;

/// Runs one stream of an operator, and adds the time that it worked to `time`.
pub fn run_timed(
    operator: Arc<dyn ExecutionPlan>,
    partition: usize,
    context: Arc<TaskContext>,
    time: Time,
) -> Result<RowStream> {
    let timed = TimedOperator {
        rows: Some(operator.execute(partition, context)?),
        operator,
        partition,
        time,
    };
    Ok(timed.boxed())
}

struct TimedOperator {
    /// `None` only while this is being dropped.
    rows: Option<SendableRecordBatchStream>,
    operator: Arc<dyn ExecutionPlan>,
    partition: usize,
    time: Time,
}

impl Stream for TimedOperator {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let rows = self.rows.as_mut().expect("it has not been dropped");
        rows.poll_next_unpin(task)
    }
}

/// An operator works out its time when its stream is dropped.
impl Drop for TimedOperator {
    fn drop(&mut self) {
        self.rows = None;
        let metrics = self.operator.metrics().unwrap_or_default();
        let own = metrics
            .iter()
            .filter(|it| it.partition() == Some(self.partition));
        let times = own.filter(|it| it.value().name() == "elapsed_compute");
        let nanoseconds: usize = times.map(|it| it.value().as_usize()).sum();
        self.time
            .add_duration(Duration::from_nanos(nanoseconds as u64));
    }
}
