//! Helpers for running work that may block or panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use freshet_types::{Error, Result};

/// Runs `work` on a blocking thread, or inline if `is_quick` says that it takes less time than the
/// hand-over would.
pub async fn inline_or_blocking<T: Send + 'static>(
    is_quick: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match is_quick {
        true => work(),
        false => tokio::task::spawn_blocking(work).await?,
    }
}

/// Turns a panic into an error. The panic hook has already logged the panic's message.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::internal("the backend panicked")))
}
