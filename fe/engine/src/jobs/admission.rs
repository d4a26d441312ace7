//! Limits how many job runs start at once.
//!
//! One commit can wake thousands of jobs, and each run takes memory and threads before it has asked
//! for any. So a run needs a slot to start. A slow run gives its slot up while it goes on, so that
//! a few slow jobs cannot hold up the rest.

use std::future::pending;
use std::time::Duration;

use freshet_env::memory;
use tokio::sync::Semaphore;
use tokio::time::sleep;

const SLOT_COUNT: usize = 16;
/// A run keeps its slot for this long, and for longer while memory is tight.
const SLOT_TIME: Duration = Duration::from_millis(250);

static SLOTS: Semaphore = Semaphore::const_new(SLOT_COUNT);

/// Starts `run` once a slot is free. Runs get their slots in the order in which they asked.
pub async fn admit<T>(run: impl Future<Output = T>) -> T {
    let slot = SLOTS.acquire().await;
    let give_up_slot = async {
        sleep(SLOT_TIME).await;
        while memory::is_tight() {
            sleep(SLOT_TIME).await;
        }
        drop(slot);
        pending().await
    };
    tokio::select! {
        output = run => output,
        never = give_up_slot => never,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::FutureExt;
    use futures::future::join_all;
    use tokio::sync::Barrier;

    use super::*;

    #[tokio::test]
    async fn runs_start_a_few_at_a_time_and_slow_ones_hold_up_nobody() {
        const RUN_COUNT: usize = SLOT_COUNT + 3;
        let (started, all_started) = (AtomicUsize::new(0), Barrier::new(RUN_COUNT));
        let run = || async {
            started.fetch_add(1, Ordering::Relaxed);
            all_started.wait().await;
        };
        let mut runs = join_all((0..RUN_COUNT).map(|_| admit(run())));
        assert!((&mut runs).now_or_never().is_none());
        assert_eq!(started.load(Ordering::Relaxed), SLOT_COUNT);
        runs.await;
    }
}
