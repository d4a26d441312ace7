//! A stream's entry in the catalog, and the lookups that find it.

use std::sync::Arc;

use freshet_api::backend::ChangeMode;
use freshet_types::{DatabaseId, Result, StreamId, TableId, error};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stream {
    pub id: StreamId,
    pub database: DatabaseId,
    pub name: String,
    /// The base table, which may have been dropped.
    pub table: TableId,
    pub mode: ChangeMode,
    pub show_initial_rows: bool,
    /// The setting as cluster version 1 stores it. It applies only while `on_truncate` is `None`.
    pub stale_on_truncate: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_truncate: Option<OnTruncate>,
    pub comment: String,
    /// Rises when a SEEK moves the stream or it turns stale. A batch that was read at an earlier
    /// generation cannot commit.
    pub generation: u64,
    /// If the stream is stale, the reason why its records no longer account for the table's
    /// changes.
    pub stale: Option<String>,
    /// Whether the stream's database is in the recycle bin. Lookups then skip the stream, but its
    /// offsets still hold back retention.
    #[serde(default)]
    pub is_recycled: bool,
}

/// How a stream treats the rows that TRUNCATE, INSERT OVERWRITE and DROP PARTITION remove.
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

    /// Whether the stream reads removed rows as deletes. A stream that turns stale on a truncation
    /// also does, once a SEEK has moved it back before the truncation.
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

impl MetaState {
    pub fn streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams.values().filter(|stream| !stream.is_recycled)
    }

    pub fn streams_on(&self, table: TableId) -> impl Iterator<Item = &Arc<Stream>> {
        self.all_streams_on(table)
            .filter(|stream| !stream.is_recycled)
    }

    /// The streams on a table, including those in the recycle bin.
    pub(crate) fn all_streams_on(&self, table: TableId) -> impl Iterator<Item = &Arc<Stream>> {
        let ids = self.backlog_index.streams_on(table);
        ids.map(|id| &self.streams[&id])
    }

    /// The streams whose unconsumed records must be kept. Those in the recycle bin are included.
    pub(crate) fn non_stale_streams_on(
        &self,
        table: TableId,
    ) -> impl Iterator<Item = &Arc<Stream>> {
        self.all_streams_on(table)
            .filter(|stream| stream.stale.is_none())
    }

    pub fn stream(&self, id: StreamId) -> Result<&Arc<Stream>> {
        let stream = self.streams.get(&id).filter(|stream| !stream.is_recycled);
        stream.ok_or_else(|| error!(UnknownTable, "Unknown table: the stream has been dropped"))
    }

    pub(crate) fn stream_mut(&mut self, id: StreamId) -> Result<&mut Stream> {
        self.stream(id)?;
        Ok(Arc::make_mut(&mut self.streams[&id]))
    }

    /// Why a stream no longer accounts for its table's changes, or `None` if it is not stale.
    pub fn stale_reason<'a>(&self, stream: &'a Stream) -> Option<&'a str> {
        match self.table(stream.table).is_ok() {
            true => stream.stale.as_deref(),
            false => Some("The base table was dropped"),
        }
    }
}
