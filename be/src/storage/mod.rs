//! All of a backend's data: its tablets, its staged writes and the segment files that they share.
//!
//! The `service` opens one [`Storage`] for the data directory. Commits come in through `apply`,
//! `checkpoint` makes them durable, and readers get a tablet's state from [`Storage::state_at`].
//! `compaction` and `replication` add methods of their own to it.
//!
//! Work that changes files runs on blocking threads that the storage tracks, so that it is not cut
//! off when a future is dropped and the node can wait for it before it stops.

mod apply;
mod checkpoint;
mod inline;
mod scrub;

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use dashmap::DashMap;
use freshet_api::backend::{BackendReport, PreparedFragment, ReplicaHealth};
use freshet_env::memory;
use freshet_env::settings::Settings;
use freshet_types::{Error, Result, TabletId, Tso, bail, error};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::resources::{MemoryQuotas, MemoryUsage, SyncedDirectory, catch_panic};
use crate::segment::{BUFFER_BYTES_MAX, SegmentStore, TIGHT_BUFFER_BYTES};
use crate::tablet::{
    ApplyContext, IndexBacklog, StallReason, Tablet, TabletOp, TabletOpKind, TabletState,
    TabletView,
};
use crate::wal::StagingArea;
use inline::InlineCommits;

/// How long a read waits for the feed to reach its version. Applying the version has no time limit.
const FEED_WAIT: Duration = Duration::from_secs(10);
/// How long a read waits for a stalled tablet to recover.
const STALL_WAIT: Duration = Duration::from_secs(4);
const MANIFEST_EXTENSION: &str = "manifest";

/// A tablet whose worker has stopped, and why. A tablet has at most one stall at a time.
pub type StalledTablet = (Arc<Tablet>, StallReason);

pub struct Storage {
    pub settings: Settings,
    pub quotas: MemoryQuotas,
    pub memtables: Arc<MemoryUsage>,
    pub write_buffers: Arc<MemoryUsage>,
    pub index_backlog: Arc<IndexBacklog>,
    pub failures: FailureCounters,
    pub segments: Arc<SegmentStore>,
    pub staging: StagingArea,
    pub checkpointing: Mutex<()>,
    /// Tablets whose new copies are waiting to be saved. Whoever holds `saving_installed` saves
    /// them.
    pub installed: Mutex<Vec<Arc<Tablet>>>,
    pub saving_installed: Mutex<()>,
    pub stalls: tokio::sync::Mutex<mpsc::UnboundedReceiver<StalledTablet>>,
    pub stall_sender: mpsc::UnboundedSender<StalledTablet>,
    /// How many tablets are waiting for replica recovery.
    pub stalled_count: AtomicUsize,
    /// The fragments of prepared writes that were missing when the leader last asked.
    pub wanted_fragments: watch::Sender<Vec<PreparedFragment>>,
    /// Cancelled when the node stops, to end the work that can safely be left unfinished.
    pub stopping: CancellationToken,
    pub manifests: SyncedDirectory,
    tablets: DashMap<TabletId, Arc<Tablet>>,
    inline: InlineCommits,
    /// Every feed entry at or below this TSO has been queued on its tablets.
    feed_position: watch::Sender<Tso>,
    /// No reader has a snapshot older than this TSO, so history before it can be dropped.
    oldest_snapshot: Mutex<Tso>,
    /// The error that forces the node to stop, if there has been one.
    fault: SetOnce<Error>,
    /// Tracks the blocking work that may change files.
    tasks: TaskTracker,
    /// Tablets that had work to do when the directory was opened, until [`Self::start`] runs them.
    unstarted: Mutex<Vec<Arc<Tablet>>>,
}

/// How often each kind of background work has failed since the node started.
#[derive(Default)]
pub struct FailureCounters {
    pub commits: AtomicU64,
    pub checkpoints: AtomicU64,
    pub compactions: AtomicU64,
}

impl Storage {
    pub fn open(directory: &Path, settings: &Settings) -> Result<Self> {
        let segments = SegmentStore::open(directory.join("segments"), settings)?;
        let (staging, checkpoint) =
            StagingArea::open::<TabletOp>(&directory.join("log"), &segments, settings)?;
        let (manifests, paths) = SyncedDirectory::open(directory.join("tablets"))?;
        let (tablets, memtables) = (DashMap::new(), Arc::default());
        let index_backlog = Arc::new(IndexBacklog::new(settings));
        for path in paths {
            if let Some(id) = tablet_of(&path) {
                tablets.insert(
                    id,
                    Arc::new(Tablet::open(
                        id,
                        path,
                        &memtables,
                        &index_backlog,
                        &segments,
                    )?),
                );
            } else if path.extension().is_some_and(|extension| extension == "tmp") {
                fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause))?;
            }
        }
        let (stall_sender, stalls) = mpsc::unbounded_channel();
        let storage = Self {
            settings: settings.clone(),
            quotas: MemoryQuotas::new(settings),
            memtables,
            write_buffers: Arc::default(),
            index_backlog,
            failures: FailureCounters::default(),
            feed_position: watch::Sender::new(checkpoint.through),
            segments: Arc::new(segments),
            staging,
            checkpointing: Mutex::default(),
            installed: Mutex::default(),
            saving_installed: Mutex::default(),
            stalls: stalls.into(),
            stall_sender,
            stalled_count: AtomicUsize::new(0),
            inline: InlineCommits::default(),
            wanted_fragments: watch::Sender::default(),
            stopping: CancellationToken::new(),
            manifests,
            tablets,
            oldest_snapshot: Mutex::default(),
            fault: SetOnce::new(),
            tasks: TaskTracker::new(),
            unstarted: Mutex::default(),
        };
        let mut idle = storage.all_tablets();
        idle.retain(|tablet| tablet.health() != ReplicaHealth::Healthy && tablet.wake());
        if !idle.is_empty() {
            // Files that nothing refers to may belong to a damaged manifest, and may be the only
            // copy of their rows.
            storage.segments.protect_unreferenced();
        }
        for (id, ops) in checkpoint.stalled {
            for TabletOp { tso, kind } in ops {
                let find = |write| storage.staging.commit(write, tso, true);
                let op = match kind {
                    TabletOpKind::Commit { commit, .. } => TabletOp::commit(tso, commit, find),
                    kind => TabletOp { tso, kind },
                };
                idle.extend(storage.enqueue(id, op));
            }
        }
        *storage.unstarted.lock() = idle;
        Ok(storage)
    }

    pub fn start(self: &Arc<Self>) {
        let unstarted = std::mem::take(&mut *self.unstarted.lock());
        self.start_workers(unstarted);
    }

    pub fn feed_position(&self) -> Tso {
        *self.feed_position.borrow()
    }

    pub fn raise_oldest_snapshot(&self, oldest_snapshot: Tso) {
        let mut known = self.oldest_snapshot.lock();
        *known = oldest_snapshot.max(*known);
    }

    pub fn advance_to(&self, position: Tso) {
        self.feed_position.send_replace(position);
    }

    /// Queues an op, and creates its tablet if necessary. Returns the tablet if it now needs a
    /// worker. The map stays locked meanwhile, so that the tablet cannot be removed before it has
    /// the op.
    pub fn enqueue(&self, id: TabletId, op: TabletOp) -> Option<Arc<Tablet>> {
        let manifest = || {
            self.manifests
                .path()
                .join(format!("{id}.{MANIFEST_EXTENSION}"))
        };
        let new = || {
            Arc::new(Tablet::new(
                id,
                manifest(),
                &self.memtables,
                &self.index_backlog,
            ))
        };
        let tablet = self.tablets.entry(id).or_insert_with(new);
        tablet.enqueue(op).then(|| Arc::clone(&tablet))
    }

    /// Creates a tablet that no feed entry has named, for a restore. Feed entries up to `tso` will
    /// not drop it.
    pub fn assign(self: &Arc<Self>, id: TabletId, tso: Tso) -> Option<Arc<Tablet>> {
        let kind = TabletOpKind::CatchUpTo(Tso::ZERO);
        self.start_workers(Vec::from_iter(self.enqueue(id, TabletOp { tso, kind })));
        self.tablet(id)
    }

    /// Waits until every tablet has applied what was dispatched so far, or has stalled.
    pub async fn caught_up(&self) {
        let position = self.feed_position();
        for tablet in self.all_tablets() {
            tablet.caught_up(position, is_unhealthy).await;
        }
    }

    /// Waits for a state of the tablet that includes every commit at or below `version`.
    pub async fn state_at(
        self: &Arc<Self>,
        id: TabletId,
        version: Tso,
    ) -> Result<Arc<TabletState>> {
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
            Some((ReplicaHealth::Damaged(cause), _)) => Err(cause),
            Some((_, state)) if state.version >= version && !state.is_erased() => Ok(state),
            _ => bail!(
                Unavailable,
                "tablet {id} was dropped or is not on this backend"
            ),
        }
    }

    /// Waits until every feed entry up to `version` has been queued.
    pub async fn wait_for_feed(&self, version: Tso) -> Result<()> {
        let mut position = self.feed_position.subscribe();
        let reached = position.wait_for(|position| *position >= version);
        if timeout(FEED_WAIT, reached).await.is_err() {
            bail!(
                Unavailable,
                "the backend has not heard of version {version}: it cannot reach a frontend"
            );
        }
        Ok(())
    }

    async fn wait_for(self: &Arc<Self>, id: TabletId, version: Tso) -> Result<Option<TabletView>> {
        self.wait_for_feed(version).await?;
        let Some(tablet) = self.tablet(id) else {
            return Ok(None);
        };
        if tablet.state().version < version {
            tablet.apply_if_quick(self.context());
        }
        let view = tablet.view();
        if view.state.version >= version {
            return Ok(Some(view));
        }
        self.end_gathering();
        tablet.caught_up(version, is_unhealthy).await;
        let recovered = tablet.caught_up(version, |health| {
            matches!(health, ReplicaHealth::Damaged(_))
        });
        let view = timeout(STALL_WAIT, recovered).await;
        let behind = |_| {
            error!(
                Unavailable,
                "the replica of tablet {id} is still catching up"
            )
        };
        view.map(Some).map_err(behind)
    }

    /// Reports on the tablets that were asked for, and on all that are behind or damaged.
    pub fn report(&self, asked: Vec<TabletId>) -> BackendReport {
        let asked = HashSet::<_>::from_iter(asked);
        let mut tablets = self.all_tablets();
        tablets.retain(|tablet| asked.contains(&tablet.id()) || is_unhealthy(&tablet.health()));
        BackendReport {
            is_full: self.segments.disk.is_full(),
            replicas: tablets.iter().map(|tablet| tablet.report()).collect(),
        }
    }

    /// Does the frequent, cheap maintenance. It drops expired writes, deletes unused files, and
    /// stalls the tablets whose files were found damaged so that they are copied again. It blocks.
    pub fn maintain(self: &Arc<Self>) -> Result<()> {
        self.staging.expire(self.feed_position());
        self.staging.forget_recent(self.segments.disk.is_full());
        self.segments.sweep();
        self.segments.disk.measure();
        if self.segments.take_new_damage() {
            let mut tablets = self.all_tablets();
            tablets.retain(|tablet| tablet.look_for_damage() && tablet.wake());
            self.start_workers(tablets);
        }
        self.segments.check_synced()
    }

    /// Forgets erased tablets and deletes their manifests. A checkpoint at `through` must be
    /// durable.
    pub fn remove_erased_tablets(&self, through: Tso) -> Result<()> {
        let mut outcome = Ok(());
        self.tablets.retain(|_, tablet| {
            let is_removable = outcome.is_ok() && tablet.is_removable(through);
            if is_removable {
                outcome = tablet.remove_manifest();
            }
            !is_removable
        });
        outcome
    }

    /// Starts blocking work whose failure stops the node. Dropping the future does not stop the
    /// work.
    pub fn run_critical<F: FnOnce(&Arc<Self>) -> Result<()> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<()>> + use<F> {
        let storage = Arc::clone(self);
        let task = self.tasks.spawn_blocking(move || {
            catch_panic(|| work(&storage)).inspect_err(|cause| storage.fail(cause))
        });
        async { task.await? }
    }

    /// Starts blocking work whose failure leaves the data as it was, and so goes only to the
    /// caller.
    pub fn run_blocking<T: Send + 'static, F: FnOnce(&Self) -> Result<T> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let storage = Arc::clone(self);
        let task = self.tasks.spawn_blocking(move || work(&storage));
        async { task.await? }
    }

    /// Stops the node, unless the cause is a full disk, which can be waited out.
    pub fn fail(&self, cause: &Error) {
        if !self.segments.disk.is_out_of_space(cause) {
            // Only the first fault is kept, since it is the cause of any others.
            let _ = self.fault.set(cause.clone());
        }
    }

    /// Resolves when the node has to stop, with the reason.
    pub async fn fault(&self) -> Error {
        self.fault.wait().await.clone()
    }

    /// Cancels optional work, and waits for all the blocking work that has been started.
    pub async fn stop_and_wait(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn context(&self) -> ApplyContext<'_> {
        let bytes_max = match memory::is_tight() {
            true => TIGHT_BUFFER_BYTES,
            false => BUFFER_BYTES_MAX.min(self.quotas.one_memtable()),
        };
        // Once the memtables are over their quota, those that use more than half of an equal split
        // are spilled.
        let quota = self.quotas.memtables();
        let is_over_quota = self.memtables.bytes() > quota;
        ApplyContext {
            segments: &self.segments,
            memtable_bytes: self.settings.memtable_bytes.min(bytes_max),
            footprint_max: is_over_quota
                .then(|| quota / 2 / self.memtables.nonzero_charges().max(1)),
            merged_bytes_max: usize::MAX,
            oldest_snapshot: *self.oldest_snapshot.lock(),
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

pub fn is_unhealthy(health: &ReplicaHealth) -> bool {
    *health != ReplicaHealth::Healthy
}

fn tablet_of(manifest: &Path) -> Option<TabletId> {
    let (id, extension) = manifest.file_name()?.to_str()?.split_once('.')?;
    let id = id.parse().ok().filter(|_| extension == MANIFEST_EXTENSION);
    id.map(TabletId)
}
