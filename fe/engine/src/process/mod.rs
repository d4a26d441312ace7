//! The process list: the connections, job runs and loads that SHOW PROCESSLIST lists and KILL
//! stops.
//!
//! `local.rs` keeps those of this frontend, and `cluster_wide.rs` reaches those of the others.

mod cluster_wide;
mod local;

pub use self::cluster_wide::ClusterProcesses;
pub use self::local::{
    KillScope, LocalProcesses, ProcessHandle, ProcessInfo, ProcessKind, RunningStatement,
};
