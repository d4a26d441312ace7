//! The global allocator, which counts the bytes in use so that `mem_limit` can be enforced.

use std::time::Duration;

use freshet_env::memory::CountingAllocator;
use mimalloc::MiMalloc;
use tokio::task::spawn_blocking;

#[global_allocator]
static ALLOCATOR: CountingAllocator<MiMalloc> = CountingAllocator(MiMalloc);

const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// Periodically returns freed memory to the operating system. Left alone, mimalloc does that only
/// while the process is busy.
pub async fn keep_trimming() {
    while spawn_blocking(|| mimalloc::collect(false)).await.is_ok() {
        tokio::time::sleep(TRIM_INTERVAL).await;
    }
}
