//! Freshet's backend: the storage engine that keeps rows and their change records (the binlog).
//!
//! A table is divided into tablets, and a backend holds replicas of many of them. It implements the
//! `Backend` trait, through which writers stage rows and readers scan tablets. It learns of commits
//! by following a frontend's commit feed. The crate may use the `common` crates, and never a crate
//! of the frontend.
//!
//! # Where to start
//!
//! Read the docs of `wal`, `storage::apply` and `tablet` to follow a write, then those of `scan` to
//! follow a read. Requests come in at [`BackendNode`], in `service`. Each module uses only those
//! below it in this table:
//!
//! | Module | Owns |
//! |---|---|
//! | `service` | The `Backend` trait's methods, following the feed, heartbeats and metrics |
//! | `replication` | Catching up from other replicas, backups and consistency checks |
//! | `compaction` | Rewriting a tablet's files in the background |
//! | `scan` | Reading rows and changes |
//! | `storage` | The set of tablets: handing commits to them, and checkpoints |
//! | `tablet` | One tablet's versions, binlog and manifest; merge on write; conflict checks |
//! | `wal` | Staged writes, and the write-ahead log that makes them durable |
//! | `segment` | Immutable sorted batches, in memory and in files |
//! | `resources` | Memory quotas, free disk space, directories and blocking threads |
//!
//! # The data directory
//!
//! ```text
//! identity               the backend's id, and its cluster's
//! log/                   staged writes, and the last checkpoint's feed position and stalled ops
//! log.synced             how far the log is synced
//! segments/ID.segment    segments of rows: staged, live, after-images or before-images
//! tablets/ID.manifest    which segments a tablet owns, and which of their rows count
//! ```
//!
//! Nothing depends on a clean shutdown. Every start loads the manifests, reads the staged writes
//! from the log and follows the feed from the last checkpoint.

mod compaction;
mod replication;
mod resources;
mod scan;
mod segment;
mod service;
mod storage;
mod tablet;
#[cfg(test)]
mod tests;
mod wal;

pub use service::BackendNode;
