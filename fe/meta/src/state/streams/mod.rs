//! Streams, which let a consumer read each change to a table exactly once.
//!
//! A stream stores no rows. It has an offset in each partition of its table, and its next batch is
//! the binlog records between those offsets and the partitions' heads. Offsets move in the same
//! commit as the writes that the consumer makes from the batch, which is what [`consume`] does.
//! Reading and consuming look only at the partitions that [`backlog_index`] lists.
//!
//! A stream is *stale* when the records after its offsets no longer account for the changes to its
//! table. A SEEK, or a reset that reads the table's rows afresh, makes it usable again.

mod backlog_index;
mod consume;
mod lifecycle;
mod offset;
mod progress;
mod seek;
mod stream;
#[cfg(test)]
mod tests;

pub(crate) use self::backlog_index::BacklogIndex;
pub use self::consume::{OffsetMove, StreamConsumption};
pub use self::offset::{StreamOffset, StreamPosition};
pub use self::progress::{PartitionProgress, WholeConsumption};
pub use self::seek::SeekTarget;
pub use self::stream::{OnTruncate, Stream};
