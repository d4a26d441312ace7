//! Tools for streams of record batches, which the scan and the operators share.

pub mod batch_size;
pub mod leaf;
pub mod sort;
pub mod spill;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;

/// A stream of record batches. It does not carry its schema.
pub(crate) type RowStream = BoxStream<'static, datafusion::error::Result<RecordBatch>>;
