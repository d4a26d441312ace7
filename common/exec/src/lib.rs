//! Runs query plans, on both frontends and backends. The planner builds a DataFusion plan, and this
//! crate supplies the nodes, threads and memory that it runs with.
//!
//! Each module uses only those below it:
//!
//! | Module | What it owns |
//! |---|---|
//! | [`distributed`] | Sending the stages of a large query to backends |
//! | `execute` | Starting a plan and streaming its rows |
//! | `scan` | The plan node that reads tablets |
//! | `operators` | Joins that spill, memory limits for window functions, temporary tables |
//! | `stream` | Streams of batches: their size, sorting and spill files |
//! | `runtime` | The threads, memory pool and spill directory that queries share |
//! | `error` | DataFusion's errors as ours |
//!
//! This crate may use the other crates in `common` except `load`, and nothing in `fe` or `be`.
//! Start reading at `scan/mod.rs`, which explains its part of the read path.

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
