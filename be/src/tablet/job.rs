//! What one feed entry asks of one tablet, and what the tablet may need before it can comply.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use freshet_api::frontend::{Holding, TabletCommit};
use freshet_types::schema::Recording;
use freshet_types::{Result, Tso, WriteId, error};
use serde::{Deserialize, Serialize};

use super::merge::Commit;
use super::{Context, State};
use crate::segment::Segment;
use crate::wal::StagedWrite;

/// How far ahead a stalled tablet looks for more writes that it lacks.
pub const JOBS_AHEAD_MAX: usize = 1024;

/// Applying a commit takes at least as long as applying this many bytes.
const COMMIT_BYTES_MIN: u64 = 8 << 10;

pub type Shares = HashMap<WriteId, Arc<StagedWrite>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub tso: Tso,
    pub task: Task,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Commit {
        commit: TabletCommit,
        /// Those of its writes that are at hand.
        #[serde(skip)]
        writes: Vec<Option<Arc<StagedWrite>>>,
    },
    /// Be at this version or a later one.
    Reach(Tso),
    /// Let go of the records up to this commit.
    Clean(Tso),
    Drop,
}

/// Why a tablet has stalled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    /// Its shares of these writes. A copy at the version would do instead of the first.
    Writes(Vec<WriteId>, Tso),
    /// A copy at this version or a later one.
    Version(Tso),
    /// A copy in place of its damaged files, or of a commit that it failed to apply.
    Replacement,
    Room,
}

impl Job {
    /// `find` gives those of the writes that this backend has.
    pub fn commit(
        tso: Tso,
        commit: TabletCommit,
        mut find: impl FnMut(WriteId) -> Option<Arc<StagedWrite>>,
    ) -> Self {
        let share = |id: &WriteId| find(*id).filter(|write| write.has_share(commit.tablet));
        let writes = commit.writes.iter().map(share).collect();
        let task = Task::Commit { commit, writes };
        Self { tso, task }
    }

    /// The version that the tablet has at least, once the job is done.
    pub fn version(&self) -> Tso {
        match self.task {
            Task::Commit { .. } => self.tso,
            Task::Reach(version) => version,
            Task::Clean(_) | Task::Drop => Tso::ZERO,
        }
    }

    /// How much there is to apply.
    pub fn bytes(&self) -> u64 {
        let Task::Commit { commit, writes } = &self.task else {
            return 0;
        };
        let runs = writes
            .iter()
            .flatten()
            .flat_map(|it| it.runs(commit.tablet));
        COMMIT_BYTES_MIN.max(runs.map(Segment::data_bytes).sum())
    }

    pub fn write_ids(&self) -> &[WriteId] {
        match &self.task {
            Task::Commit { commit, .. } => &commit.writes,
            Task::Reach(_) | Task::Clean(_) | Task::Drop => &[],
        }
    }

    pub fn supply(&mut self, shares: &Shares) {
        if let Task::Commit { commit, writes } = &mut self.task {
            let slots = commit.writes.iter().zip(writes);
            for (id, slot) in slots.filter(|(_, slot)| slot.is_none()) {
                *slot = shares.get(id).cloned();
            }
        }
    }

    /// Does the job, unless it needs something. After an error the state must not be used.
    pub fn run(&self, state: &mut State, context: Context) -> Result<Option<Need>> {
        let tso = self.tso;
        let (commit, writes) = match &self.task {
            Task::Drop => {
                if tso > state.claimed {
                    state.dropped.get_or_insert(tso);
                }
                return Ok(None);
            }
            Task::Clean(through) => {
                state.clean(tso, *through);
                return Ok(None);
            }
            _ if !state.claim(tso) || self.version() <= state.version => return Ok(None),
            Task::Reach(version) => return Ok(Some(Need::Version(*version))),
            Task::Commit { commit, writes } => (commit, writes),
        };
        if commit.previous != state.version {
            return Ok(Some(Need::Version(
                commit.previous.max(state.version.next()),
            )));
        }
        let Some(writes) = writes.iter().cloned().collect::<Option<Vec<_>>>() else {
            return Ok(Some(Need::Writes(self.missing_writes().collect(), tso)));
        };
        if let Some(schema) = &commit.schema {
            state.alter(schema, tso, context.segments)?;
        }
        let (tablet, schema) = (commit.tablet, state.schema.clone());
        let schema = schema.ok_or_else(|| error!(Damaged, "tablet {tablet} has no schema"))?;
        let expired = commit.tombstones_expired.unwrap_or_default();
        state.tombstones_expired = state.tombstones_expired.max(expired);
        let commit = Commit {
            tablet,
            tso,
            schema: &schema,
            writes: &writes,
            recording: match commit.keeps_before_images {
                true => Recording::RecordsAndBeforeImages,
                false => schema.recording,
            },
            tombstones_expired: state.tombstones_expired,
            segment_bytes: context.memtable_bytes,
            merges_small_runs: true,
        };
        state.apply(&commit, context).map(|()| None)
    }

    fn missing_writes(&self) -> impl Iterator<Item = WriteId> {
        let writes = match &self.task {
            Task::Commit { writes, .. } => &writes[..],
            Task::Reach(_) | Task::Clean(_) | Task::Drop => &[],
        };
        let slots = self.write_ids().iter().zip(writes);
        slots.filter(|(_, slot)| slot.is_none()).map(|(id, _)| *id)
    }
}

/// The writes that the first jobs lack, so that one request fetches many.
pub fn missing_writes(jobs: &VecDeque<Job>) -> Vec<WriteId> {
    let ahead = jobs.iter().take(JOBS_AHEAD_MAX);
    ahead.flat_map(Job::missing_writes).collect()
}

/// Puts one copy in place of each run of commits that other replicas hold. The last cleaning stands
/// for the earlier ones.
pub fn condense(jobs: &mut VecDeque<Job>) {
    let is_cleaning = |job: &Job| matches!(job.task, Task::Clean(_));
    let last_cleaning = jobs.iter().rfind(|job| is_cleaning(job)).map(|job| job.tso);
    jobs.retain(|job| !is_cleaning(job) || Some(job.tso) == last_cleaning);
    for mut job in std::mem::take(jobs) {
        if matches!(&job.task, Task::Commit { commit, .. } if commit.holding == Holding::Elsewhere)
        {
            job.task = Task::Reach(job.tso);
        }
        let is_copy = |job: &Job| matches!(job.task, Task::Reach(_));
        if is_copy(&job) && jobs.back().is_some_and(is_copy) {
            jobs.pop_back();
        }
        jobs.push_back(job);
    }
}
