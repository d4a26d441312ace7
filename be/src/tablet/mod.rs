//! A tablet: a queue of feed entries, the state that applying them has built, and its manifest.
//!
//! Apply publishes a new [`State`] and syncs no manifest: until the next checkpoint, a restart
//! rebuilds the same rows from the old manifest, the log and the feed.
//!
//! A tablet with jobs has one *worker*. When a job cannot be done it stays at the head of the queue,
//! and the worker's turn passes to whoever gets what the tablet [`Need`]s.

mod binlog;
mod job;
mod manifest;
mod mask;
mod memtable;
mod part;
mod rewrite;
mod state;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, mem};

use freshet_common::replica::{Health, ReplicaReport};
use freshet_common::{Error, ErrorKind, Result, TabletId, Tso, bail};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use binlog::{Ops, Record, RecordReader, RecordRun};
pub use job::{Job, Need, Shares, Task};
pub use manifest::Manifest;
pub use mask::Mask;
pub use part::{Part, Span};
pub use rewrite::{Copies, ROW_BYTES_MIN, Rewriter};
pub use state::State;

use crate::segment::SegmentStore;

/// Readers see a backlog's progress after at most this many jobs.
const JOBS_PER_STATE_MAX: usize = 64;

pub struct Tablet {
    id: TabletId,
    manifest: PathBuf,
    queue: Mutex<Queue>,
    /// Held by whoever is building the next state.
    writer: Mutex<Writer>,
    view: watch::Sender<View>,
    /// Held by whoever is rewriting its files.
    pub compacting: Mutex<()>,
}

/// What readers see of a tablet.
#[derive(Clone)]
pub struct View {
    pub state: Arc<State>,
    pub health: Health,
    /// What the manifest says. Holding it keeps the files that it names.
    saved: Option<Arc<State>>,
}

/// What applying needs from the node.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub segments: &'a SegmentStore,
    pub memtable_bytes: usize,
    /// No reader has a snapshot older than this.
    pub horizon: Tso,
}

/// What the worker must do next.
pub enum Progress {
    Continue,
    Stop,
    Stalled(Need),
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
    is_unsaved: bool,
    /// Set while jobs are off the queue, so it stays set if they fail or panic.
    has_lost_jobs: bool,
}

impl Tablet {
    pub fn new(id: TabletId, manifest: PathBuf) -> Self {
        let view = View {
            state: Arc::default(),
            health: Health::Sound,
            saved: None,
        };
        Self {
            id,
            manifest,
            queue: Mutex::default(),
            writer: Mutex::default(),
            view: watch::Sender::new(view),
            compacting: Mutex::default(),
        }
    }

    /// A damaged manifest gives an empty tablet that is marked as damaged.
    pub fn open(id: TabletId, manifest: PathBuf, segments: &SegmentStore) -> Result<Self> {
        let mut tablet = Self::new(id, manifest);
        let state = match manifest::load(&tablet.manifest, segments) {
            Ok(state) => Arc::new(state),
            Err(cause) if cause.kind == ErrorKind::Damaged => {
                tablet.mark_damaged(cause);
                Arc::default()
            }
            Err(cause) => return Err(cause),
        };
        tablet.queue.get_mut().target = state.version;
        tablet.view.send_modify(|view| {
            view.saved = Some(Arc::clone(&state));
            view.state = state;
        });
        Ok(tablet)
    }

    pub fn id(&self) -> TabletId {
        self.id
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub fn state(&self) -> Arc<State> {
        Arc::clone(&self.view.borrow().state)
    }

    pub fn health(&self) -> Health {
        self.view.borrow().health.clone()
    }

    pub fn report(&self) -> ReplicaReport {
        let view = self.view();
        let saved = view.saved.filter(|saved| saved.dropped.is_none());
        let saved = saved.unwrap_or_default();
        ReplicaReport {
            tablet: self.id,
            health: view.health,
            version: view.state.version,
            saved_version: saved.version,
            saved_claim: saved.claimed,
            rows: view.state.live_rows(),
            bytes: view.state.bytes(),
            binlog_bytes: view.state.binlog_bytes(),
        }
    }

    /// Waits until every queued commit at or below `version` has been applied, or `gives_up`.
    pub async fn caught_up(&self, version: Tso, gives_up: impl Fn(&Health) -> bool) -> View {
        let target = version.min(self.queue.lock().target);
        let mut views = self.view.subscribe();
        let view = views.wait_for(|view| {
            view.state.version >= target || view.state.is_erased() || gives_up(&view.health)
        });
        view.await.expect("the tablet holds the sender").clone()
    }

    /// Returns whether the caller must now have [`Self::work`] run.
    pub fn enqueue(&self, job: Job) -> bool {
        let mut queue = self.queue.lock();
        queue.target = queue.target.max(job.version());
        queue.jobs.push_back(job);
        !mem::replace(&mut queue.has_worker, true)
    }

    /// Returns whether the caller must now have [`Self::work`] run.
    pub fn wake(&self) -> bool {
        !mem::replace(&mut self.queue.lock().has_worker, true)
    }

    /// Marks the tablet as damaged if any of its files has been found to be.
    pub fn look_for_damage(&self) -> bool {
        let damage = |state: &State| state.segments().find_map(|file| file.damage().cloned());
        if damage(&self.state()).is_none() {
            return false;
        }
        // A copy may be taking the files' place.
        let _writer = self.writer.lock();
        damage(&self.state())
            .map(|cause| self.mark_damaged(cause))
            .is_some()
    }

    /// Applies the jobs that are queued now.
    pub fn work(&self, context: Context) -> Result<Progress> {
        let mut writer = self.writer.lock();
        let progress = match self.apply_queued(&mut writer, context)? {
            Some(need) => Progress::Stalled(need),
            None => {
                let mut queue = self.queue.lock();
                queue.has_worker = !queue.jobs.is_empty();
                match queue.has_worker {
                    true => Progress::Continue,
                    false => Progress::Stop,
                }
            }
        };
        // A checkpoint that waits must get its turn, however busy the tablet is.
        parking_lot::MutexGuard::unlock_fair(writer);
        Ok(progress)
    }

    /// Gives queued commits the writes that they lacked.
    pub fn supply(&self, shares: &Shares) {
        let _writer = self.writer.lock();
        let mut queue = self.queue.lock();
        let jobs = queue.jobs.iter_mut().take(job::JOBS_AHEAD_MAX);
        jobs.for_each(|job| job.supply(shares));
    }

    /// Durably puts a peer's state in place of this one, unless that would go back in time.
    pub fn install(&self, mut copy: State, context: Context) -> Result<()> {
        let mut writer = self.writer.lock();
        let own = self.state();
        if copy.version < own.version {
            return Ok(());
        }
        (copy.claimed, copy.dropped) = (own.claimed, own.dropped);
        // The peer may not have heard of these yet.
        copy.clean(Tso::ZERO, own.cleaned);
        for (tso, through) in &own.cleanings {
            copy.clean(*tso, *through);
        }
        self.replace(&mut writer, copy);
        self.apply_queued(&mut writer, context)?;
        self.save_state(&mut writer, context)
    }

    /// Changes how the state is stored, between two commits.
    pub fn edit(&self, context: Context, edit: impl FnOnce(&mut State)) {
        let mut writer = self.writer.lock();
        let mut state = State::clone(&self.state());
        // The edit may leave out what the horizon has passed, and the state must then say so.
        state.fold(context.horizon);
        edit(&mut state);
        writer.is_unsaved = true;
        self.view.send_modify(|view| view.state = Arc::new(state));
    }

    /// Erases at once a tablet that this backend no longer had at `tso`, with its jobs up to then.
    pub fn abandon(&self, tso: Tso) {
        let mut writer = self.writer.lock();
        self.queue.lock().jobs.retain(|job| job.tso > tso);
        let mut state = State::clone(&self.state());
        state.dropped = Some(tso);
        state.erase();
        self.replace(&mut writer, state);
    }

    /// Makes the jobs queued so far durable, for a checkpoint of the feed at `through`. Returns
    /// those that could not be done, condensed if there are more than `stalled_max`.
    pub fn save(&self, through: Tso, stalled_max: usize, context: Context) -> Result<Vec<Job>> {
        let mut writer = self.writer.lock();
        let need = self.apply_queued(&mut writer, context)?;
        self.save_state(&mut writer, context)?;
        let mut queue = self.queue.lock();
        if need.is_some() && queue.jobs.len() > stalled_max {
            job::condense(&mut queue.jobs);
        }
        // If a copy now stands for commits on both sides of `through`, a replay finds the gap.
        let covered = queue.jobs.iter().take_while(|job| job.tso <= through);
        Ok(covered.cloned().collect())
    }

    /// Whether nothing is left of the tablet, nor would be after a replay from `through`.
    pub fn is_gone(&self, through: Tso) -> bool {
        let is_gone = |state: &State| state.is_erased() && state.dropped <= Some(through);
        let view = self.view();
        is_gone(&view.state)
            && view.saved.is_none_or(|saved| is_gone(&saved))
            && !self.queue.lock().has_worker
    }

    /// If a crash undoes this, the manifest that comes back names no file and is removed again.
    pub fn remove_manifest(&self) -> Result<()> {
        if self.view().saved.is_some() {
            let removed = fs::remove_file(&self.manifest);
            removed.map_err(|cause| Error::io(self.manifest.display(), cause))?;
        }
        Ok(())
    }

    fn mark_damaged(&self, cause: Error) {
        if !matches!(self.health(), Health::Damaged(_)) {
            tracing::error!("the replica of tablet {} is damaged: {cause}", self.id);
            self.view
                .send_modify(|view| view.health = Health::Damaged(cause));
        }
    }

    fn replace(&self, writer: &mut Writer, state: State) {
        writer.is_unsaved = true;
        self.view.send_modify(|view| {
            (view.state, view.health) = (Arc::new(state), Health::Sound);
        });
    }

    fn save_state(&self, writer: &mut Writer, context: Context) -> Result<()> {
        let mut state = State::clone(&self.state());
        writer.is_unsaved |= state.fold(context.horizon);
        state.spill(context.segments)?;
        let state = Arc::new(state);
        self.view
            .send_modify(|view| view.state = Arc::clone(&state));
        // Without a manifest there is nothing to mark as dropped: a replay rebuilds all or nothing.
        if writer.is_unsaved && (self.view().saved.is_some() || !state.is_erased()) {
            context.segments.sync()?;
            manifest::save(&self.manifest, &state)?;
            writer.is_unsaved = false;
            self.view.send_modify(|view| view.saved = Some(state));
        }
        Ok(())
    }

    fn apply_queued(&self, writer: &mut Writer, context: Context) -> Result<Option<Need>> {
        if mem::replace(&mut writer.has_lost_jobs, true) {
            bail!(Unavailable, "tablet {} failed to apply a commit", self.id);
        }
        let mut jobs = mem::take(&mut self.queue.lock().jobs);
        let need = match self.health() {
            Health::Damaged(_) => Ok(Some(Need::Replacement)),
            _ => self.apply(&mut jobs, writer, context),
        };
        let need = match need {
            Ok(Some(Need::Writes(_, version))) => {
                Some(Need::Writes(job::missing_writes(&jobs), version))
            }
            Ok(need) => need,
            Err(cause) if cause.kind == ErrorKind::Damaged => {
                self.mark_damaged(cause);
                Some(Need::Replacement)
            }
            Err(cause) if context.segments.disk.explains(&cause) => Some(Need::Room),
            Err(cause) => return Err(cause),
        };
        if !jobs.is_empty() {
            let mut queue = self.queue.lock();
            jobs.append(&mut queue.jobs);
            queue.jobs = jobs;
        }
        writer.has_lost_jobs = false;
        let health = need.as_ref().map_or(Health::Sound, |_| Health::Behind);
        if need != Some(Need::Replacement) && health != self.health() {
            self.view.send_modify(|view| view.health = health);
        }
        Ok(need)
    }

    /// Takes off the queue only the jobs whose effect has been published.
    fn apply(
        &self,
        jobs: &mut VecDeque<Job>,
        writer: &mut Writer,
        context: Context,
    ) -> Result<Option<Need>> {
        let mut need = None;
        while need.is_none() && !jobs.is_empty() {
            let mut state = State::clone(&self.state());
            state.fold(context.horizon);
            let mut done = 0;
            while need.is_none() && done < jobs.len().min(JOBS_PER_STATE_MAX) {
                need = jobs[done].run(&mut state, context)?;
                done += usize::from(need.is_none());
            }
            jobs.drain(..done);
            writer.is_unsaved = true;
            self.view.send_modify(|view| view.state = Arc::new(state));
        }
        Ok(need)
    }
}
