//! Lets a hash join be cancelled while it produces no rows.
//!
//! DataFusion's operator yields only when it wants more input. If a key has many matches that a
//! condition then rejects, one batch can keep it busy for hours.

use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::yield_now;

use crate::stream::RowStream;

const SLICE_TIME: Duration = Duration::from_millis(50);
const FIRST_SLICE_ROWS: usize = 256;

struct Pacer {
    rows: RowStream,
    rest: Option<RecordBatch>,
    slice_rows: usize,
    /// When the operator took the last slice. `yielded` is when its task last yielded.
    taken: Instant,
    yielded: Instant,
}

/// Cuts the probe side into slices that each take the operator a short time, and yields between
/// them.
pub(super) fn paced(rows: RowStream) -> RowStream {
    let now = Instant::now();
    let pace = Pacer {
        rows,
        rest: None,
        slice_rows: FIRST_SLICE_ROWS,
        taken: now,
        yielded: now,
    };
    let slices = stream::try_unfold(pace, async |mut pace| {
        let was_quick = pace.taken.elapsed() < SLICE_TIME;
        if pace.yielded.elapsed() > SLICE_TIME {
            yield_now().await;
            pace.yielded = Instant::now();
        }
        let batch = match pace.rest.take() {
            Some(rest) => rest,
            None => match pace.rows.try_next().await? {
                Some(batch) => batch,
                None => return Ok(None),
            },
        };
        let count = batch.num_rows();
        pace.slice_rows = match was_quick {
            true => pace.slice_rows.max(count.min(2 * pace.slice_rows)),
            false => pace.slice_rows.div_ceil(2),
        };
        let first = count.min(pace.slice_rows);
        pace.rest = (first < count).then(|| batch.slice(first, count - first));
        pace.taken = Instant::now();
        Ok(Some((batch.slice(0, first), pace)))
    });
    slices.fuse().boxed()
}
