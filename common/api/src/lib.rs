//! The two traits through which frontends and backends talk to each other, and their messages.

pub mod backend;
pub mod frontend;
pub mod ipc;
