//! A tablet: a queue of feed entries, the state that applying them has built, and its manifest.
//!
//! Apply publishes a new [`State`] and syncs no manifest: until the next checkpoint, a restart
//! rebuilds the same rows from the old manifest, the log and the feed.
//!
//! A tablet with jobs has one *worker*. When a job cannot be done it stays at the head of the queue,
//! and the worker's turn passes to whoever gets what the tablet [`Need`]s.

mod binlog;
mod bitmap;
mod conflict;
mod context;
mod job;
mod manifest;
mod memtable;
mod merge;
mod part;
mod rewrite;
mod save;
mod schemas;
mod state;
mod worker;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, mem};

use freshet_api::backend::{Health, ReplicaReport};
use freshet_types::{Error, ErrorKind, Result, TabletId, Tso};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use binlog::{Ops, Record, RecordReader, RecordRun};
pub use bitmap::Mask;
pub use conflict::holds;
pub use context::Context;
pub use job::{Job, Need, Shares, Task};
pub use manifest::Manifest;
pub use part::{Part, Span};
pub use rewrite::{Copies, ROW_BYTES_MIN, Rewriter};
pub use save::save_all;
pub use state::State;
pub use worker::Progress;

use crate::resources::{Charge, Usage};
use crate::segment::SegmentStore;
use save::Saved;
use worker::Retry;

pub struct Tablet {
    id: TabletId,
    manifest: PathBuf,
    queue: Mutex<Queue>,
    /// Held by whoever is building the next state.
    writer: Mutex<Writer>,
    view: watch::Sender<View>,
    /// It is locked before `writer`.
    saved: Mutex<Saved>,
    retry: Mutex<Option<Retry>>,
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

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// The version that the jobs will bring the tablet to.
    target: Tso,
    /// Of the jobs, and of those that are being applied.
    unapplied_bytes: u64,
    has_worker: bool,
}

struct Writer {
    /// Counts the changes that a manifest must record.
    changes: u64,
    memtable: Charge,
}

impl Tablet {
    /// Its memtable counts towards `memtables`.
    pub fn new(id: TabletId, manifest: PathBuf, memtables: &Arc<Usage>) -> Self {
        let view = View {
            state: Arc::default(),
            health: Health::Sound,
            saved: None,
        };
        Self {
            id,
            manifest,
            queue: Mutex::default(),
            writer: Mutex::new(Writer {
                changes: 0,
                memtable: memtables.charge(0),
            }),
            saved: Mutex::default(),
            retry: Mutex::default(),
            view: watch::Sender::new(view),
            compacting: Mutex::default(),
        }
    }

    /// A damaged manifest gives an empty tablet that is marked as damaged.
    pub fn open(
        id: TabletId,
        manifest: PathBuf,
        memtables: &Arc<Usage>,
        segments: &SegmentStore,
    ) -> Result<Self> {
        let mut tablet = Self::new(id, manifest, memtables);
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

    pub fn unapplied_bytes(&self) -> u64 {
        self.queue.lock().unapplied_bytes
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
        queue.unapplied_bytes += job.bytes();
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

    /// Gives queued commits the writes that they lacked.
    pub fn supply(&self, shares: &Shares) {
        let _writer = self.writer.lock();
        let mut queue = self.queue.lock();
        let jobs = queue.jobs.iter_mut().take(job::JOBS_AHEAD_MAX);
        jobs.for_each(|job| job.supply(shares));
    }

    /// Puts a peer's state in place of this one, unless that would go back in time.
    pub fn install(&self, mut copy: State) {
        let mut writer = self.writer.lock();
        let own = self.state();
        if copy.version < own.version {
            return;
        }
        (copy.claimed, copy.dropped) = (own.claimed, own.dropped);
        // The peer may not have heard of these yet.
        copy.clean(Tso::ZERO, own.cleaned);
        for (tso, through) in &own.cleanings {
            copy.clean(*tso, *through);
        }
        self.replace(&mut writer, copy);
    }

    /// Changes how the state is stored, between two commits.
    pub fn edit(&self, context: Context, edit: impl FnOnce(&mut State)) {
        let mut writer = self.writer.lock();
        let mut state = State::clone(&self.state());
        // The edit may leave out what the horizon has passed, and the state must then say so.
        state.fold(context.horizon);
        edit(&mut state);
        writer.changes += 1;
        self.publish(&mut writer, state);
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
        *self.retry.lock() = None;
        if !matches!(self.health(), Health::Damaged(_)) {
            tracing::error!("the replica of tablet {} is damaged: {cause}", self.id);
            self.view
                .send_modify(|view| view.health = Health::Damaged(cause));
        }
    }

    fn publish(&self, writer: &mut Writer, state: State) {
        writer.memtable.set(state.footprint());
        self.view.send_modify(|view| view.state = Arc::new(state));
    }

    fn replace(&self, writer: &mut Writer, state: State) {
        writer.changes += 1;
        writer.memtable.set(state.footprint());
        *self.retry.lock() = None;
        self.view.send_modify(|view| {
            (view.state, view.health) = (Arc::new(state), Health::Sound);
        });
    }
}
