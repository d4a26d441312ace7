//! Streams and their offsets.

use freshet_api::backend::ChangeMode;
use freshet_types::{DatabaseId, StreamId, TableId, Tso};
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
    /// As cluster version 1 has it. It counts only while `on_truncate` is `None`.
    pub stale_on_truncate: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_truncate: Option<OnTruncate>,
    pub comment: String,
    /// Rises when the stream is moved or turns stale, which voids the batches that are open.
    pub generation: u64,
    /// Why its window no longer accounts for the table's changes.
    pub stale: Option<String>,
    /// Its database is in the recycle bin. Lookups do not find it, but its offsets still count.
    #[serde(default)]
    pub is_recycled: bool,
}

/// What a stream makes of the rows that TRUNCATE, INSERT OVERWRITE and DROP PARTITION remove.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnTruncate {
    Delete,
    Ignore,
    Stale,
}

impl Stream {
    pub fn on_truncate(&self) -> OnTruncate {
        self.on_truncate.unwrap_or(match self.stale_on_truncate {
            true => OnTruncate::Stale,
            false => OnTruncate::Ignore,
        })
    }

    /// Whether it reads removed rows as deletes. One that turns stale does so after a SEEK back.
    pub fn sees_removed_rows(&self) -> bool {
        self.on_truncate() != OnTruncate::Ignore
    }
}

impl OnTruncate {
    pub fn name(self) -> &'static str {
        match self {
            Self::Delete => "delete",
            Self::Ignore => "ignore",
            Self::Stale => "stale",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        let mut all = [Self::Delete, Self::Ignore, Self::Stale].into_iter();
        all.find(|it| it.name().eq_ignore_ascii_case(name))
    }
}

/// How far a stream has consumed one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offset {
    pub position: Position,
    /// The last commit that consumed the partition, even an empty window of it.
    pub consumed_by: Option<Tso>,
    /// Where a batch ends that was sent to a client and not acknowledged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivered: Option<Tso>,
}

impl Offset {
    /// The stream needs the records after this. `None` if it owes rows as they will stand.
    pub fn start(self) -> Option<Tso> {
        match self.position {
            Position::Start => Some(Tso::ZERO),
            Position::OwesInitialRows => self.delivered,
            Position::At(tso) => Some(tso),
        }
    }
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
