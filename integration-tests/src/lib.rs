//! The test harness. It drives real Freshet processes as a user would: by command line, MySQL
//! protocol and HTTP.
//!
//! The harness does not call the server's code. Every call blocks, so concurrent clients are
//! threads. The tests themselves are in `tests/suite`, and the SQL scripts in `cases`. Start
//! reading at [`Cluster`].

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

pub use client::{Client, SqlError, SqlReply, TextRows};
pub use cluster::{Cluster, Database, Topology};
pub use load::{HttpLoad, HttpReply, get};
pub use machine::SimulatedMachine;
pub use node::TestNodeRole;
pub use process::{ChildProcess, EXIT_WITH_STDIN, ProcessOutput, TOKEN_VARIABLE, TestPorts};

/// How long anything may take before it counts as hung. It is generous, to suit busy machines.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// The message of a panic that a test provokes. Any other panic in a node's log fails the test.
pub const REQUESTED_PANIC: &str = "a test asked for this panic";

/// Polls until `condition` holds, for at most [`TEST_TIMEOUT`].
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition()? {
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
