//! An execution is one run of a statement, a job or a load. It tracks the memory that the run
//! holds, and lets KILL, a time limit or a shortage of memory stop it.
//!
//! Each node that takes part in the run has an [`Execution`] with the same id. Stopping is
//! cooperative: it takes effect where the work checks for it, such as in [`Execution::run`].

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use dashmap::DashMap;
use freshet_types::{Error, Result, error};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

static RUNNING: LazyLock<DashMap<u64, Weak<ExecutionState>>> = LazyLock::new(DashMap::new);

/// A handle to one execution. Clones refer to the same execution.
#[derive(Clone, Debug)]
pub struct Execution(Arc<ExecutionState>);

#[derive(Debug, Default)]
struct ExecutionState {
    id: u64,
    bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
    stop: CancellationToken,
    /// Why the execution was stopped. It is set before `stop` is cancelled.
    cause: OnceLock<Error>,
    deadline: OnceLock<(Instant, Error)>,
    idle: Mutex<Duration>,
}

impl Execution {
    pub fn start() -> Self {
        Self::join(rand::random())
    }

    /// Returns this process's execution with that id, creating it if there is none.
    pub fn join(id: u64) -> Self {
        let mut entry = RUNNING.entry(id).or_default();
        Self(entry.upgrade().unwrap_or_else(|| {
            let mut state = ExecutionState::default();
            state.id = id;
            let state = Arc::new(state);
            *entry = Arc::downgrade(&state);
            state
        }))
    }

    /// Every execution that is running in this process.
    pub fn all() -> Vec<Self> {
        let running = RUNNING.iter().filter_map(|entry| entry.upgrade());
        running.map(Self).collect()
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Asks the execution to end with this error. If it is stopped twice, the first cause is kept.
    pub fn stop(&self, cause: Error) {
        self.0.cause.get_or_init(|| cause);
        self.0.stop.cancel();
    }

    /// Sets a time limit, which only later calls of [`Self::stopped`] observe. `setting` is the
    /// name of the limit, for the error message.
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

    /// Why the execution has been asked to stop, if it has.
    pub fn cause(&self) -> Option<&Error> {
        self.0.cause.get()
    }

    /// Waits until the execution is stopped or reaches its time limit, and returns the cause.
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

    /// Runs `work`, but drops it and fails if the execution is stopped first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            cause = self.stopped() => Err(cause),
            output = work => Ok(output),
        }
    }

    /// Like [`Self::run`], but if `work` is ready its result wins over a stop.
    pub async fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            output = work => Ok(output),
            cause = self.stopped() => Err(cause),
        }
    }

    /// Marks the start of a wait for changes. That time does not count towards logging the
    /// statement as slow.
    pub fn idle(&self) -> IdleGuard<'_> {
        IdleGuard(self, Instant::now())
    }

    pub fn idle_time(&self) -> Duration {
        *self.0.idle.lock()
    }

    /// The memory that the execution holds in this process.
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

impl Drop for ExecutionState {
    fn drop(&mut self) {
        RUNNING.remove_if(&self.id, |_, known| known.strong_count() == 0);
    }
}

/// Counts time as idle until it is dropped.
pub struct IdleGuard<'a>(&'a Execution, Instant);

impl Drop for IdleGuard<'_> {
    fn drop(&mut self) {
        *self.0.0.idle.lock() += self.1.elapsed();
    }
}
