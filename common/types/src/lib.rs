//! The vocabulary that every other crate shares: ids, TSOs, schemas, values, partitions and errors.

pub mod access;
mod cluster_version;
mod error;
mod ids;
pub mod partition;
mod password;
pub mod schema;
mod tso;
pub mod value;

pub use cluster_version::ClusterVersion;
pub use error::{Error, ErrorKind, Result};
pub use ids::*;
pub use password::Password;
pub use tso::{Tso, Window};
