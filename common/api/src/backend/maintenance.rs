//! The requests of maintenance: measuring a binlog so that retention can purge it, and compacting
//! tablets.

use freshet_types::{TabletId, Tso, TsoRange};

/// Asks for the size of the binlog records that one tablet has in a range of TSOs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BinlogSizeRequest {
    pub tablet: TabletId,
    /// The version to wait for, as in [`super::ScanRequest`].
    pub version: Tso,
    pub range: TsoRange,
    /// How many bytes at the start of the range to list commit by commit.
    pub listed_bytes: u64,
}

/// The size of a range of a tablet's binlog. Sizes are measured before compression, so replicas
/// nearly agree on them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BinlogSize {
    /// The first and the last commit that left a record.
    pub commits: Option<(Tso, Tso)>,
    pub bytes: u64,
    /// The oldest commits in order, each with its size. If there are very many, neighbours are
    /// merged: an entry then covers every commit since the previous entry.
    pub oldest: Vec<(Tso, u64)>,
}

/// Asks a backend to compact or index some tablets now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompactionRequest {
    pub tablets: Vec<TabletId>,
    pub goal: CompactionGoal,
    /// The backend applies the commit feed up to this TSO before it compacts.
    pub after: Tso,
    /// No reader has an older snapshot, as in [`crate::frontend::HeartbeatReply`].
    pub oldest_snapshot: Tso,
}

/// What a tablet's files are once a [`CompactionRequest`] is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompactionGoal {
    /// They have their secondary indexes. No rows are rewritten for that.
    Indexed,
    /// They are in the compressed format too.
    Compressed,
}
