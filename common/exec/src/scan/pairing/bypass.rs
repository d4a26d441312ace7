//! Lets most rows bypass the pairing sort when there are few deletes or few appends.
//!
//! That is the usual case: a large table is truncated and a few rows follow, or a few rows are
//! deleted among many appends. The smaller side is read into memory. A row of the larger side whose
//! identity hashes differently from all of those rows has no partner, and needs no sorting.

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not};
use datafusion::common::HashSet;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use crate::stream::RowStream;

/// If both sides have more bytes than this, every row is sorted.
const FEW_BYTES_MAX: usize = 16 << 20;

/// Returns two streams: the rows that have no partner, and the rows that may have one. The caller
/// must poll both together, because reading the second is what feeds the first.
pub async fn bypass(
    one: RowStream,
    other: RowStream,
    identity: Vec<usize>,
) -> Result<(RowStream, RowStream)> {
    let (mut few, mut many) = (BufferedSide::new(one), BufferedSide::new(other));
    while few.read_ahead().await? {
        if few.bytes > many.bytes {
            (few, many) = (many, few);
        }
        if few.bytes > FEW_BYTES_MAX {
            let all = few.into_rows().chain(many.into_rows());
            return Ok((stream::empty().boxed(), all.boxed()));
        }
    }
    if few.batches.is_empty() {
        return Ok((many.into_rows(), stream::empty().boxed()));
    }
    let mut known = HashSet::new();
    for batch in &few.batches {
        known.extend(hashes(batch, &identity)?);
    }
    let split = move |batch: RecordBatch| {
        let hashes = hashes(&batch, &identity)?;
        let is_known =
            BooleanArray::from(Vec::from_iter(hashes.iter().map(|it| known.contains(it))));
        let unpaired = filter_record_batch(&batch, &not(&is_known)?)?;
        Ok((unpaired, filter_record_batch(&batch, &is_known)?))
    };
    let (sender, mut receiver) = mpsc::channel(1);
    let candidates = many.into_rows().and_then(move |batch| {
        let (halves, sender): (Result<_>, _) = (split(batch), sender.clone());
        async move {
            let (unpaired, candidates) = halves?;
            // The receiver is dropped only when the whole scan is, so a failed send loses nothing.
            let _ = sender.send(Ok(unpaired)).await;
            Ok(candidates)
        }
    });
    let unpaired = stream::poll_fn(move |task| receiver.poll_recv(task));
    let few = stream::iter(few.batches).map(Ok);
    Ok((unpaired.boxed(), few.chain(candidates).boxed()))
}

fn hashes(batch: &RecordBatch, identity: &[usize]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; batch.num_rows()];
    let columns = identity.iter().map(|position| batch.column(*position));
    create_hashes(columns, &RandomState::default(), &mut hashes)?;
    Ok(hashes)
}

struct BufferedSide {
    batches: Vec<RecordBatch>,
    bytes: usize,
    rest: RowStream,
}

impl BufferedSide {
    fn new(rest: RowStream) -> Self {
        Self {
            batches: Vec::new(),
            bytes: 0,
            rest,
        }
    }

    /// Buffers one more batch. Returns false at the end of the input.
    async fn read_ahead(&mut self) -> Result<bool> {
        let Some(batch) = self.rest.try_next().await? else {
            return Ok(false);
        };
        for column in batch.columns() {
            self.bytes += column.to_data().get_slice_memory_size()?;
        }
        self.batches.push(batch);
        Ok(true)
    }

    fn into_rows(self) -> RowStream {
        stream::iter(self.batches).map(Ok).chain(self.rest).boxed()
    }
}
