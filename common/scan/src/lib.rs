//! The plan node that reads tablets. It runs on any node, since it reaches tablets only through
//! the `Backend` trait.

mod exec;
mod read;

pub use exec::ScanExec;
pub use read::{Output, PartitionRead, TabletRead};
