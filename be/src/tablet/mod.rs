//! A tablet: a queue of feed entries, the state that applying them has built, and its manifest.
//!
//! Apply publishes a new [`State`] and syncs no manifest: until the next checkpoint, a restart
//! rebuilds the same rows from the old manifest, the log and the feed.

mod binlog;
mod manifest;
mod mask;
mod memtable;
mod part;
mod state;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, mem};

use freshet_common::frontend::TabletCommit;
use freshet_common::{Error, Result, TabletId, Tso, bail, error};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use binlog::{Ops, Record, RecordReader, RecordRun};
pub use mask::Mask;
pub use part::{Part, Span};
pub use state::State;

use crate::merge::Commit;
use crate::segment::SegmentStore;
use crate::stage::StagedWrite;

/// Readers see a backlog's progress after at most this many jobs.
const JOBS_PER_STATE_MAX: usize = 64;

pub struct Tablet {
    id: TabletId,
    manifest: PathBuf,
    queue: Mutex<Queue>,
    /// Held by whoever is building the next state.
    writer: Mutex<Writer>,
    state: watch::Sender<Arc<State>>,
}

pub enum Job {
    Commit {
        tso: Tso,
        commit: TabletCommit,
        /// `None` if any is missing, which only matters if the commit has yet to be applied.
        writes: Option<Vec<Arc<StagedWrite>>>,
    },
    Drop(Tso),
}

/// What applying needs from the node.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub segments: &'a SegmentStore,
    pub memtable_bytes: usize,
    /// No reader has a snapshot older than this.
    pub horizon: Tso,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// The version that the jobs will bring the tablet to.
    target: Tso,
    has_worker: bool,
}

#[derive(Default)]
struct Writer {
    /// What the manifest says. Holding it keeps the files that it names.
    saved: Option<Arc<State>>,
    is_unsaved: bool,
    /// Set while jobs are off the queue, so it stays set if they fail or panic.
    has_lost_jobs: bool,
}

impl Tablet {
    pub fn new(id: TabletId, manifest: PathBuf) -> Self {
        Self {
            id,
            manifest,
            queue: Mutex::default(),
            writer: Mutex::default(),
            state: watch::Sender::default(),
        }
    }

    pub fn open(id: TabletId, manifest: PathBuf, segments: &SegmentStore) -> Result<Self> {
        let state = Arc::new(manifest::load(&manifest, segments)?);
        let mut tablet = Self::new(id, manifest);
        tablet.queue.get_mut().target = state.version;
        tablet.writer.get_mut().saved = Some(Arc::clone(&state));
        tablet.state.send_replace(state);
        Ok(tablet)
    }

    pub fn id(&self) -> TabletId {
        self.id
    }

    pub fn state(&self) -> Arc<State> {
        Arc::clone(&self.state.borrow())
    }

    /// Waits until every queued commit at or below `version` has been applied.
    pub async fn caught_up(&self, version: Tso) -> Arc<State> {
        let target = version.min(self.queue.lock().target);
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| state.version >= target).await;
        Arc::clone(&state.expect("the tablet holds the sender"))
    }

    /// Returns whether the caller must now have [`Self::work`] run.
    pub fn enqueue(&self, job: Job) -> bool {
        let mut queue = self.queue.lock();
        if let Job::Commit { tso, .. } = job {
            queue.target = queue.target.max(tso);
        }
        queue.jobs.push_back(job);
        !mem::replace(&mut queue.has_worker, true)
    }

    /// Applies the jobs that are queued now. Returns whether the caller must call again.
    pub fn work(&self, context: Context) -> Result<bool> {
        let mut writer = self.writer.lock();
        self.apply_queued(&mut writer, context)?;
        // A checkpoint that waits must get its turn, however busy the tablet is.
        parking_lot::MutexGuard::unlock_fair(writer);
        let mut queue = self.queue.lock();
        queue.has_worker = !queue.jobs.is_empty();
        Ok(queue.has_worker)
    }

    /// Makes every job queued so far durable, for a checkpoint of the feed at `through`. Returns
    /// whether the tablet can be removed once that checkpoint is durable.
    pub fn save(&self, through: Tso, context: Context) -> Result<bool> {
        let mut writer = self.writer.lock();
        self.apply_queued(&mut writer, context)?;
        let mut state = State::clone(&self.state());
        writer.is_unsaved |= state.fold(context.horizon);
        let is_gone = state.is_erased() && state.dropped.is_some_and(|tso| tso <= through);
        state.spill(context.segments)?;
        let state = Arc::new(state);
        self.state.send_replace(Arc::clone(&state));
        // Without a manifest there is nothing to mark as dropped: a replay rebuilds all or nothing.
        if writer.is_unsaved && (writer.saved.is_some() || !is_gone) {
            context.segments.sync()?;
            manifest::save(&self.manifest, &state)?;
            (writer.saved, writer.is_unsaved) = (Some(state), false);
        }
        Ok(is_gone)
    }

    /// If a crash undoes this, the manifest that comes back names no file and is removed again.
    pub fn remove_manifest(&self) -> Result<()> {
        if self.writer.lock().saved.take().is_some() {
            let removed = fs::remove_file(&self.manifest);
            removed.map_err(|cause| Error::io(self.manifest.display(), cause))?;
        }
        Ok(())
    }

    fn apply_queued(&self, writer: &mut Writer, context: Context) -> Result<()> {
        if mem::replace(&mut writer.has_lost_jobs, true) {
            bail!(Unavailable, "tablet {} failed to apply a commit", self.id);
        }
        let mut jobs = mem::take(&mut self.queue.lock().jobs);
        while !jobs.is_empty() {
            let mut state = State::clone(&self.state());
            state.fold(context.horizon);
            for job in jobs.drain(..jobs.len().min(JOBS_PER_STATE_MAX)) {
                self.apply(&mut state, job, context)?;
            }
            writer.is_unsaved = true;
            self.state.send_replace(Arc::new(state));
        }
        writer.has_lost_jobs = false;
        Ok(())
    }

    fn apply(&self, state: &mut State, job: Job, context: Context) -> Result<()> {
        let (tso, commit, writes) = match job {
            Job::Commit { tso, .. } if tso <= state.version => return Ok(()),
            Job::Commit {
                tso,
                commit,
                writes,
            } => (tso, commit, writes),
            Job::Drop(tso) => {
                state.dropped = Some(tso);
                return Ok(());
            }
        };
        let id = self.id;
        let damaged = |why: &str| error!(Damaged, "tablet {id} cannot apply commit {tso}: {why}");
        let (version, previous) = (state.version, commit.previous);
        if version != previous {
            return Err(damaged(&format!("it is at {version}, not {previous}")));
        }
        let writes = writes.ok_or_else(|| damaged("its staged rows are missing"))?;
        if let Some(schema) = commit.schema {
            state.alter(schema, context.segments)?;
        }
        let schema = state.schema.clone();
        let schema = schema.ok_or_else(|| damaged("it has no schema"))?;
        let commit = Commit {
            tablet: id,
            tso,
            schema: &schema,
            writes: &writes,
            recording: schema.recording,
            segment_bytes: context.memtable_bytes,
        };
        state.apply(&commit, context.segments)
    }
}
