//! Freshet's backend: the storage engine behind [`freshet_api::backend::Backend`].
//!
//! A write is *staged* (`stage`) as sorted runs, in the log or in files. When the feed names it in a
//! commit (`apply`), each `tablet` *merges* it (`merge`): the rows that it replaces are marked dead
//! and the changes are recorded. Scans (`scan`) read an immutable state, so they neither merge nor
//! block apply. A `checkpoint` saves every tablet's manifest and purges the log, and
//! `compact` rewrites files in the background. Each buffer and cache has a `quota` of memory.
//!
//! A tablet that lacks a write or is damaged *stalls*, while the others go on. It `recover`s by
//! fetching the write, or the whole tablet, from a peer as a `parcel`. A `backup` holds parcels too.
//!
//! ```text
//! identity               the backend's id, and its cluster's
//! log/                   staged writes, and the last checkpoint's feed position and stalled jobs
//! log.synced             how far the log is synced
//! segments/ID.segment    segments of rows: staged, live, after-images or before-images
//! tablets/ID.manifest    which segments a tablet owns, and which of their rows count
//! ```
//!
//! There is no clean shutdown to depend on. Every start loads the manifests, reads the staged writes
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

pub use service::Node;
