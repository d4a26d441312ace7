//! All of a backend's data: opening it, waiting for it, and running work on it.

mod apply;
mod checkpoint;
mod scrub;

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use dashmap::DashMap;
use freshet_api::backend::{Health, PreparedShare, Report};
use freshet_env::memory;
use freshet_env::settings::Settings;
use freshet_types::{Error, Result, TabletId, Tso, bail, error};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::resources::{Directory, Quotas, Usage, catch_panic};
use crate::segment::{BUFFER_BYTES_MAX, SegmentStore, TIGHT_BUFFER_BYTES};
use crate::tablet::{Context, Job, Need, State, Tablet, Task, View};
use crate::wal::Staging;

/// How long a read waits to hear of its version. Applying it may then take any time.
const FEED_WAIT: Duration = Duration::from_secs(10);
/// How long a read waits for a tablet that has stalled.
const STALL_WAIT: Duration = Duration::from_secs(4);
const MANIFEST_EXTENSION: &str = "manifest";

/// A tablet whose worker has stopped until the need is met. Each has one at most.
pub type Stall = (Arc<Tablet>, Need);

pub struct Storage {
    pub settings: Settings,
    pub quotas: Quotas,
    pub memtables: Arc<Usage>,
    pub write_buffers: Arc<Usage>,
    pub failures: Failures,
    pub segments: Arc<SegmentStore>,
    pub staging: Staging,
    pub checkpointing: Mutex<()>,
    /// Tablets whose copies wait to be saved, and the turn to save them.
    pub installed: Mutex<Vec<Arc<Tablet>>>,
    pub saving_installed: Mutex<()>,
    pub stalls: tokio::sync::Mutex<mpsc::UnboundedReceiver<Stall>>,
    pub stall_sender: mpsc::UnboundedSender<Stall>,
    /// The shares of prepared writes that it lacked when it was last asked.
    pub wanted_shares: watch::Sender<Vec<PreparedShare>>,
    /// Ends the work that can be left undone.
    pub stopping: CancellationToken,
    pub manifests: Directory,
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

/// How often each kind of work has failed since the node started.
#[derive(Default)]
pub struct Failures {
    pub commits: AtomicU64,
    pub checkpoints: AtomicU64,
    pub compactions: AtomicU64,
}

impl Storage {
    pub fn open(directory: &Path, settings: &Settings) -> Result<Self> {
        let segments = SegmentStore::open(directory.join("segments"), settings)?;
        let (staging, checkpoint) =
            Staging::open::<Job>(&directory.join("log"), &segments, settings)?;
        let (manifests, paths) = Directory::open(directory.join("tablets"))?;
        let (tablets, memtables) = (DashMap::new(), Arc::default());
        for path in paths {
            if let Some(id) = tablet_of(&path) {
                tablets.insert(id, Arc::new(Tablet::open(id, path, &memtables, &segments)?));
            } else if path.extension().is_some_and(|extension| extension == "tmp") {
                fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause))?;
            }
        }
        let (stall_sender, stalls) = mpsc::unbounded_channel();
        let storage = Self {
            settings: settings.clone(),
            quotas: Quotas::new(settings),
            memtables,
            write_buffers: Arc::default(),
            failures: Failures::default(),
            position: watch::Sender::new(checkpoint.through),
            segments: Arc::new(segments),
            staging,
            checkpointing: Mutex::default(),
            installed: Mutex::default(),
            saving_installed: Mutex::default(),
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
        self.work(unstarted);
    }

    pub fn position(&self) -> Tso {
        *self.position.borrow()
    }

    pub fn raise_horizon(&self, oldest_snapshot: Tso) {
        let mut horizon = self.horizon.lock();
        *horizon = oldest_snapshot.max(*horizon);
    }

    pub fn advance_to(&self, position: Tso) {
        self.position.send_replace(position);
    }

    /// Returns the tablet if it needs a worker. The map stays locked, so that the tablet cannot be
    /// removed in between.
    pub fn enqueue(&self, id: TabletId, job: Job) -> Option<Arc<Tablet>> {
        let manifest = || {
            self.manifests
                .path()
                .join(format!("{id}.{MANIFEST_EXTENSION}"))
        };
        let new = || Arc::new(Tablet::new(id, manifest(), &self.memtables));
        let tablet = self.tablets.entry(id).or_insert_with(new);
        tablet.enqueue(job).then(|| Arc::clone(&tablet))
    }

    /// Gives a tablet that no feed entry has named, and that those up to `tso` will not drop.
    pub fn claim(self: &Arc<Self>, id: TabletId, tso: Tso) -> Option<Arc<Tablet>> {
        let task = Task::Reach(Tso::ZERO);
        self.work(Vec::from_iter(self.enqueue(id, Job { tso, task })));
        self.tablet(id)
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
    pub fn tidy(self: &Arc<Self>) -> Result<()> {
        self.staging.expire(self.position());
        self.staging.forget_recent(self.segments.disk.is_full());
        self.segments.sweep();
        self.segments.disk.measure();
        if self.segments.take_alarm() {
            let mut tablets = self.all_tablets();
            tablets.retain(|tablet| tablet.look_for_damage() && tablet.wake());
            self.work(tablets);
        }
        self.segments.check_synced()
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
            catch_panic(|| work(&storage)).inspect_err(|cause| storage.fail(cause))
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
            false => BUFFER_BYTES_MAX.min(self.quotas.one_memtable()),
        };
        // Past the quota, those above half their fair share make room.
        let quota = self.quotas.memtables();
        let is_crowded = self.memtables.bytes() > quota;
        Context {
            segments: &self.segments,
            memtable_bytes: self.settings.memtable_bytes.min(bytes_max),
            footprint_max: is_crowded.then(|| quota / 2 / self.memtables.holders().max(1)),
            horizon: *self.horizon.lock(),
            failures: &self.failures.commits,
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

pub fn is_unsound(health: &Health) -> bool {
    *health != Health::Sound
}

fn tablet_of(manifest: &Path) -> Option<TabletId> {
    let (id, extension) = manifest.file_name()?.to_str()?.split_once('.')?;
    let id = id.parse().ok().filter(|_| extension == MANIFEST_EXTENSION);
    id.map(TabletId)
}
