//! Drives real Freshet processes as a user would: by command line, MySQL protocol and HTTP.
//!
//! Nothing here links to the server's code. Everything blocks, so concurrent clients are threads.
//! The tests themselves are in `tests/suite`, and the SQL scripts in `cases`.

mod client;
mod cluster;
mod load;
mod machine;
mod node;
mod process;
pub mod script;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub use client::{Client, Reply, Rows, SqlError};
pub use cluster::{Cluster, Database, Topology};
pub use load::{Load, LoadReply, get};
pub use machine::Machine;
pub use node::Role;
pub use process::{EXIT_WITH_STDIN, Exit, Ports, Process, TOKEN_VARIABLE};

/// How long anything may take before it counts as hung. Generous, for busy machines.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The message of a panic that a test provokes. Any other panic in a node's log fails the test.
pub const REQUESTED_PANIC: &str = "a test asked for this panic";

/// Polls until `condition` holds, for at most [`PATIENCE`].
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while !condition()? {
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
