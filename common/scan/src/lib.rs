//! The part of a query that runs on both kinds of node: the plan node that reads tablets, and the
//! means of sending stages to backends.

pub mod distributed;
mod exec;
mod meter;
mod pair;
mod pool;
mod read;
mod removal;
mod runtime;
mod sort;

pub use exec::ScanExec;
pub use meter::MeterWindows;
pub use pair::{Group, Pairing};
pub use read::{Output, PartitionRead, TabletRead};
pub use removal::Removal;
pub use runtime::{configure, runtime};
