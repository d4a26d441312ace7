//! All of a backend's data: applying the feed to it, waiting for it, and checkpoints.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use dashmap::DashMap;
use freshet_common::frontend::FeedBatch;
use freshet_common::settings::Settings;
use freshet_common::{Error, Result, TabletId, Tso, bail, error};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};
use tokio_util::task::TaskTracker;

use crate::segment::{BUFFER_BYTES_MAX, SegmentStore};
use crate::stage::Staging;
use crate::tablet::{Context, Job, State, Tablet};

/// How long a read waits to hear of its version. Applying it may then take any time.
const FEED_WAIT: Duration = Duration::from_secs(10);
const PARALLEL_SAVES_MAX: usize = 4;
/// A checkpoint spills undecided writes above this fraction of the largest write that is logged.
const SPILLED_WRITE_DIVISOR: usize = 16;
const MANIFEST_EXTENSION: &str = "manifest";

pub struct Storage {
    pub settings: Settings,
    pub segments: Arc<SegmentStore>,
    pub staging: Staging,
    manifests: PathBuf,
    tablets: DashMap<TabletId, Arc<Tablet>>,
    /// Every feed entry at or below this has been queued on its tablets.
    position: watch::Sender<Tso>,
    /// No reader has a snapshot older than this.
    horizon: Mutex<Tso>,
    checkpointing: Mutex<()>,
    /// Why the node must stop.
    fault: SetOnce<Error>,
    /// The blocking work that may change files.
    tasks: TaskTracker,
}

impl Storage {
    pub fn open(directory: &Path, settings: &Settings) -> Result<Self> {
        let segments = Arc::new(SegmentStore::open(directory.join("segments"))?);
        let staging = Staging::open(&directory.join("log"), &segments)?;
        let manifests = directory.join("tablets");
        let tablets = DashMap::new();
        for path in crate::list_directory(&manifests)? {
            if let Some(id) = tablet_of(&path) {
                tablets.insert(id, Arc::new(Tablet::open(id, path, &segments)?));
            } else if path.extension().is_some_and(|extension| extension == "tmp") {
                fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause))?;
            }
        }
        Ok(Self {
            settings: settings.clone(),
            position: watch::Sender::new(staging.durable_through()),
            segments,
            staging,
            manifests,
            tablets,
            horizon: Mutex::default(),
            checkpointing: Mutex::default(),
            fault: SetOnce::new(),
            tasks: TaskTracker::new(),
        })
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
        let mut enqueue = |tablet: Arc<Tablet>, job| {
            if tablet.enqueue(job) {
                idle.push(tablet);
            }
        };
        for entry in batch.entries.into_iter().filter(|new| new.tso > position) {
            let tso = entry.tso;
            let mut committed = HashMap::new();
            for commit in entry.commits {
                let writes = commit.writes.iter().map(|id| {
                    let write = committed.entry(*id);
                    write
                        .or_insert_with(|| self.staging.commit(*id, tso))
                        .clone()
                });
                // Every write must be marked as committed, even after one that is missing.
                let writes = Vec::from_iter(writes).into_iter().collect();
                let tablet = self.tablet_or_new(commit.tablet);
                let job = Job::Commit {
                    tso,
                    commit,
                    writes,
                };
                enqueue(tablet, job);
            }
            for tablet in entry.dropped.iter().filter_map(|id| self.tablet(*id)) {
                enqueue(tablet, Job::Drop(tso));
            }
        }
        for tablet in idle {
            // Readers wait for the tablet's state, and a failure is a fault.
            drop(self.spawn(move |storage| {
                while tablet.work(storage.context())? {}
                Ok(())
            }));
        }
        self.position.send_replace(batch.through.max(position));
    }

    /// Waits until everything dispatched so far has been applied.
    pub async fn caught_up(&self) {
        let position = self.position();
        for tablet in self.all_tablets() {
            tablet.caught_up(position).await;
        }
    }

    /// A state of the tablet that has every commit at or below `version`.
    pub async fn state_at(&self, id: TabletId, version: Tso) -> Result<Arc<State>> {
        if version == Tso::ZERO {
            return Ok(Arc::default());
        }
        let state = match self.tablet(id).map(|tablet| tablet.state()) {
            Some(state) if state.version >= version => Some(state),
            _ => tokio::select! {
                state = self.wait_for(id, version) => state?,
                fault = self.fault() => bail!(Unavailable, "the backend has stopped: {fault}"),
            },
        };
        let state = state.filter(|state| !state.is_erased());
        state.ok_or_else(|| {
            error!(
                Unavailable,
                "tablet {id} was dropped or is not on this backend"
            )
        })
    }

    async fn wait_for(&self, id: TabletId, version: Tso) -> Result<Option<Arc<State>>> {
        let mut position = self.position.subscribe();
        let heard = position.wait_for(|position| *position >= version);
        if tokio::time::timeout(FEED_WAIT, heard).await.is_err() {
            bail!(
                Unavailable,
                "the backend has not heard of version {version}: it cannot reach a frontend"
            );
        }
        Ok(match self.tablet(id) {
            Some(tablet) => Some(tablet.caught_up(version).await),
            None => None,
        })
    }

    /// Moves everything dispatched so far into manifests, so that the log and the frontends can
    /// forget it. A crash at any step leaves manifests that are ahead of the durable position, and
    /// the replay skips what they already hold.
    pub fn checkpoint(&self) -> Result<()> {
        let _checkpointing = self.checkpointing.lock();
        let purge_below = self.staging.begin_checkpoint();
        let through = self.position();
        self.staging.expire(through);
        let gone = self.save_tablets(through)?;
        let spill_bytes = self.settings.logged_write_bytes_max / SPILLED_WRITE_DIVISOR;
        self.staging
            .finish_checkpoint(purge_below, through, &self.segments, spill_bytes)?;
        for tablet in gone {
            tablet.remove_manifest()?;
            self.tablets.remove(&tablet.id());
        }
        self.segments.sweep();
        Ok(())
    }

    /// Drops expired writes and deletes the files that nothing holds.
    pub fn tidy(&self) {
        self.staging.expire(self.position());
        self.segments.sweep();
    }

    /// Starts blocking work that dropping the future does not stop, and whose failure is a fault.
    pub fn spawn<F: FnOnce(&Self) -> Result<()> + Send + 'static>(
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

    pub fn fail(&self, cause: &Error) {
        // The first fault is the cause of any others.
        let _ = self.fault.set(cause.clone());
    }

    pub async fn fault(&self) -> Error {
        self.fault.wait().await.clone()
    }

    /// Waits for the work that has been started.
    pub async fn settle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Returns the tablets that can be removed once the checkpoint is durable.
    pub fn save_tablets(&self, through: Tso) -> Result<Vec<Arc<Tablet>>> {
        let unsaved = Mutex::new(self.all_tablets());
        let next = || unsaved.lock().pop();
        let gone = Mutex::new(Vec::new());
        let save = || {
            while let Some(tablet) = next() {
                if tablet.save(through, self.context())? {
                    gone.lock().push(tablet);
                }
            }
            Ok::<_, Error>(())
        };
        thread::scope(|scope| {
            let threads = [(); PARALLEL_SAVES_MAX].map(|()| scope.spawn(save));
            let mut threads = threads.into_iter();
            threads.try_for_each(|thread| thread.join().expect("saving a tablet panicked"))
        })?;
        Ok(gone.into_inner())
    }

    fn context(&self) -> Context<'_> {
        Context {
            segments: &self.segments,
            memtable_bytes: self.settings.memtable_bytes.min(BUFFER_BYTES_MAX),
            horizon: *self.horizon.lock(),
        }
    }

    fn tablet(&self, id: TabletId) -> Option<Arc<Tablet>> {
        self.tablets.get(&id).map(|tablet| Arc::clone(&tablet))
    }

    fn tablet_or_new(&self, id: TabletId) -> Arc<Tablet> {
        let manifest = || self.manifests.join(format!("{id}.{MANIFEST_EXTENSION}"));
        let new = || Arc::new(Tablet::new(id, manifest()));
        Arc::clone(&self.tablets.entry(id).or_insert_with(new))
    }

    fn all_tablets(&self) -> Vec<Arc<Tablet>> {
        let tablets = self.tablets.iter();
        tablets.map(|tablet| Arc::clone(&tablet)).collect()
    }
}

fn tablet_of(manifest: &Path) -> Option<TabletId> {
    let (id, extension) = manifest.file_name()?.to_str()?.split_once('.')?;
    let id = id.parse().ok().filter(|_| extension == MANIFEST_EXTENSION);
    id.map(TabletId)
}
