//! One run of a statement, a job or a load: the memory that it holds, and the means to stop it.
//!
//! Each node that takes part has an [`Execution`] under the same id.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use dashmap::DashMap;
use freshet_types::{Error, Result, error};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

static RUNNING: LazyLock<DashMap<u64, Weak<Shared>>> = LazyLock::new(DashMap::new);

/// Clones stand for the same run.
#[derive(Clone, Debug)]
pub struct Execution(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    id: u64,
    bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
    stop: CancellationToken,
    /// Set before `stop` is cancelled.
    cause: OnceLock<Error>,
    deadline: OnceLock<(Instant, Error)>,
    idle: Mutex<Duration>,
}

impl Execution {
    pub fn start() -> Self {
        Self::join(rand::random())
    }

    /// This process's part in the run with that id.
    pub fn join(id: u64) -> Self {
        let mut entry = RUNNING.entry(id).or_default();
        Self(entry.upgrade().unwrap_or_else(|| {
            let mut shared = Shared::default();
            shared.id = id;
            let shared = Arc::new(shared);
            *entry = Arc::downgrade(&shared);
            shared
        }))
    }

    /// Those of this process.
    pub fn all() -> Vec<Self> {
        let running = RUNNING.iter().filter_map(|entry| entry.upgrade());
        running.map(Self).collect()
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Asks it to end with this error. The first cause stands.
    pub fn stop(&self, cause: Error) {
        self.0.cause.get_or_init(|| cause);
        self.0.stop.cancel();
    }

    /// It counts for the calls of [`Self::stopped`] that follow. `setting` names the limit.
    pub fn stop_after(&self, limit: Duration, setting: &str) {
        if let Some(deadline) = Instant::now().checked_add(limit) {
            let cause = error!(
                TimedOut,
                "Query execution was interrupted, maximum statement execution time exceeded: \
                 '{setting}' allows {limit:?}"
            );
            self.0.deadline.get_or_init(|| (deadline, cause));
        }
    }

    /// Why it has been asked to stop, if it has.
    pub fn cause(&self) -> Option<&Error> {
        self.0.cause.get()
    }

    pub async fn stopped(&self) -> Error {
        match self.0.deadline.get() {
            None => self.0.stop.cancelled().await,
            Some((deadline, cause)) => {
                if timeout_at(*deadline, self.0.stop.cancelled())
                    .await
                    .is_err()
                {
                    self.stop(cause.clone());
                }
            }
        }
        self.cause().expect("a stop has its cause").clone()
    }

    /// Drops `work` if it is stopped first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            cause = self.stopped() => Err(cause),
            output = work => Ok(output),
        }
    }

    /// Like [`Self::run`], but gives up only if `work` is not ready.
    pub async fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            output = work => Ok(output),
            cause = self.stopped() => Err(cause),
        }
    }

    /// Marks a wait for changes, which does not make a statement slow.
    pub fn idle(&self) -> Idle<'_> {
        Idle(self, Instant::now())
    }

    pub fn idle_time(&self) -> Duration {
        *self.0.idle.lock()
    }

    /// What it holds in this process.
    pub fn bytes(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }

    pub fn peak_bytes(&self) -> usize {
        self.0.peak_bytes.load(Relaxed)
    }

    pub fn grow(&self, bytes: usize) {
        let total = self.0.bytes.fetch_add(bytes, Relaxed) + bytes;
        self.0.peak_bytes.fetch_max(total, Relaxed);
    }

    pub fn shrink(&self, bytes: usize) {
        self.0.bytes.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        RUNNING.remove_if(&self.id, |_, known| known.strong_count() == 0);
    }
}

/// The wait lasts until this is dropped.
pub struct Idle<'a>(&'a Execution, Instant);

impl Drop for Idle<'_> {
    fn drop(&mut self) {
        *self.0.0.idle.lock() += self.1.elapsed();
    }
}
