//! Waking those who wait for a commit. One task compares each state that this frontend applies with
//! the last, so a commit wakes only the waiters of its own tables, and an idle one costs nothing.

use dashmap::DashMap;
use freshet_meta::Meta;
use freshet_types::TableId;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Wakers {
    tables: DashMap<TableId, CancellationToken>,
    /// For the one task that starts and stops jobs.
    pub jobs: Notify,
    /// Ends every wait, since the frontend is shutting down.
    pub closing: CancellationToken,
}

impl Wakers {
    /// Fires once, when the table's streams may have changed. To miss nothing, call it before
    /// reading the state.
    pub fn next_stir(&self, table: TableId) -> CancellationToken {
        self.tables.entry(table).or_default().clone()
    }

    pub(super) async fn keep_waking(&self, meta: &Meta) {
        let mut states = meta.watch();
        let mut old = meta.latest();
        while states.changed().await.is_ok() {
            let new = states.borrow_and_update().clone();
            if !new.has_jobs_of(&old) {
                self.jobs.notify_one();
            }
            if !self.tables.is_empty() {
                let stirred = new.stirred_since(&old).into_iter();
                let waiters = stirred.filter_map(|table| self.tables.remove(&table));
                waiters.for_each(|(_, stir)| stir.cancel());
            }
            old = new;
        }
        std::future::pending().await
    }
}
