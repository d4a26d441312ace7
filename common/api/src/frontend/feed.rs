//! The commit feed, through which a backend learns what has committed.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use freshet_types::schema::TableSchema;
use freshet_types::{Result, TabletId, Tso, WriteId};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

pub type Feed = BoxStream<'static, Result<FeedBatch>>;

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
    /// Each schema that the commits bring, with their tablets. From cluster version 2 it takes the
    /// place of [`TabletCommit::schema`], which repeats it for each tablet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schemas: Vec<(Arc<TableSchema>, Vec<TabletId>)>,
    /// Replicas that must copy a peer unless they have reached a version: new ones, and those
    /// whose commits were left out of the feed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub required: Vec<(TabletId, Tso)>,
    /// Snapshots older than `tso` may still read these.
    pub dropped: Vec<TabletId>,
    /// Drops every tablet but these. It stands for drops that were left out of the feed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<Vec<TabletId>>,
    /// Retention has taken these tablets' records, up to a commit. Snapshots older than `tso` may
    /// still read them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleaned: Vec<(TabletId, Tso)>,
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

    /// Takes the commits, each with the schema that it brings.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TabletCommit {
    pub tablet: TabletId,
    /// The tablet's version before this commit. At [`Tso::ZERO`], the commit creates the tablet.
    pub previous: Tso,
    /// Sent with a tablet's first commit, and with its first after each ALTER.
    pub schema: Option<Arc<TableSchema>>,
    /// In the order of the transaction's statements.
    pub writes: Vec<WriteId>,
    pub holding: Holding,
    /// From this commit on, a delete sign written at or before this TSO rejects no write. It comes
    /// with the commit, so that replicas agree whether or not they have compacted the sign away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tombstones_expired: Option<Tso>,
    /// The commit records the rows that it replaces or removes, whatever the schema says. That is
    /// how a Duplicate Key table's deletes are recorded, and how initial rows can be read again.
    #[serde(default)]
    pub keeps_before_images: bool,
}

/// Which replicas were known to hold a commit's writes when it was proposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    /// Every replica holds them all.
    All,
    /// This one holds some, and others may come to ask for them.
    Here,
    /// This one holds none, so no write depends on its hearing of the commit.
    Elsewhere,
}
