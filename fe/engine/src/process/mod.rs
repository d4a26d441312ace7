//! The process list: the connections, job runs and loads that SHOW PROCESSLIST lists and KILL
//! stops.
//!
//! `local.rs` keeps this frontend's processes, and `cluster_wide.rs` asks the other frontends for
//! theirs.

mod cluster_wide;
mod local;

pub use self::cluster_wide::ClusterProcesses;
pub use self::local::{
    KillScope, LocalProcesses, ProcessHandle, ProcessInfo, ProcessKind, RunningStatement,
};
