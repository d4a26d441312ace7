//! Runs query plans, on both frontends and backends. The planner builds a DataFusion plan, and this
//! crate supplies the nodes, threads and memory that it runs with.
//!
//! Each module uses only those below it in this table:
//!
//! | Module | What it owns |
//! |---|---|
//! | [`distributed`] | Sending the stages of a large query to backends |
//! | `execute` | Starting a plan and streaming its rows |
//! | `analyze` | Describing a plan that has run |
//! | `operators` | Joins that spill and prune, memory limits for windows, temporary tables |
//! | `scan` | Pruning, estimating and reading tablets |
//! | `stream` | Streams of batches: their size, sorting and spill files |
//! | `runtime` | The threads, memory pool and spill directory that queries share |
//! | `error` | DataFusion's errors as ours |
//!
//! This crate may use the other crates in `common` except `load`, and nothing in `fe` or `be`.
//! Start reading at `scan/mod.rs`, which explains its part of the read path.

mod analyze;
pub mod distributed;
mod error;
mod execute;
mod operators;
mod runtime;
mod scan;
mod stream;

pub use analyze::describe_run;
pub use error::known_error;
pub use execute::execute;
pub use operators::barrier::BarrierExec;
pub use operators::counted::CountedTable;
pub use operators::few_groups::expect_few_groups;
pub use operators::join::{SpillJoins, widens_exactly};
pub use operators::temporary::TemporaryTable;
pub use operators::window::meter_window;
pub use runtime::threads::THREAD_STACK_BYTES;
pub use runtime::{QueryRuntime, configure, task_context};
pub use scan::{
    Pairing, PairingGroup, PartitionRead, PartitionRemoval, ScanExec, ScanOutput, ScanProvider,
    ScanSelection, ScanSize, ScanTarget, TabletRead, TabletSource, estimate,
};
pub use stream::batch_size::{batch_rows, batch_size};
