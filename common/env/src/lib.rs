//! What a node takes from its machine: files, memory, ports, settings and the time zone.

pub mod durable;
pub mod execution;
pub mod http;
pub mod log_file;
pub mod memory;
pub mod metrics;
pub mod settings;
pub mod time_zone;
pub mod tls;
