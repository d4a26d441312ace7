//! Remembers for a moment whether a remote backend is ready for inline rows, so that a stream of
//! small commits does not pay a round trip for each.
//!
//! A stale answer loses nothing. A commit that reaches a backend which has just failed is durable
//! in the Raft log, and waits in the backend's feed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::SetOnce;

/// How long an answer is used, counted from when it was asked for. One that is used in the second
/// half of this time is renewed in the background.
const LEASE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct ReadinessLease(Mutex<LeaseState>);

#[derive(Default)]
struct LeaseState {
    /// The last answer, and when it was asked for.
    last: Option<(Instant, bool)>,
    /// The answer to the call that is under way. There is at most one, so a frozen backend costs
    /// one call however many commits there are.
    next: Option<Arc<SetOnce<bool>>>,
}

impl ReadinessLease {
    pub async fn answer<F>(self: &Arc<Self>, ask: impl FnOnce() -> F) -> bool
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let next = {
            let mut state = self.0.lock();
            let last = state.last.map(|(asked, answer)| (asked.elapsed(), answer));
            if let Some((age, answer)) = last
                && age < LEASE / 2
            {
                return answer;
            }
            let next = state.next.get_or_insert_with(|| self.renew(ask()));
            match last {
                Some((age, answer)) if age < LEASE => return answer,
                _ => Arc::clone(next),
            }
        };
        *next.wait().await
    }

    fn renew(
        self: &Arc<Self>,
        call: impl Future<Output = bool> + Send + 'static,
    ) -> Arc<SetOnce<bool>> {
        let (lease, asked) = (Arc::clone(self), Instant::now());
        let next = Arc::new(SetOnce::new());
        let answered = Arc::clone(&next);
        tokio::spawn(async move {
            let answer = call.await;
            *lease.0.lock() = LeaseState {
                last: Some((asked, answer)),
                next: None,
            };
            let _ = answered.set(answer);
        });
        next
    }
}
