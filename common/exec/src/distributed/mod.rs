//! Runs a large query on the backends, through datafusion-distributed.
//!
//! The frontend's [`QueryCoordinator`] cuts a plan into *stages* wherever rows are repartitioned.
//! Each stage runs as one or more *tasks* on *workers*, which are the backends chosen for the
//! query. `codec` sends them the plan, `worker` runs it, and `exchange` carries rows between
//! stages.
//!
//! Task n of every stage goes to the nth worker, and each scan gives that task the tablets of which
//! the worker has replicas. That only saves traffic. A scan reaches tablets through the `Backend`
//! trait, so it gives the same rows wherever it runs.

mod codec;
mod coordinator;
mod exchange;
mod peers;
mod warnings;
mod worker;
mod write;

pub use coordinator::{QueryCoordinator, describe, is_distributed};
pub use peers::WorkerConnections;
pub use warnings::RemoteWarnings;
pub use worker::add_worker;
pub use write::{DistributedSink, TaskReceipt, writes_on_backends};
