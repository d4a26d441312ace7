//! Running work that may block or panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use freshet_types::{Error, Result};

/// Runs `work` on a thread that may block, unless it is quicker than handing it over.
pub async fn unless_quick<T: Send + 'static>(
    is_quick: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match is_quick {
        true => work(),
        false => tokio::task::spawn_blocking(work).await?,
    }
}

/// Turns a panic into an error. The panic's own message has been logged by then.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::internal("the backend panicked")))
}
