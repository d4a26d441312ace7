//! Finds out whether a commit may carry its rows inline.
//!
//! Backends cannot refuse inline rows, so a majority of each tablet's replicas must have said that
//! they are ready for them. Otherwise the rows are staged, which waits for a backend that is behind
//! and reports why one cannot take them.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use freshet_meta::{MetaState, TabletEntry};
use freshet_types::BackendId;
use freshet_types::partition::Replica;
use futures::FutureExt;
use tokio::time::timeout;

use crate::BackendPool;

/// How long to wait for a silent backend without which some tablet has no majority.
const ANSWER_WAIT_MAX: Duration = Duration::from_millis(500);

impl BackendPool {
    /// Returns the backends that are known to be ready, once they are a majority for each of the
    /// tablets. Returns `None` if there is no such majority.
    pub async fn ready_majority(
        &self,
        state: &MetaState,
        tablets: &[&TabletEntry],
    ) -> Option<Vec<BackendId>> {
        let replicas = tablets.iter().flat_map(|it| it.receiving_replicas());
        let mut ids = Vec::from_iter(replicas.map(|replica| replica.backend));
        ids.sort_unstable();
        ids.dedup();
        let backends = Vec::from_iter(ids.iter().filter_map(|id| self.connect(state, *id).ok()));
        let mut calls = Vec::from_iter(backends.iter().map(|it| (it.link().id(), it.is_ready())));
        let mut ready = Vec::new();
        let answers = poll_fn(|task| {
            calls.retain_mut(|(id, call)| {
                let answer = call.poll_unpin(task);
                ready.extend((answer == Poll::Ready(true)).then_some(*id));
                answer.is_pending()
            });
            let is_ready = |replica: &&Replica| ready.contains(&replica.backend);
            let has_majority = tablets
                .iter()
                .all(|it| it.replicas.iter().filter(is_ready).count() * 2 > it.replicas.len());
            match has_majority || calls.is_empty() {
                true => Poll::Ready(has_majority),
                false => Poll::Pending,
            }
        });
        let has_majority = timeout(ANSWER_WAIT_MAX, answers).await == Ok(true);
        has_majority.then_some(ready)
    }
}
