//! A write whose rows are durable on backends, and which has yet to commit.

use std::collections::BTreeMap;

use freshet_api::backend::{CheckCondition, CheckRequest};
use freshet_client::failover;
use freshet_client::write::StagedWriteGuard;
use freshet_cluster::ClusterManager;
use freshet_meta::{MetaSnapshot, MetaState};
use freshet_types::partition::Replica;
use freshet_types::{ReplicaId, Result, TableId, TabletId, Tso, error};

pub struct PendingWrite {
    pub staged: StagedWriteGuard,
    pub deadline: Tso,
    pub last_lsn: i64,
    pub table: TableId,
    /// Each tablet written, with the replicas that were sent its fragment of the write.
    pub fragments: BTreeMap<TabletId, Vec<Replica>>,
    /// The snapshot that the write began with. The write does not know of replica moves that
    /// started later, so those wait until this snapshot is released.
    pub _began: MetaSnapshot,
    /// The snapshot that the write was computed from, or `None` if the write never conflicts.
    pub based_on: Option<MetaSnapshot>,
}

impl PendingWrite {
    pub(super) fn replicas_with_rows(&self) -> Vec<(TabletId, Vec<ReplicaId>)> {
        let durable_ids = |sent: &[Replica]| {
            let durable = sent.iter().filter(|r| self.staged.is_durable_on(r.backend));
            durable.map(|replica| replica.id).collect()
        };
        let fragments = self.fragments.iter();
        fragments
            .map(|(id, sent)| (*id, durable_ids(sent)))
            .collect()
    }

    /// Asks a replica whether a condition holds for this write's fragment of a tablet in `state`.
    pub async fn check(
        &self,
        cluster: &ClusterManager,
        state: &MetaState,
        id: TabletId,
        condition: CheckCondition,
    ) -> Result<bool> {
        let tablet = state
            .tablet(id)
            .ok_or_else(|| error!(Internal, "tablet {id} is unknown"))?;
        let check = CheckRequest {
            tablet: id,
            version: tablet.version,
            schema: state.table(self.table)?.schema().clone(),
            write: self.staged.id(),
            condition,
        };
        let replicas = cluster.backends.replicas(state, tablet)?;
        Box::pin(failover::check(replicas, check)).await
    }
}
