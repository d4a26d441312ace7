//! What one process knows about a backend that it calls: whether the backend has been slow lately,
//! and how much is still being sent to it. `freshet-client` keeps and uses both.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use freshet_types::BackendId;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// A backend that stayed silent while another replica answered is asked last for this long.
const SUSPECT_DURATION: Duration = Duration::from_secs(5);
/// The budget for late writes to one backend. A write is late if it is still being sent after a
/// majority has made it durable and its writer has moved on.
const LATE_BYTES_MAX: usize = 128 << 20;
/// The least that a late write is charged, which also bounds the number of late writes.
const LATE_WRITE_BYTES_MIN: usize = 128 << 10;

/// One process's record of one backend. Everything in the process that calls the backend shares it.
#[derive(Debug)]
pub struct BackendLink {
    id: BackendId,
    name: String,
    silent_at: Mutex<Option<Instant>>,
    late_bytes: Arc<Semaphore>,
}

impl BackendLink {
    /// `name` identifies the backend in errors and logs.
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
        silent_at.is_some_and(|moment| moment.elapsed() < SUSPECT_DURATION)
    }

    /// Records that the backend stayed silent while another replica answered.
    pub fn suspect(&self) {
        *self.silent_at.lock() = Some(Instant::now());
    }

    /// Charges a late write to the backend's budget until the permit is dropped. Returns `None` if
    /// the budget is used up.
    pub fn admit_late_write(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let cost = u32::try_from(bytes.max(LATE_WRITE_BYTES_MIN)).ok()?;
        let budget = Arc::clone(&self.late_bytes);
        budget.try_acquire_many_owned(cost).ok()
    }
}

impl fmt::Display for BackendLink {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}
