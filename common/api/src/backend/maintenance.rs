//! What frontends ask of backends in order to clean up binlogs and to compact tablets.

use freshet_types::{TabletId, Tso, Window};

/// A question about the records that one tablet has in a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weighing {
    pub tablet: TabletId,
    /// As in [`crate::backend::Scan`].
    pub version: Tso,
    pub window: Window,
    /// How much of the window's start to list commit by commit.
    pub listed_bytes: u64,
}

/// Sizes are those before compression, so replicas nearly agree on them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    /// The first and the last commit that left a record.
    pub commits: Option<(Tso, Tso)>,
    pub bytes: u64,
    /// The oldest commits in order, with their sizes. Where there are very many, an entry also
    /// stands for those since the entry before it.
    pub oldest: Vec<(Tso, u64)>,
}

/// An order to rewrite some tablets now, in the compressed format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compaction {
    pub tablets: Vec<TabletId>,
    /// The feed is applied up to here first.
    pub after: Tso,
    /// As in [`crate::frontend::HeartbeatReply`].
    pub oldest_snapshot: Tso,
}
