//! Running a query's stages on backends, through datafusion-distributed.
//!
//! Task n of every stage goes to the nth worker, and each scan gives that task the tablets that the
//! worker holds. That only saves traffic: a scan reaches tablets through the `Backend` trait, so it
//! gives the same rows wherever it runs.

mod codec;
mod coordinator;
mod exchange;
mod peers;
mod warnings;
mod worker;
mod write;

pub use coordinator::{Coordinator, describe, is_staged};
pub use peers::Peers;
pub use warnings::RemoteWarnings;
pub use worker::add_worker;
pub use write::{Sink, TaskReceipt, writes_on_backends};
