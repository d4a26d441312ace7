//! The part of a query that runs on both kinds of node: the plan node that reads tablets, the
//! threads and memory of queries, and the means of sending stages to backends.

pub mod distributed;
mod error;
mod exec;
mod join;
mod meter;
mod pair;
mod pool;
mod read;
mod removal;
mod runtime;
mod sort;
mod threads;
mod wide_rows;

pub use error::known_error;
pub use exec::ScanExec;
pub use join::SpillJoins;
pub use meter::MeterWindows;
pub use pair::{Group, Pairing};
pub use read::{Output, PartitionRead, TabletRead};
pub use removal::Removal;
pub use runtime::{Runtime, configure};
pub use threads::{THREAD_STACK_BYTES, execute};
pub use wide_rows::batch_rows;
