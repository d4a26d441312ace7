//! Tablet operations, or *ops*. An op is what one entry of the commit feed asks of one tablet. This
//! module also says why a tablet may be unable to do an op yet.
//!
//! Ops are a stored format, since a checkpoint records those of stalled tablets. Running an op
//! twice has no further effect, which makes it safe to replay the feed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use freshet_api::backend::WriteFragment;
use freshet_api::frontend::{TabletCommit, WritePresence};
use freshet_types::schema::IndexColumns;
use freshet_types::{Result, Tso, WriteId};
use serde::{Deserialize, Serialize};

use super::{ApplyContext, TabletIndexes, TabletState};
use crate::segment::Segment;
use crate::wal::StagedRows;

/// How many queued ops a stalled tablet searches for more missing writes.
pub const OPS_AHEAD_MAX: usize = 1024;

/// A commit counts as at least this many bytes of backlog, since each has a fixed cost.
const COMMIT_BYTES_MIN: u64 = 8 << 10;

/// One tablet's fragments of several writes.
pub type FragmentsByWrite = HashMap<WriteId, Arc<StagedRows>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct TabletOp {
    pub tso: Tso,
    #[serde(rename = "task")]
    pub kind: TabletOpKind,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum TabletOpKind {
    Commit {
        commit: TabletCommit,
        /// The rows of each of the commit's staged writes, or `None` where this backend is missing
        /// them.
        #[serde(skip)]
        writes: Vec<Option<Arc<StagedRows>>>,
    },
    /// Requires the tablet to be at this version or later. If it is not, it is copied from a peer.
    #[serde(rename = "Reach")]
    CatchUpTo(Tso),
    /// Purges the binlog records up to and including this commit.
    #[serde(rename = "Clean")]
    PurgeBinlog(Tso),
    /// Gives the indexes that the table has from now on.
    SetIndexes(Arc<[IndexColumns]>),
    Drop,
}

/// Why a tablet has stalled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StallReason {
    /// The tablet's fragments of these writes are missing. If no peer has the first, a copy of the
    /// tablet at this version will do instead.
    MissingWrites(Vec<WriteId>, Tso),
    /// The tablet needs a copy at this version or later.
    MissingVersion(Tso),
    /// The tablet has damaged files or has failed to apply a commit, and needs a copy in its place.
    Damaged,
    DiskFull,
}

impl TabletOp {
    /// Builds the op for a commit. `find` looks up a write on this backend.
    pub fn commit(
        tso: Tso,
        commit: TabletCommit,
        mut find: impl FnMut(WriteId) -> Option<Arc<StagedRows>>,
    ) -> Self {
        let fragment = |id| find(id).filter(|write| write.has_fragment(commit.tablet));
        let writes = staged_ids(&commit).map(fragment).collect();
        let kind = TabletOpKind::Commit { commit, writes };
        Self { tso, kind }
    }

    /// The lowest version that the tablet can have once the op is done.
    pub fn version(&self) -> Tso {
        match self.kind {
            TabletOpKind::Commit { .. } => self.tso,
            TabletOpKind::CatchUpTo(version) => version,
            TabletOpKind::PurgeBinlog(_) | TabletOpKind::SetIndexes(_) | TabletOpKind::Drop => {
                Tso::ZERO
            }
        }
    }

    /// The size of the op, for measuring the tablet's backlog.
    pub fn bytes(&self) -> u64 {
        let TabletOpKind::Commit { commit, writes } = &self.kind else {
            return 0;
        };
        let runs = writes
            .iter()
            .flatten()
            .flat_map(|it| it.runs(commit.tablet));
        let staged_bytes: u64 = runs.map(Segment::data_bytes).sum();
        COMMIT_BYTES_MIN.max(staged_bytes + commit.inline_bytes() as u64)
    }

    /// How many commits the op counts as towards `feed_commits_max`.
    pub fn weight(&self) -> usize {
        self.as_commit().map_or(1, TabletCommit::weight)
    }

    /// The op's commit, if all of that commit's rows are inline.
    pub fn as_inline_commit(&self) -> Option<&TabletCommit> {
        self.as_commit()
            .filter(|commit| staged_ids(commit).next().is_none())
    }

    fn as_commit(&self) -> Option<&TabletCommit> {
        match &self.kind {
            TabletOpKind::Commit { commit, .. } => Some(commit),
            _ => None,
        }
    }

    /// The staged writes that the op needs.
    pub fn write_ids(&self) -> impl Iterator<Item = WriteId> {
        self.as_commit().into_iter().flat_map(staged_ids)
    }

    /// Fills in the commit's missing writes that are among `fragments`.
    pub fn supply(&mut self, fragments: &FragmentsByWrite) {
        if let TabletOpKind::Commit { commit, writes } = &mut self.kind {
            let slots = staged_ids(commit).zip(writes);
            for (id, slot) in slots.filter(|(_, slot)| slot.is_none()) {
                *slot = fragments.get(&id).cloned();
            }
        }
    }

    /// Does the op, or returns why it cannot be done yet. After an error `state` must not be used.
    pub fn run(
        &self,
        state: &mut TabletState,
        context: ApplyContext,
    ) -> Result<Option<StallReason>> {
        let tso = self.tso;
        let (commit, writes) = match &self.kind {
            TabletOpKind::Drop => {
                if tso > state.assigned_at {
                    state.dropped.get_or_insert(tso);
                }
                return Ok(None);
            }
            TabletOpKind::PurgeBinlog(through) => {
                state.purge_binlog(tso, *through);
                return Ok(None);
            }
            TabletOpKind::SetIndexes(columns) => {
                let (since, columns) = (tso, Arc::clone(columns));
                state.set_indexes(TabletIndexes { since, columns });
                return Ok(None);
            }
            _ if !state.assign(tso) || self.version() <= state.version => return Ok(None),
            TabletOpKind::CatchUpTo(version) => {
                return Ok(Some(StallReason::MissingVersion(*version)));
            }
            TabletOpKind::Commit { commit, writes } => (commit, writes),
        };
        if commit.previous != state.version {
            return Ok(Some(StallReason::MissingVersion(
                commit.previous.max(state.version.next()),
            )));
        }
        if writes.iter().any(Option::is_none) {
            return Ok(Some(StallReason::MissingWrites(
                self.missing_writes().collect(),
                tso,
            )));
        }
        let mut staged = writes.iter().flatten().cloned();
        let writes = commit.writes.iter().map(|write| match write.inline() {
            Some(rows) => StagedRows::from_inline(commit.tablet, rows).map(Arc::new),
            None => Ok(staged.next().expect("each staged write has its rows")),
        });
        let writes = writes.collect::<Result<Vec<_>>>()?;
        state
            .apply(&[(tso, commit)], &writes, context)
            .map(|()| None)
    }

    fn missing_writes(&self) -> impl Iterator<Item = WriteId> {
        let writes = match &self.kind {
            TabletOpKind::Commit { writes, .. } => &writes[..],
            _ => &[],
        };
        let slots = self.write_ids().zip(writes);
        slots.filter(|(_, slot)| slot.is_none()).map(|(id, _)| id)
    }
}

fn staged_ids(commit: &TabletCommit) -> impl Iterator<Item = WriteId> {
    commit.writes.iter().filter_map(WriteFragment::staged)
}

/// Lists the missing writes of the ops at the front of the queue, so that one request fetches
/// many.
pub fn missing_writes(ops: &VecDeque<TabletOp>) -> Vec<WriteId> {
    let ahead = ops.iter().take(OPS_AHEAD_MAX);
    ahead.flat_map(TabletOp::missing_writes).collect()
}

/// Shortens the queue of a stalled tablet. Each series of commits whose writes only other replicas
/// have becomes one op that copies the tablet. Only the last purge and the last list of indexes
/// are kept, since they cover the earlier ones.
pub fn collapse_into_copies(ops: &mut VecDeque<TabletOp>) {
    let is_purge = |op: &TabletOp| matches!(op.kind, TabletOpKind::PurgeBinlog(_));
    let last_purge = ops.iter().rfind(|op| is_purge(op)).map(|op| op.tso);
    ops.retain(|op| !is_purge(op) || Some(op.tso) == last_purge);
    let sets_indexes = |op: &TabletOp| matches!(op.kind, TabletOpKind::SetIndexes(_));
    let last_indexes = ops.iter().rfind(|op| sets_indexes(op)).map(|op| op.tso);
    ops.retain(|op| !sets_indexes(op) || Some(op.tso) == last_indexes);
    for mut op in std::mem::take(ops) {
        if let TabletOpKind::Commit { commit, .. } = &op.kind
            && commit.presence == WritePresence::Elsewhere
        {
            op.kind = TabletOpKind::CatchUpTo(op.tso);
        }
        let is_copy = |op: &TabletOp| matches!(op.kind, TabletOpKind::CatchUpTo(_));
        if is_copy(&op) && ops.back().is_some_and(is_copy) {
            ops.pop_back();
        }
        ops.push_back(op);
    }
}
