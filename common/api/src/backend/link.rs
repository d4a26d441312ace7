//! What one process knows about a backend that it calls.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use freshet_types::BackendId;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A backend that lost a race by its silence is asked last for this long.
const SUSPICION: Duration = Duration::from_secs(5);
/// The rows that may be on their way to one backend after their writers have moved on.
const LATE_BYTES_MAX: usize = 128 << 20;
/// What a late write costs at the least, which also bounds their number.
const LATE_WRITE_BYTES_MIN: usize = 128 << 10;

/// Shared by everything in the process that calls the backend.
#[derive(Debug)]
pub struct Link {
    id: BackendId,
    name: String,
    silent_at: Mutex<Option<Instant>>,
    late_bytes: Arc<Semaphore>,
}

impl Link {
    /// Messages call the backend by `name`.
    pub fn new(id: BackendId, name: impl fmt::Display) -> Self {
        Self {
            id,
            name: format!("backend {name}"),
            silent_at: Mutex::default(),
            late_bytes: Arc::new(Semaphore::new(LATE_BYTES_MAX)),
        }
    }

    pub fn id(&self) -> BackendId {
        self.id
    }

    pub fn is_suspect(&self) -> bool {
        let silent_at = self.silent_at.lock();
        silent_at.is_some_and(|moment| moment.elapsed() < SUSPICION)
    }

    pub fn suspect(&self) {
        *self.silent_at.lock() = Some(Instant::now());
    }

    /// Room for a write that goes on in the background, if there is any.
    pub fn admit_late_write(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let cost = u32::try_from(bytes.max(LATE_WRITE_BYTES_MIN)).ok()?;
        let budget = Arc::clone(&self.late_bytes);
        budget.try_acquire_many_owned(cost).ok()
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}
