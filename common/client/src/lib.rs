//! Writing to and reading from a tablet's replicas. This crate hides replication from the code that
//! runs statements and loads, on a frontend or on a backend.
//!
//! - [`mod@write`] routes rows to tablets and stages them on a majority of each tablet's replicas.
//!   It is the first step of every commit, and the place to start reading.
//! - [`failover`] reads from any one replica, and moves to another if that one fails or is slow.
//!
//! It may use `freshet-types`, `freshet-env`, `freshet-api` and `freshet-rpc`. It knows nothing of
//! the catalog or of Raft: its callers tell it where the replicas are.

pub mod failover;
#[cfg(test)]
mod tests;
pub mod write;
