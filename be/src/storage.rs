//! All of a backend's data: applying the feed to it, and waiting for it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use freshet_common::frontend::{FeedBatch, FeedEntry, Holding};
use freshet_common::replica::{Health, PreparedShare, Report};
use freshet_common::settings::Settings;
use freshet_common::{Error, Result, TabletId, Tso, bail, error, memory};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::segment::{BUFFER_BYTES_MAX, SegmentStore, TIGHT_BUFFER_BYTES};
use crate::stage::Staging;
use crate::tablet::{Context, Job, Need, Progress, State, Tablet, Task, View};

/// How long a read waits to hear of its version. Applying it may then take any time.
const FEED_WAIT: Duration = Duration::from_secs(10);
/// How long a read waits for a tablet that has stalled.
const STALL_WAIT: Duration = Duration::from_secs(4);
const MANIFEST_EXTENSION: &str = "manifest";

/// A tablet whose worker has stopped until the need is met. Each has one at most.
pub type Stall = (Arc<Tablet>, Need);

pub struct Storage {
    pub settings: Settings,
    pub segments: Arc<SegmentStore>,
    pub staging: Staging,
    pub checkpointing: Mutex<()>,
    pub stalls: tokio::sync::Mutex<mpsc::UnboundedReceiver<Stall>>,
    stall_sender: mpsc::UnboundedSender<Stall>,
    /// The shares of prepared writes that it lacked when it was last asked.
    pub wanted_shares: watch::Sender<Vec<PreparedShare>>,
    /// Ends the work that can be left undone.
    pub stopping: CancellationToken,
    manifests: PathBuf,
    tablets: DashMap<TabletId, Arc<Tablet>>,
    /// Every feed entry at or below this has been queued on its tablets.
    position: watch::Sender<Tso>,
    /// No reader has a snapshot older than this.
    horizon: Mutex<Tso>,
    /// Why the node must stop.
    fault: SetOnce<Error>,
    /// The blocking work that may change files.
    tasks: TaskTracker,
    /// Tablets that had work to do when the directory was opened.
    unstarted: Mutex<Vec<Arc<Tablet>>>,
}

impl Storage {
    pub fn open(directory: &Path, settings: &Settings) -> Result<Self> {
        let segments = SegmentStore::open(directory.join("segments"), settings.disk_reserve_bytes)?;
        let (staging, checkpoint) = Staging::open(&directory.join("log"), &segments, settings)?;
        let manifests = directory.join("tablets");
        let tablets = DashMap::new();
        for path in crate::list_directory(&manifests)? {
            if let Some(id) = tablet_of(&path) {
                tablets.insert(id, Arc::new(Tablet::open(id, path, &segments)?));
            } else if path.extension().is_some_and(|extension| extension == "tmp") {
                fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause))?;
            }
        }
        let (stall_sender, stalls) = mpsc::unbounded_channel();
        let storage = Self {
            settings: settings.clone(),
            position: watch::Sender::new(checkpoint.through),
            segments: Arc::new(segments),
            staging,
            checkpointing: Mutex::default(),
            stalls: stalls.into(),
            stall_sender,
            wanted_shares: watch::Sender::default(),
            stopping: CancellationToken::new(),
            manifests,
            tablets,
            horizon: Mutex::default(),
            fault: SetOnce::new(),
            tasks: TaskTracker::new(),
            unstarted: Mutex::default(),
        };
        let mut idle = storage.all_tablets();
        idle.retain(|tablet| tablet.health() != Health::Sound && tablet.wake());
        if !idle.is_empty() {
            // They belong to a damaged manifest, and may be the only copy of their rows.
            storage.segments.spare_unnamed();
        }
        for (id, jobs) in checkpoint.stalled {
            for Job { tso, task } in jobs {
                let find = |write| storage.staging.commit(write, tso, true);
                let job = match task {
                    Task::Commit { commit, .. } => Job::commit(tso, commit, find),
                    task => Job { tso, task },
                };
                idle.extend(storage.enqueue(id, job));
            }
        }
        *storage.unstarted.lock() = idle;
        Ok(storage)
    }

    pub fn start(self: &Arc<Self>) {
        let unstarted = std::mem::take(&mut *self.unstarted.lock());
        unstarted.into_iter().for_each(|tablet| self.work(tablet));
    }

    pub fn position(&self) -> Tso {
        *self.position.borrow()
    }

    pub fn raise_horizon(&self, oldest_snapshot: Tso) {
        let mut horizon = self.horizon.lock();
        *horizon = oldest_snapshot.max(*horizon);
    }

    /// Queues a batch on its tablets, which apply it in parallel. It never waits for them.
    pub fn dispatch(self: &Arc<Self>, batch: FeedBatch) {
        let position = self.position();
        let mut idle = Vec::new();
        for entry in batch.entries.into_iter().filter(|new| new.tso > position) {
            self.dispatch_entry(entry, &mut idle);
        }
        idle.into_iter().for_each(|tablet| self.work(tablet));
        self.position.send_replace(batch.through.max(position));
    }

    fn dispatch_entry(&self, entry: FeedEntry, idle: &mut Vec<Arc<Tablet>>) {
        let tso = entry.tso;
        let is_wanted = entry.commits.iter().any(|c| c.holding != Holding::All);
        let mut committed = HashMap::new();
        for commit in entry.commits {
            let find = |id| {
                let commit = || self.staging.commit(id, tso, is_wanted);
                committed.entry(id).or_insert_with(commit).clone()
            };
            idle.extend(self.enqueue(commit.tablet, Job::commit(tso, commit, find)));
        }
        for (id, version) in entry.required {
            let task = Task::Reach(version);
            idle.extend(self.enqueue(id, Job { tso, task }));
        }
        for (id, through) in entry.cleaned {
            if self.tablets.contains_key(&id) {
                let task = Task::Clean(through);
                idle.extend(self.enqueue(id, Job { tso, task }));
            }
        }
        let mut dropped = entry.dropped;
        if let Some(kept) = entry.kept.map(HashSet::<_>::from_iter) {
            let known = self.tablets.iter().map(|tablet| *tablet.key());
            dropped.extend(known.filter(|id| !kept.contains(id)));
        }
        for id in dropped
            .into_iter()
            .filter(|id| self.tablets.contains_key(id))
        {
            let task = Task::Drop;
            idle.extend(self.enqueue(id, Job { tso, task }));
        }
    }

    /// Returns the tablet if it needs a worker. The map stays locked, so that the tablet cannot be
    /// removed in between.
    fn enqueue(&self, id: TabletId, job: Job) -> Option<Arc<Tablet>> {
        let manifest = || self.manifests.join(format!("{id}.{MANIFEST_EXTENSION}"));
        let new = || Arc::new(Tablet::new(id, manifest()));
        let tablet = self.tablets.entry(id).or_insert_with(new);
        tablet.enqueue(job).then(|| Arc::clone(&tablet))
    }

    /// Gives a tablet that no feed entry has named, and that those up to `tso` will not drop.
    pub fn claim(self: &Arc<Self>, id: TabletId, tso: Tso) -> Option<Arc<Tablet>> {
        let task = Task::Reach(Tso::ZERO);
        if let Some(idle) = self.enqueue(id, Job { tso, task }) {
            self.work(idle);
        }
        self.tablet(id)
    }

    /// Runs a tablet's worker. Readers wait for its state, and a failure is a fault.
    pub fn work(self: &Arc<Self>, tablet: Arc<Tablet>) {
        drop(self.spawn(move |storage| {
            loop {
                match tablet.work(storage.context())? {
                    Progress::Continue => {}
                    Progress::Stop => return Ok(()),
                    Progress::Stalled(need) => {
                        let stalled = storage.stall_sender.send((tablet, need));
                        return stalled.map_err(Error::internal);
                    }
                }
            }
        }));
    }

    /// Waits until every tablet has applied what was dispatched so far, or has stalled.
    pub async fn caught_up(&self) {
        let position = self.position();
        for tablet in self.all_tablets() {
            tablet.caught_up(position, is_unsound).await;
        }
    }

    /// A state of the tablet that has every commit at or below `version`.
    pub async fn state_at(&self, id: TabletId, version: Tso) -> Result<Arc<State>> {
        if version == Tso::ZERO {
            return Ok(Arc::default());
        }
        let view = match self.tablet(id).map(|tablet| tablet.view()) {
            Some(view) if view.state.version >= version => Some(view),
            _ => tokio::select! {
                view = self.wait_for(id, version) => view?,
                fault = self.fault() => bail!(Unavailable, "the backend has stopped: {fault}"),
            },
        };
        match view.map(|view| (view.health, view.state)) {
            Some((Health::Damaged(cause), _)) => Err(cause),
            Some((_, state)) if state.version >= version && !state.is_erased() => Ok(state),
            _ => bail!(
                Unavailable,
                "tablet {id} was dropped or is not on this backend"
            ),
        }
    }

    /// Waits until the feed has been queued up to a TSO.
    pub async fn hear_of(&self, version: Tso) -> Result<()> {
        let mut position = self.position.subscribe();
        let heard = position.wait_for(|position| *position >= version);
        if timeout(FEED_WAIT, heard).await.is_err() {
            bail!(
                Unavailable,
                "the backend has not heard of version {version}: it cannot reach a frontend"
            );
        }
        Ok(())
    }

    async fn wait_for(&self, id: TabletId, version: Tso) -> Result<Option<View>> {
        self.hear_of(version).await?;
        let Some(tablet) = self.tablet(id) else {
            return Ok(None);
        };
        tablet.caught_up(version, is_unsound).await;
        let recovered = tablet.caught_up(version, |health| matches!(health, Health::Damaged(_)));
        let view = timeout(STALL_WAIT, recovered).await;
        let behind = |_| {
            error!(
                Unavailable,
                "the replica of tablet {id} is still catching up"
            )
        };
        view.map(Some).map_err(behind)
    }

    /// Fails if a tablet is damaged, since rows that nobody could read must not be acknowledged.
    pub fn check_intact(&self, id: TabletId) -> Result<()> {
        match self.tablets.get(&id).map(|tablet| tablet.health()) {
            Some(Health::Damaged(cause)) => Err(cause),
            _ => Ok(()),
        }
    }

    pub fn report(&self, asked: Vec<TabletId>) -> Report {
        let asked = HashSet::<_>::from_iter(asked);
        let mut tablets = self.all_tablets();
        tablets.retain(|tablet| asked.contains(&tablet.id()) || is_unsound(&tablet.health()));
        Report {
            is_full: self.segments.disk.is_full(),
            replicas: tablets.iter().map(|tablet| tablet.report()).collect(),
        }
    }

    /// Drops expired writes, deletes the files that nothing holds, and acts on damage. It blocks.
    pub fn tidy(self: &Arc<Self>) {
        self.staging.expire(self.position());
        self.staging.forget_recent(self.segments.disk.is_full());
        self.segments.sweep();
        self.segments.disk.measure();
        if self.segments.take_alarm() {
            let mut tablets = self.all_tablets();
            tablets.retain(|tablet| tablet.look_for_damage() && tablet.wake());
            tablets.into_iter().for_each(|tablet| self.work(tablet));
        }
    }

    /// For once a checkpoint at `through` is durable.
    pub fn remove_gone_tablets(&self, through: Tso) -> Result<()> {
        let mut outcome = Ok(());
        self.tablets.retain(|_, tablet| {
            let is_gone = outcome.is_ok() && tablet.is_gone(through);
            if is_gone {
                outcome = tablet.remove_manifest();
            }
            !is_gone
        });
        outcome
    }

    /// Starts blocking work that dropping the future does not stop, and whose failure is a fault.
    pub fn spawn<F: FnOnce(&Arc<Self>) -> Result<()> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<()>> + use<F> {
        let storage = Arc::clone(self);
        let task = self.tasks.spawn_blocking(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&storage)));
            let outcome = outcome.unwrap_or_else(|_| Err(Error::internal("the backend panicked")));
            outcome.inspect_err(|cause| storage.fail(cause))
        });
        async { task.await? }
    }

    /// Starts blocking work that changes nothing if it fails, and so is no fault.
    pub fn attempt<T: Send + 'static, F: FnOnce(&Self) -> Result<T> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let storage = Arc::clone(self);
        let task = self.tasks.spawn_blocking(move || work(&storage));
        async { task.await? }
    }

    /// Stops the node, unless the cause is a full disk: that can be waited out.
    pub fn fail(&self, cause: &Error) {
        if !self.segments.disk.explains(cause) {
            // The first fault is the cause of any others.
            let _ = self.fault.set(cause.clone());
        }
    }

    pub async fn fault(&self) -> Error {
        self.fault.wait().await.clone()
    }

    /// Waits for the work that has been started.
    pub async fn settle(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn context(&self) -> Context<'_> {
        let bytes_max = match memory::is_tight() {
            true => TIGHT_BUFFER_BYTES,
            false => BUFFER_BYTES_MAX,
        };
        Context {
            segments: &self.segments,
            memtable_bytes: self.settings.memtable_bytes.min(bytes_max),
            horizon: *self.horizon.lock(),
        }
    }

    pub fn all_tablets(&self) -> Vec<Arc<Tablet>> {
        let tablets = self.tablets.iter();
        tablets.map(|tablet| Arc::clone(&tablet)).collect()
    }

    pub fn tablet(&self, id: TabletId) -> Option<Arc<Tablet>> {
        self.tablets.get(&id).map(|tablet| Arc::clone(&tablet))
    }
}

fn is_unsound(health: &Health) -> bool {
    *health != Health::Sound
}

fn tablet_of(manifest: &Path) -> Option<TabletId> {
    let (id, extension) = manifest.file_name()?.to_str()?.split_once('.')?;
    let id = id.parse().ok().filter(|_| extension == MANIFEST_EXTENSION);
    id.map(TabletId)
}
