//! Freshet's backend: the storage engine behind [`freshet_common::backend::Backend`].
//!
//! A write is *staged* (`stage`) as sorted runs, in the log or in files. When the feed names it in a
//! commit, each tablet (`tablet`) *merges* it (`merge`): the rows that it replaces are marked dead
//! and the changes are recorded. Scans (`scan`) read an immutable state, so they neither merge nor
//! block apply. A `checkpoint` saves every tablet's manifest and purges the log, and
//! `compact` rewrites files in the background.
//!
//! A tablet that lacks a write or is damaged *stalls*, while the others go on. It `recover`s by
//! fetching the write, or the whole tablet, from a peer as a `parcel`. A `backup` holds parcels too.
//!
//! ```text
//! identity               the backend's id, and its cluster's
//! log/                   staged writes, and the last checkpoint's feed position and stalled jobs
//! log.synced             how far the log is synced
//! segments/ID.segment    rows: staged, live, after-images or before-images
//! tablets/ID.manifest    which segments a tablet owns, and which of their rows count
//! ```
//!
//! There is no clean shutdown to depend on. Every start loads the manifests, reads the staged writes
//! from the log and follows the feed from the last checkpoint.

mod audit;
mod backup;
mod checkpoint;
mod compact;
mod conflict;
mod count;
mod merge;
mod metrics;
mod node;
mod parcel;
mod recover;
mod room;
mod run;
mod scan;
mod scrub;
mod segment;
mod stage;
mod storage;
mod tablet;
#[cfg(test)]
mod tests;
mod weigh;

use std::fs;
use std::path::{Path, PathBuf};

use freshet_common::{Error, Result, durable};

pub use node::Node;

/// Creates a directory if need be, and lists it. It is synced first, since a killed process may have
/// left names that are visible but not durable.
fn list_directory(directory: &Path) -> Result<Vec<PathBuf>> {
    durable::create_directory(directory)?;
    durable::sync_directory(directory)?;
    fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|cause| Error::io(directory.display(), cause))
}
