//! Rows that wait to be sent to their tablets.
//!
//! A batch that is spread over thousands of tablets has a row or two for each, and every share
//! costs a message and an array for each column. So such batches gather until the shares are worth
//! sending.

use std::collections::BTreeMap;
use std::mem;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use freshet_env::memory::{overhead_bytes, within_limit};
use freshet_types::{Result, TabletId};

/// Rows for this many tablets or fewer never wait.
const UNBUFFERED_TABLETS_MAX: usize = 32;
/// Nor do shares that have this many rows on average.
const SHARE_ROWS: usize = 256;
const BYTES_MAX: usize = 16 << 20;
const MEMORY_DIVISOR: usize = 32;

#[derive(Default)]
pub struct RowBuffer {
    batches: Vec<RecordBatch>,
    /// Each tablet's rows, numbered across the batches.
    shares: BTreeMap<TabletId, Vec<u32>>,
    rows: usize,
    bytes: usize,
}

impl RowBuffer {
    /// Adds a batch of `bytes`, with each tablet's rows of it in order.
    pub fn push(
        &mut self,
        batch: RecordBatch,
        bytes: usize,
        shares: impl Iterator<Item = (TabletId, Vec<u32>)>,
    ) {
        for (tablet, rows) in shares {
            let rows = rows.into_iter().map(|row| row + self.rows as u32);
            self.shares.entry(tablet).or_default().extend(rows);
        }
        self.rows += batch.num_rows();
        self.bytes += bytes + overhead_bytes(&batch);
        self.batches.push(batch);
    }

    pub fn is_due(&self) -> bool {
        self.shares.len() <= UNBUFFERED_TABLETS_MAX
            || self.rows >= self.shares.len() * SHARE_ROWS
            || self.bytes >= within_limit(BYTES_MAX, MEMORY_DIVISOR)
    }

    /// Empties the buffer. Each share is copied only when it is asked for.
    pub fn take(
        &mut self,
    ) -> Result<impl Iterator<Item = Result<(TabletId, RecordBatch)>> + Send + use<>> {
        let Self {
            mut batches,
            shares,
            ..
        } = mem::take(self);
        let all = match batches.len() {
            0 | 1 => batches.pop(),
            _ => Some(concat_batches(batches[0].schema_ref(), &batches)?),
        };
        Ok(shares.into_iter().map(move |(tablet, rows)| {
            let all = all.as_ref().expect("a share has rows");
            let share = match rows.len() == all.num_rows() {
                true => all.clone(),
                false => take_record_batch(all, &UInt32Array::from(rows))?,
            };
            Ok((tablet, share))
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, AsArray, Int64Array};
    use arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn scattered_rows_gather_into_shares_that_keep_their_order() {
        const TABLETS: i64 = 100;
        let (mut buffer, mut next) = (RowBuffer::default(), 0);
        while next == 0 || !buffer.is_due() {
            let values: ArrayRef = Arc::new(Int64Array::from_iter_values(next..next + TABLETS));
            let batch = RecordBatch::try_from_iter([("n", values)]).unwrap();
            let shares = (0..TABLETS).map(|row| (TabletId(row as u64), vec![row as u32]));
            buffer.push(batch, 8 * TABLETS as usize, shares);
            next += TABLETS;
        }
        let shares: Vec<_> = buffer.take().unwrap().map(Result::unwrap).collect();
        assert_eq!(shares.len(), TABLETS as usize);
        for (tablet, share) in shares {
            let values = share.column(0).as_primitive::<Int64Type>().values();
            let expected = (0..SHARE_ROWS as i64).map(|row| row * TABLETS + tablet.0 as i64);
            assert!(values.iter().copied().eq(expected));
        }
        assert_eq!(buffer.take().unwrap().count(), 0);
    }
}
