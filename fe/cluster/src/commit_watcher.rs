//! Wakes the readers and jobs that wait for a commit. One task compares each state that this
//! frontend applies with the previous one, so a commit wakes only the waiters of its own tables,
//! and an idle waiter costs nothing.

use dashmap::DashMap;
use freshet_meta::MetaGroup;
use freshet_types::TableId;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct CommitWatcher {
    tables: DashMap<TableId, CancellationToken>,
    /// Wakes the job scheduler when a job is created, changed or dropped.
    pub jobs_changed: Notify,
}

impl CommitWatcher {
    /// Returns a token that is cancelled when the table's streams may have changed. Call this
    /// before reading the state, so that no change is missed.
    pub fn next_change(&self, table: TableId) -> CancellationToken {
        self.tables.entry(table).or_default().clone()
    }

    pub(crate) async fn keep_watching(&self, meta: &MetaGroup) {
        let mut states = meta.watch();
        let mut old = meta.latest();
        while states.changed().await.is_ok() {
            let new = states.borrow_and_update().clone();
            if !new.has_same_jobs_as(&old) {
                self.jobs_changed.notify_one();
            }
            if !self.tables.is_empty() {
                let changed = new.tables_changed_since(&old).into_iter();
                let waiters = changed.filter_map(|table| self.tables.remove(&table));
                waiters.for_each(|(_, waiter)| waiter.cancel());
            }
            old = new;
        }
        std::future::pending().await
    }
}
