//! The part of a query that runs on both kinds of node: the plan node that reads tablets, the
//! threads and memory of queries, and the means of sending stages to backends.

mod barrier;
pub mod distributed;
mod error;
mod exec;
mod join;
mod pair;
mod pool;
mod read;
mod removal;
mod runtime;
mod sort;
mod temporary;
mod threads;
mod wide_rows;
mod window;

pub use barrier::BarrierExec;
pub use error::known_error;
pub use exec::ScanExec;
pub use join::SpillJoins;
pub use pair::{Group, Pairing};
pub use read::{Output, PartitionRead, TabletRead};
pub use removal::Removal;
pub use runtime::{Runtime, configure};
pub use temporary::TemporaryTable;
pub use threads::{THREAD_STACK_BYTES, execute};
pub use wide_rows::{batch_rows, batch_size};
pub use window::meter_window;
