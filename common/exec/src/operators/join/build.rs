//! The build side of a join, which is the input that is held in memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use freshet_env::memory::{SMALL_WORK_BYTES_MAX, batch_bytes};
use futures::{StreamExt, TryStreamExt, stream};

use crate::runtime::pool::JOIN_CONSUMER;
use crate::stream::RowStream;
use crate::stream::batch_size::{batch_rows, text_bytes_max};

/// The estimated bytes that a hash table takes for each row.
const ENTRY_BYTES: usize = 40;

pub(super) struct BuildSide {
    pub batches: Vec<RecordBatch>,
    /// The memory for the batches, and for the join operator that will consume them.
    pub reservation: MemoryReservation,
    /// Whether the input has no more rows after these batches.
    pub is_last: bool,
}

impl BuildSide {
    /// Reads batches until the input ends or memory runs out. It takes at least one batch, if there
    /// is one.
    pub async fn gather(rows: &mut RowStream, context: &TaskContext) -> Result<Self> {
        let mut build = Self {
            batches: Vec::new(),
            reservation: MemoryConsumer::new(JOIN_CONSUMER).register(context.memory_pool()),
            is_last: false,
        };
        while let Some(batch) = rows.try_next().await? {
            // The join operator concatenates the batches, so each counts twice.
            let bytes = 2 * batch_bytes(&batch) + ENTRY_BYTES * batch.num_rows();
            build.batches.push(batch);
            match build.reservation.try_grow(bytes) {
                Ok(()) => {}
                // If even this little memory is refused, splitting the input would not help.
                Err(cause) if build.reservation.size() + bytes <= SMALL_WORK_BYTES_MAX => {
                    return Err(cause);
                }
                Err(_) => return Ok(build),
            }
        }
        build.is_last = true;
        Ok(build)
    }

    pub fn text_bytes_max(&self) -> usize {
        self.batches.iter().map(text_bytes_max).max().unwrap_or(0)
    }

    pub fn take_rows(&mut self) -> RowStream {
        stream::iter(std::mem::take(&mut self.batches))
            .map(Ok)
            .boxed()
    }

    /// Keeps the reservation until the joined rows are dropped.
    pub fn hold_during(self, joined: RowStream) -> RowStream {
        let reservation = self.reservation;
        joined.inspect(move |_| _ = &reservation).boxed()
    }
}

/// Cuts the rows into blocks that fit in memory, and joins each block. An empty input makes one
/// empty block. This is correct only if each row's result does not depend on the other rows of its
/// side.
pub(super) fn in_blocks<F>(
    rows: RowStream,
    context: Arc<TaskContext>,
    join: impl Fn(BuildSide) -> F + Clone + Send + 'static,
) -> RowStream
where
    F: Future<Output = Result<RowStream>> + Send + 'static,
{
    let next_block = move |rest: Option<RowStream>| {
        let (context, join) = (context.clone(), join.clone());
        async move {
            let Some(mut rest) = rest else {
                return Ok::<_, DataFusionError>(None);
            };
            let build = BuildSide::gather(&mut rest, &context).await?;
            let rest = (!build.is_last).then_some(rest);
            Ok(Some((join(build).await?, rest)))
        }
    };
    stream::try_unfold(Some(rows), next_block)
        .try_flatten()
        .boxed()
}

/// Returns a context for a join operator whose memory is already reserved, so its pool is
/// unbounded. The operator may repeat one row throughout a batch, so the batch size is reduced to
/// suit rows of `row_bytes`.
pub(super) fn operator_context(context: &TaskContext, row_bytes: usize) -> Arc<TaskContext> {
    let mut environment = RuntimeEnv::clone(&context.runtime_env());
    environment.memory_pool = Arc::new(UnboundedMemoryPool::default());
    let mut config = context.session_config().clone();
    let rows = batch_rows(row_bytes, config.batch_size());
    if rows < config.batch_size() {
        config = config.with_batch_size(rows);
    }
    Arc::new(TaskContext::new(
        None,
        String::new(),
        config,
        Default::default(),
        Default::default(),
        Default::default(),
        Default::default(),
        Arc::new(environment),
    ))
}
