//! Streams and their offsets.

use freshet_common::backend::ChangeMode;
use freshet_common::{DatabaseId, StreamId, TableId, Tso};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub id: StreamId,
    pub database: DatabaseId,
    pub name: String,
    /// The base table, which may have been dropped.
    pub table: TableId,
    pub mode: ChangeMode,
    pub show_initial_rows: bool,
    pub stale_on_truncate: bool,
    pub comment: String,
    /// Rises when the stream is moved or turns stale, which voids the batches that are open.
    pub generation: u64,
    /// Why its window no longer accounts for the table's changes.
    pub stale: Option<String>,
}

/// How far a stream has consumed one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offset {
    pub position: Position,
    /// The last commit that consumed the partition, even an empty window of it.
    pub consumed_by: Option<Tso>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    /// The window is all of the partition's records.
    #[default]
    Start,
    /// The next batch is the partition's rows as they stand.
    OwesInitialRows,
    /// The window is the records after this TSO.
    At(Tso),
}

impl Position {
    /// Where a stream stands once it has consumed a partition up to `head`.
    pub fn caught_up(head: Option<Tso>) -> Self {
        head.map_or(Self::Start, Self::At)
    }

    pub fn tso(self) -> Option<Tso> {
        match self {
            Self::At(tso) => Some(tso),
            Self::Start | Self::OwesInitialRows => None,
        }
    }
}
