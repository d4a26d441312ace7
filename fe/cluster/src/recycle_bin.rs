//! Purges the recycle bin, when entries expire and when a backend is short of disk space.

use freshet_meta::{CatalogChange, CommandOutcome, CommitRequest, MetaCommand};
use freshet_types::{BackendId, Result, TabletId, Tso, bail};

use crate::ClusterManager;

impl ClusterManager {
    pub(crate) async fn purge_expired(&self) -> Result<()> {
        let (state, expired) = (
            self.meta.latest(),
            self.meta.now().minus(self.settings.recycle_bin_keep),
        );
        // Purge the oldest first, so that no entry has already gone with its table or database when
        // its own change is applied.
        let old = state
            .recycle_bin()
            .into_iter()
            .take_while(|it| it.dropped <= expired);
        let changes: Vec<_> = old
            .map(|recycled| CatalogChange::Purge(recycled.id()))
            .collect();
        if !changes.is_empty() {
            self.purge(changes).await?;
        }
        Ok(())
    }

    /// Purges the oldest entry that uses disk space on a backend. Returns the TSO of the purge, and
    /// the tablets that it dropped on that backend.
    pub(crate) async fn purge_for_disk_space(
        &self,
        backend: BackendId,
    ) -> Result<Option<(Tso, Vec<TabletId>)>> {
        let state = self.snapshot().await?.state;
        let Some((id, mut tablets)) = state.oldest_recycled_on(backend) else {
            return Ok(None);
        };
        let tso = self.purge(vec![CatalogChange::Purge(id)]).await?;
        tracing::warn!(
            "id {id} was purged from the recycle bin, since backend {backend} is short of disk"
        );
        // The backend erases these tablets at once, so keep only those that are really gone in a
        // state that includes the purge.
        let after = self.snapshot().await?.state;
        tablets.retain(|id| after.tablet(*id).is_none());
        Ok(Some((tso, tablets)))
    }

    async fn purge(&self, changes: Vec<CatalogChange>) -> Result<Tso> {
        let commit = CommitRequest {
            changes,
            ..CommitRequest::default()
        };
        match self.meta.propose(MetaCommand::Commit(commit)).await? {
            CommandOutcome::Applied(tso) => Ok(tso),
            other => bail!(Internal, "a purge had the unexpected outcome {other:?}"),
        }
    }
}
