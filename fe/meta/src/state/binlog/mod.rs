//! Which part of each table's history is still readable.
//!
//! Backends store the binlog's records. The state machine decides when they may be purged
//! ([`retention`]), and keeps the removed partitions whose rows are read as deletes ([`retired`]).

mod retention;
mod retired;

pub use self::retention::BinlogPurge;
pub use self::retired::RetiredPartition;
