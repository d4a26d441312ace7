//! The sizes of batches on their way to a tablet.

use arrow::array::RecordBatch;

use crate::memory::batch_bytes;

/// About what an array takes on the heap besides its values.
const ARRAY_OVERHEAD_BYTES: usize = 256;

/// What a batch takes besides its rows. That is most of it if the rows are few and the columns many.
pub fn overhead_bytes(batch: &RecordBatch) -> usize {
    batch.num_columns() * ARRAY_OVERHEAD_BYTES
}

/// Slices a batch into pieces of at most `bytes_max`, or of one row. Gives each with its size.
pub fn split(batch: RecordBatch, bytes_max: usize) -> impl Iterator<Item = (RecordBatch, usize)> {
    let mut rest = vec![batch];
    std::iter::from_fn(move || {
        loop {
            let piece = rest.pop()?;
            let (rows, bytes) = (piece.num_rows(), batch_bytes(&piece));
            if bytes <= bytes_max || rows <= 1 {
                return Some((piece, bytes));
            }
            rest.push(piece.slice(rows / 2, rows - rows / 2));
            rest.push(piece.slice(0, rows / 2));
        }
    })
}

/// `bytes`, or one part in `divisor` of `mem_limit` if that is less.
pub(super) fn within_limit(bytes: usize, divisor: usize) -> usize {
    crate::memory::limit().map_or(bytes, |limit| bytes.min(limit / divisor))
}
