//! Runs the copies of DataFusion's join operator that do a join's work.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::UnboundedMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::Time;

use crate::operators::timed::run_timed;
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
        run_timed(operator, partition, context, self.time.clone())
    }
}
