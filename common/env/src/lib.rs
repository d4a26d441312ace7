//! What a node needs from the machine that it runs on: files, memory, ports, settings and the time
//! zone. Frontends and backends both build on it.
//!
//! It uses only `freshet-types`, and knows nothing of tablets or SQL. The modules are mostly
//! independent. Start with [`durable`] for how anything reaches the disk, and with [`execution`]
//! and [`memory`] for how statements share a node.

pub mod durable;
pub mod execution;
pub mod http;
pub mod log_file;
pub mod memory;
pub mod metrics;
pub mod settings;
pub mod time_zone;
pub mod tls;
