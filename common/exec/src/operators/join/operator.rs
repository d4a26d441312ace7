//! Runs the copies of DataFusion's join operator that do a join's work.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::memory_pool::UnboundedMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::Time;
use futures::{Stream, StreamExt};

use crate::runtime::task_context;
use crate::stream::RowStream;
use crate::stream::batch_size::batch_rows;

/// What all the operators of one join share.
#[derive(Clone)]
pub(super) struct JoinOperators {
    /// The query's own context.
    pub context: Arc<TaskContext>,
    /// The time that the finished operators have worked.
    pub time: Time,
}

impl JoinOperators {
    /// Runs one stream of an operator. Its memory must already be reserved, so its pool is
    /// unbounded. It may repeat one row throughout a batch, so the batch size is reduced to suit
    /// rows of `row_bytes`.
    pub fn run(
        &self,
        operator: Arc<dyn ExecutionPlan>,
        partition: usize,
        row_bytes: usize,
    ) -> Result<RowStream> {
        let mut environment = RuntimeEnv::clone(&self.context.runtime_env());
        environment.memory_pool = Arc::new(UnboundedMemoryPool::default());
        let mut config = self.context.session_config().clone();
        let rows = batch_rows(row_bytes, config.batch_size());
        if rows < config.batch_size() {
            config = config.with_batch_size(rows);
        }
        let context = task_context(config, Arc::new(environment));
        let timed = TimedOperator {
            rows: Some(operator.execute(partition, context)?),
            operator,
            partition,
            time: self.time.clone(),
        };
        Ok(timed.boxed())
    }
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
