//! Buffers rows until their tablets' fragments are large enough to send.
//!
//! A batch that is scattered over thousands of tablets has only a row or two for each. Sending each
//! of those costs a message, and an array for each column. So such batches are collected first.

use std::collections::BTreeMap;
use std::mem;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use freshet_env::memory::{capped_by_limit, overhead_bytes};
use freshet_types::{Result, TabletId};

/// Rows for this many tablets or fewer are sent at once.
const UNBUFFERED_TABLETS_MAX: usize = 32;
/// Rows are also sent once the tablets have this many each, on average.
const FRAGMENT_ROWS_MIN: usize = 256;
/// Rows are also sent once they take this much memory, or `mem_limit / MEMORY_DIVISOR` if that is
/// less.
const BYTES_MAX: usize = 16 << 20;
const MEMORY_DIVISOR: usize = 32;

#[derive(Default)]
pub struct RowBuffer {
    batches: Vec<RecordBatch>,
    /// The positions of each tablet's rows, counted across all of `batches`.
    fragments: BTreeMap<TabletId, Vec<u32>>,
    rows: usize,
    bytes: usize,
}

impl RowBuffer {
    /// Adds a batch whose size is `bytes`. `fragments` gives the positions of each tablet's rows in
    /// it, in order.
    pub fn push(
        &mut self,
        batch: RecordBatch,
        bytes: usize,
        fragments: impl Iterator<Item = (TabletId, Vec<u32>)>,
    ) {
        for (tablet, rows) in fragments {
            let rows = rows.into_iter().map(|row| row + self.rows as u32);
            self.fragments.entry(tablet).or_default().extend(rows);
        }
        self.rows += batch.num_rows();
        self.bytes += bytes + overhead_bytes(&batch);
        self.batches.push(batch);
    }

    pub fn tablet_count(&self) -> usize {
        self.fragments.len()
    }

    /// Whether the buffered rows should be sent now.
    pub fn is_due(&self) -> bool {
        self.fragments.len() <= UNBUFFERED_TABLETS_MAX
            || self.rows >= self.fragments.len() * FRAGMENT_ROWS_MIN
            || self.bytes >= capped_by_limit(BYTES_MAX, MEMORY_DIVISOR)
    }

    /// Empties the buffer, and returns a batch for each tablet. A tablet's rows are copied only
    /// when the iterator reaches it.
    pub fn take(
        &mut self,
    ) -> Result<impl Iterator<Item = Result<(TabletId, RecordBatch)>> + Send + use<>> {
        let Self {
            mut batches,
            fragments,
            ..
        } = mem::take(self);
        let all = match batches.len() {
            0 | 1 => batches.pop(),
            _ => Some(concat_batches(batches[0].schema_ref(), &batches)?),
        };
        Ok(fragments.into_iter().map(move |(tablet, rows)| {
            let all = all.as_ref().expect("a fragment has rows");
            let fragment = match rows.len() == all.num_rows() {
                true => all.clone(),
                false => take_record_batch(all, &UInt32Array::from(rows))?,
            };
            Ok((tablet, fragment))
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
    fn scattered_rows_gather_into_fragments_that_keep_their_order() {
        const TABLETS: i64 = 100;
        let (mut buffer, mut next) = (RowBuffer::default(), 0);
        while next == 0 || !buffer.is_due() {
            let values: ArrayRef = Arc::new(Int64Array::from_iter_values(next..next + TABLETS));
            let batch = RecordBatch::try_from_iter([("n", values)]).unwrap();
            let fragments = (0..TABLETS).map(|row| (TabletId(row as u64), vec![row as u32]));
            buffer.push(batch, 8 * TABLETS as usize, fragments);
            next += TABLETS;
        }
        let fragments: Vec<_> = buffer.take().unwrap().map(Result::unwrap).collect();
        assert_eq!(fragments.len(), TABLETS as usize);
        for (tablet, fragment) in fragments {
            let values = fragment.column(0).as_primitive::<Int64Type>().values();
            let expected = (0..FRAGMENT_ROWS_MIN as i64).map(|row| row * TABLETS + tablet.0 as i64);
            assert!(values.iter().copied().eq(expected));
        }
        assert_eq!(buffer.take().unwrap().count(), 0);
    }
}
