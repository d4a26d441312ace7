//! The sizes of batches on their way to a tablet.

use arrow::array::{Array, RecordBatch};

/// About what an array takes on the heap besides its values.
const ARRAY_OVERHEAD_BYTES: usize = 256;

/// The size of a batch's own rows, leaving out the rest of any buffers that it is a slice of.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let sizes = batch.columns().iter().map(|column| {
        // The general way allocates, which shows in a commit of one row.
        if let (Some(width), None) = (column.data_type().primitive_width(), column.nulls()) {
            return width * column.len();
        }
        let size = column.to_data().get_slice_memory_size();
        size.unwrap_or_else(|_| column.get_buffer_memory_size())
    });
    sizes.sum()
}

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
