//! The consistency check behind `ADMIN CHECK TABLE`, which compares the replicas of each tablet.

use freshet_api::backend::{ChecksumRequest, ReplicaChecksum};
use freshet_meta::{MetaSnapshot, MetaState, Table, TabletEntry};
use freshet_types::{BackendId, Result};
use futures::future::join_all;
use futures::{StreamExt, stream};
use itertools::Itertools;

use crate::ClusterManager;

const PARALLEL_CHECKS_MAX: usize = 4;

impl ClusterManager {
    /// Has each replica verify its files, and compares the replicas' rows and binlogs as of the
    /// snapshot. Returns a message for each problem. A replica that is found damaged is copied
    /// again.
    pub async fn check_table(&self, snapshot: &MetaSnapshot, table: &Table) -> Result<Vec<String>> {
        let state = &*snapshot.state;
        let table = state.table(table.id)?;
        let checks = state.tablets_of_table(table).map(|(id, tablet)| {
            let request = ChecksumRequest {
                tablet: id,
                version: tablet.version,
                schema: table.schema().clone(),
                records_after: table.earliest_version.unwrap_or_default(),
            };
            self.check_tablet(state, tablet, request)
        });
        let checks = stream::iter(checks.collect_vec());
        Ok(checks.buffered(PARALLEL_CHECKS_MAX).concat().await)
    }

    async fn check_tablet(
        &self,
        state: &MetaState,
        tablet: &TabletEntry,
        request: ChecksumRequest,
    ) -> Vec<String> {
        let (id, request) = (request.tablet, &request);
        let ask = |backend: BackendId| async move {
            let name = state.backend(backend).map(|entry| entry.address.rpc());
            let checksum = async {
                let backend = self.backends.connect(state, backend)?;
                backend.checksum_replica(request.clone()).await
            };
            (name.unwrap_or_default(), checksum.await)
        };
        let asked = tablet.replicas.iter().map(|replica| ask(replica.backend));
        let (mut problems, mut checksums) = (Vec::new(), Vec::<(_, ReplicaChecksum)>::new());
        for (name, checksum) in join_all(asked.collect_vec()).await {
            match checksum {
                Ok(checksum) => checksums.push((name, checksum)),
                Err(cause) => problems.push(format!("tablet {id} on backend {name}: {cause}")),
            }
        }
        if !checksums.iter().map(|(_, checksum)| checksum).all_equal() {
            let each = checksums.iter().map(|(name, ReplicaChecksum { rows, records })| {
                format!(
                    "backend {name} has {} rows (hash {:016x}) and {} binlog records (hash {:016x})",
                    rows.count, rows.hash, records.count, records.hash
                )
            });
            let each = each.format("; ");
            problems.push(format!("the replicas of tablet {id} differ: {each}"));
        }
        problems
    }
}
