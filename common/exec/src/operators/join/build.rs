//! The build side of a join, which is the input that is held in memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use freshet_env::memory::{SMALL_WORK_BYTES_MAX, batch_bytes};
use futures::{StreamExt, TryStreamExt, stream};

use crate::runtime::pool::JOIN_CONSUMER;
use crate::stream::RowStream;
use crate::stream::batch_size::text_bytes_max;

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
        Self::gather_up_to(rows, usize::MAX, context).await
    }

    /// Like [`Self::gather`], but also stops once it has more than `rows_max` rows.
    pub async fn gather_up_to(
        rows: &mut RowStream,
        rows_max: usize,
        context: &TaskContext,
    ) -> Result<Self> {
        let mut count = 0;
        let mut build = Self {
            batches: Vec::new(),
            reservation: MemoryConsumer::new(JOIN_CONSUMER).register(context.memory_pool()),
            is_last: false,
        };
        while let Some(batch) = rows.try_next().await? {
            // The join operator concatenates the batches, so each counts twice.
            let bytes = 2 * batch_bytes(&batch) + ENTRY_BYTES * batch.num_rows();
            count += batch.num_rows();
            build.batches.push(batch);
            match build.reservation.try_grow(bytes) {
                Ok(()) if count > rows_max => return Ok(build),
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

/// Returns the text in the widest row of the next batch, and leaves the batch in the stream.
pub(super) async fn peek_text_bytes(rows: &mut RowStream) -> Result<usize> {
    let mut rest = std::mem::replace(rows, stream::empty().boxed());
    let Some(first) = rest.try_next().await? else {
        return Ok(0);
    };
    let bytes = text_bytes_max(&first);
    *rows = stream::iter([Ok(first)]).chain(rest).boxed();
    Ok(bytes)
}
