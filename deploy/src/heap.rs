//! The process's allocator.

use std::time::Duration;

use freshet_env::memory::Counted;
use mimalloc::MiMalloc;
use tokio::task::spawn_blocking;

#[global_allocator]
static ALLOCATOR: Counted<MiMalloc> = Counted(MiMalloc);

const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// Gives freed memory back to the system. By itself, mimalloc does so only while it is busy.
pub async fn keep_trimming() {
    while spawn_blocking(|| mimalloc::collect(false)).await.is_ok() {
        tokio::time::sleep(TRIM_INTERVAL).await;
    }
}
