//! Measures the memory that Arrow batches take, and splits those that are too large.

use arrow::array::{Array, RecordBatch};

/// About what an array takes on the heap besides its values.
const ARRAY_OVERHEAD_BYTES: usize = 256;

/// The size of a batch's own rows, leaving out the rest of any buffers that it is a slice of.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let sizes = batch.columns().iter().map(|column| {
        // Arrow's general method allocates, which is a measurable cost in a commit of one row.
        if let (Some(width), None) = (column.data_type().primitive_width(), column.nulls()) {
            return width * column.len();
        }
        let size = column.to_data().get_slice_memory_size();
        size.unwrap_or_else(|_| column.get_buffer_memory_size())
    });
    sizes.sum()
}

/// The memory that a batch takes besides its values. It dominates when a batch has few rows and
/// many columns.
pub fn overhead_bytes(batch: &RecordBatch) -> usize {
    batch.num_columns() * ARRAY_OVERHEAD_BYTES
}

/// Slices a batch into pieces of at most `bytes_max`, and returns each with its size. A single row
/// is never split, so it may be larger.
pub fn split_batch(
    batch: RecordBatch,
    bytes_max: usize,
) -> impl Iterator<Item = (RecordBatch, usize)> {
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
