//! Waits for a table's indexes to be built. Backends build them unasked, so this only hurries them
//! and finds out when they are done.

use std::collections::BTreeMap;
use std::time::Duration;

use freshet_api::backend::{CompactionGoal, CompactionRequest};
use freshet_types::{BackendId, Result, TableId, TabletId, Tso};
use futures::future::join_all;
use tokio::time::sleep;

use crate::ClusterManager;

/// How often a backend that is being waited for is checked for silence.
const LIVENESS_POLL: Duration = Duration::from_millis(500);

impl ClusterManager {
    /// Returns once each replica on a live backend has indexed the rows that it has now. A failure
    /// on one backend does not stop the others.
    pub async fn build_indexes(&self, id: TableId) -> Result<()> {
        let state = self.meta.latest();
        let mut by_backend = BTreeMap::<BackendId, Vec<TabletId>>::new();
        let partitions = state.table(id)?.partitions.iter();
        let tablets = partitions.flat_map(|partition| state.tablets_of(partition));
        for (id, tablet) in tablets.filter(|(_, tablet)| tablet.version != Tso::ZERO) {
            for replica in tablet.replicas.iter() {
                by_backend.entry(replica.backend).or_default().push(id);
            }
        }
        let state = &*state;
        let build_on = |(id, tablets)| async move {
            let request = CompactionRequest {
                tablets,
                goal: CompactionGoal::Indexed,
                after: state.last_tso(),
                oldest_snapshot: self.meta.oldest_snapshot(),
            };
            let backend = self.backends.connect(state, id)?;
            tokio::select! {
                biased;
                () = self.silence_of(id) => Ok(()),
                built = backend.compact(request) => built,
            }
        };
        let outcomes = join_all(by_backend.into_iter().map(build_on)).await;
        outcomes.into_iter().collect()
    }

    async fn silence_of(&self, backend: BackendId) {
        while self.backends.is_alive(backend) {
            sleep(LIVENESS_POLL).await;
        }
    }
}
