//! Giving new partitions their ids, and their tablets a home.

use std::ops::Range;

use freshet_common::partition::Bounds;
use freshet_common::{PartitionId, ReplicaId, Result, TabletId, bail};
use freshet_meta::{Command, Definition, NewPartition, Outcome, Replica};

use super::Node;

/// Bounds the size of a Raft entry.
const NEW_TABLETS_MAX: usize = 100_000;

impl Node {
    pub(crate) async fn reserve_id(&self) -> Result<u64> {
        Ok(self.reserve_ids(1).await?.start)
    }

    /// Spreads the tablets of these partitions evenly, over live backends if there are enough.
    pub(crate) async fn place(
        &self,
        definition: &Definition,
        partitions: Vec<(String, Bounds)>,
    ) -> Result<Vec<NewPartition>> {
        let (buckets, copies) = (definition.buckets, definition.replicas);
        let tablet_count = partitions.len() * buckets;
        if tablet_count > NEW_TABLETS_MAX {
            bail!(
                LimitExceeded,
                "The statement would create {tablet_count} tablets, past the limit of {NEW_TABLETS_MAX}"
            );
        }
        let mut backends: Vec<_> = self.meta.latest().backends().map(|(id, _)| id).collect();
        let alive = backends
            .iter()
            .copied()
            .filter(|id| self.backends.is_alive(*id));
        let alive: Vec<_> = alive.collect();
        if alive.len() >= copies {
            backends = alive;
        }
        assert!(
            backends.len() >= copies,
            "a table's replicas were checked against the backends"
        );

        let mut tablet_ids = self
            .reserve_ids(tablet_count * (1 + copies) + partitions.len())
            .await?;
        let mut other_ids = tablet_ids.start + tablet_count as u64..;
        let mut next_id = || other_ids.next().expect("the range has no end");
        let mut placed = Vec::new();
        for (name, bounds) in partitions {
            let tablets = tablet_ids.by_ref().take(buckets).map(|id| {
                let homes = backends
                    .iter()
                    .cycle()
                    .skip(id as usize % backends.len())
                    .take(copies);
                let replicas = homes.map(|backend| Replica {
                    id: ReplicaId(next_id()),
                    backend: *backend,
                });
                (TabletId(id), replicas.collect())
            });
            let tablets = tablets.collect();
            placed.push(NewPartition {
                id: PartitionId(next_id()),
                name,
                bounds,
                tablets,
            });
        }
        Ok(placed)
    }

    async fn reserve_ids(&self, count: usize) -> Result<Range<u64>> {
        match self
            .meta
            .propose(Command::ReserveIds {
                count: count as u64,
            })
            .await?
        {
            Outcome::Reserved(ids) => Ok(ids),
            other => bail!(Internal, "reserving ids came to {other:?}"),
        }
    }
}
