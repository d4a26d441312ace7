//! Allocates ids for new partitions, and chooses the backends for their tablets' replicas.

use std::ops::Range;

use freshet_meta::{CommandOutcome, MetaCommand, NewPartition, TableDefinition};
use freshet_types::partition::{PartitionBounds, Replica};
use freshet_types::{BackendId, PartitionId, ReplicaId, Result, TabletId, bail};

use crate::ClusterManager;

/// The most tablets that one statement may create. It bounds the size of a Raft entry.
const NEW_TABLETS_MAX: usize = 100_000;

impl ClusterManager {
    pub async fn reserve_id(&self) -> Result<u64> {
        Ok(self.reserve_ids(1).await?.start)
    }

    /// Fails if a table that is about to have `count` partitions would exceed `partitions_max`.
    pub fn check_partition_count(&self, table: &str, count: usize) -> Result<()> {
        let limit = self.settings.limits.partitions_max;
        if count > limit {
            bail!(
                LimitExceeded,
                "Table '{table}' would have more than the limit of {limit} partitions ('partitions_max')"
            );
        }
        Ok(())
    }

    /// Spreads the tablets of these partitions evenly, over live backends if there are enough.
    pub async fn place(
        &self,
        definition: &TableDefinition,
        partitions: Vec<(String, PartitionBounds)>,
    ) -> Result<Vec<NewPartition>> {
        let (buckets, mut copies) = (definition.buckets, definition.replicas);
        if definition.replicas_goal().is_some() {
            // A backend may have been decommissioned since the statement read the definition.
            copies = copies.min(self.meta.latest().staying_backends().count().max(1));
        }
        let tablet_count = partitions.len() * buckets;
        if tablet_count > NEW_TABLETS_MAX {
            bail!(
                LimitExceeded,
                "The statement would create {tablet_count} tablets, past the limit of {NEW_TABLETS_MAX}"
            );
        }
        let (live, dead) = self.candidate_backends(copies)?;
        let mut tablet_ids = self
            .reserve_ids(tablet_count * (1 + copies) + partitions.len())
            .await?;
        let first_id = tablet_ids.start;
        let mut other_ids = first_id + tablet_count as u64..;
        let mut next_id = || other_ids.next().expect("the range has no end");
        let mut placed = Vec::new();
        for (name, bounds) in partitions {
            let tablets = tablet_ids.by_ref().take(buckets).map(|id| {
                let replica_set =
                    choose_replica_set(&live, &dead, copies, (id - first_id) as usize).into_iter();
                let replicas = replica_set.map(|backend| Replica {
                    id: ReplicaId(next_id()),
                    backend,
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

    /// Returns the live and the dead backends that take new replicas. If there is a choice, those
    /// with the fewest replicas come first in each list.
    fn candidate_backends(&self, copies: usize) -> Result<(Vec<BackendId>, Vec<BackendId>)> {
        let state = self.meta.latest();
        let mut backends: Vec<_> = state.staying_backends().collect();
        if backends.len() < copies {
            bail!(
                Invalid,
                "replication_num is {copies}, but the number of backends that are not being \
                 decommissioned is {}",
                backends.len()
            );
        }
        if backends.len() > copies {
            let counts = state.replica_counts();
            backends.sort_by_key(|id| counts[id]);
        }
        let backends = backends.into_iter();
        Ok(backends.partition(|id| self.backends.is_alive(*id)))
    }

    pub async fn reserve_ids(&self, count: usize) -> Result<Range<u64>> {
        match self
            .meta
            .propose(MetaCommand::ReserveIds {
                count: count as u64,
            })
            .await?
        {
            CommandOutcome::Reserved(ids) => Ok(ids),
            other => bail!(
                Internal,
                "reserving ids had the unexpected outcome {other:?}"
            ),
        }
    }
}

/// Chooses the backends for a statement's `nth` tablet, round-robin and live ones first. A tablet's
/// first replica serves its reads, so that position rotates among the backends too.
pub(crate) fn choose_replica_set(
    live: &[BackendId],
    dead: &[BackendId],
    copies: usize,
    nth: usize,
) -> Vec<BackendId> {
    let round_robin = |backends: &[BackendId], count: usize| -> Vec<_> {
        let start = (nth * count).checked_rem(backends.len()).unwrap_or(0);
        let round = backends.iter().cycle().skip(start);
        round.take(count).copied().collect()
    };
    let mut replica_set = round_robin(live, copies.min(live.len()));
    replica_set.extend(round_robin(dead, copies - replica_set.len()));
    replica_set.rotate_left(nth * copies / live.len().max(copies) % copies);
    replica_set
}
