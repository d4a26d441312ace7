//! Keeps a tablet's replicas alike, and moves tablets into and out of backups.
//!
//! Replicas have no leader and normally do not talk to each other. The writer sends its rows to
//! all of them, and each applies the same commit feed. This module handles the exceptions:
//!
//! - `recovery` fetches what a stalled tablet is missing from the other replicas.
//! - `transfer` is the format in which writes and whole tablets travel.
//! - `snapshot` takes a tablet back to one version for a backup, and `restore` installs the result.
//! - `checksum` sums up a replica, so that a consistency check can compare it with the others.

mod checksum;
mod recovery;
mod restore;
mod snapshot;
mod transfer;

pub use checksum::replica_checksum;
pub use recovery::{ConnectToPeer, ReplicaRecovery};
pub use transfer::send;
