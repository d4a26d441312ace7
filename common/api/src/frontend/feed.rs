//! The commit feed, which is the only way that a backend learns of commits.
//!
//! Each backend has its own feed, in TSO order, with an entry for each commit or DDL statement that
//! touches its tablets. An entry holds the rows of small writes, and names the others, which were
//! staged earlier. Entries are kept in the frontends' metadata until the backend reports them as
//! durable, so these types are part of a stored format.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use freshet_types::schema::{IndexColumns, TableSchema};
use freshet_types::{Result, TabletId, Tso};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::backend::WriteFragment;

/// About what a commit takes in a frontend's memory while it is in a feed, besides its rows.
const COMMIT_BYTES: usize = 1 << 10;

pub type CommitFeed = BoxStream<'static, Result<FeedBatch>>;

#[derive(Clone, Debug, PartialEq)]
pub struct FeedBatch {
    pub entries: Vec<FeedEntry>,
    /// The backend has now been sent every entry at or below this TSO.
    pub through: Tso,
}

/// What one commit or DDL statement does to one backend's tablets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FeedEntry {
    pub tso: Tso,
    pub commits: Vec<TabletCommit>,
    /// Each schema that comes with these commits, and the tablets that it is for. From cluster
    /// version 2 it replaces [`TabletCommit::schema`], which repeats the schema for each tablet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schemas: Vec<(Arc<TableSchema>, Vec<TabletId>)>,
    /// Tablets that must reach a version, by copying a peer if they are behind it. These are new
    /// replicas, and replicas whose commits were left out of the feed.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "required")]
    pub catch_up_to: Vec<(TabletId, Tso)>,
    /// The tablets to drop. Snapshots older than `tso` may still read them.
    pub dropped: Vec<TabletId>,
    /// If set, the backend drops every tablet but these. It replaces drops that were left out of
    /// the feed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<Vec<TabletId>>,
    /// Retention has purged the binlog records of each of these tablets, up to the given TSO.
    /// Snapshots older than `tso` may still read those records.
    #[serde(rename = "cleaned", default, skip_serializing_if = "Vec::is_empty")]
    pub purged: Vec<(TabletId, Tso)>,
    /// Each list of indexes, and the tablets that have those from now on. A tablet would otherwise
    /// hear of them only with its next commit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<(Arc<[IndexColumns]>, Vec<TabletId>)>,
}

impl FeedEntry {
    /// Adds a commit, and moves its schema to [`Self::schemas`].
    pub fn push_sharing_schema(&mut self, mut commit: TabletCommit) {
        if let Some(schema) = commit.schema.take() {
            match self.schemas.iter_mut().rfind(|(known, _)| *known == schema) {
                Some((_, tablets)) => tablets.push(commit.tablet),
                None => self.schemas.push((schema, vec![commit.tablet])),
            }
        }
        self.commits.push(commit);
    }

    /// Removes and returns the commits, and puts each one's schema back from [`Self::schemas`].
    pub fn take_commits(&mut self) -> Vec<TabletCommit> {
        let mut commits = mem::take(&mut self.commits);
        let mut schemas = HashMap::new();
        for (schema, tablets) in &self.schemas {
            schemas.extend(tablets.iter().map(|tablet| (tablet, schema)));
        }
        for commit in &mut commits {
            if let Some(schema) = schemas.get(&commit.tablet) {
                commit.schema = Some(Arc::clone(schema));
            }
        }
        commits
    }
}

/// What one commit does to one tablet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TabletCommit {
    pub tablet: TabletId,
    /// The tablet's version before this commit. At [`Tso::ZERO`], the commit creates the tablet.
    pub previous: Tso,
    /// The table's schema. It is sent with a tablet's first commit, and with its first commit after
    /// each ALTER.
    pub schema: Option<Arc<TableSchema>>,
    /// The writes to apply, in the order of the transaction's statements.
    pub writes: Vec<WriteFragment>,
    #[serde(rename = "holding")]
    pub presence: WritePresence,
    /// From this commit on, a delete sign that was written at or before this TSO no longer rejects
    /// writes with a lower sequence value. The commit carries the TSO, so that replicas agree
    /// whether or not compaction has removed the sign.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstones_expired: Option<Tso>,
    /// If set, the binlog keeps the rows that this commit replaces or removes, whatever the schema
    /// says. That is how a Duplicate Key table's deletes are recorded, and how a stream's initial
    /// rows can be read again.
    #[serde(default)]
    pub keeps_before_images: bool,
}

impl TabletCommit {
    /// The memory that its inline rows cost a frontend until the feed forgets the commit. It is
    /// zero if all of its writes are staged.
    pub fn inline_bytes(&self) -> usize {
        let inline = self.writes.iter().filter_map(WriteFragment::inline);
        match inline.map(|rows| rows.bytes()).sum() {
            0 => 0,
            bytes => COMMIT_BYTES + bytes,
        }
    }

    /// How many commits this counts as towards `feed_commits_max`.
    pub fn weight(&self) -> usize {
        (self.inline_bytes() / COMMIT_BYTES).max(1)
    }
}

/// Which of a tablet's replicas were known to have a commit's writes when it was proposed.
///
/// Every replica is sent inline rows. Only those that were ready for them count as having them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WritePresence {
    /// Every replica has all of the writes.
    All,
    /// This replica has at least one of the writes. Some replica is missing one, and may fetch it
    /// from here.
    Here,
    /// This replica has none of the writes, so no write is lost if the commit is left out of its
    /// feed.
    Elsewhere,
}
