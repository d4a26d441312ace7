//! What operators can ask about replicas. Any frontend answers, by asking the backends.

use freshet_api::backend::{Audit, Digest, Health};
use freshet_meta::{Command, Replica, State, Table, Tablet};
use freshet_types::{BackendId, ReplicaId, Result, TabletId, Tso};
use futures::future::join_all;
use futures::{StreamExt, stream};
use itertools::Itertools;

use super::{Node, Snapshot};

const PARALLEL_AUDITS_MAX: usize = 4;

/// The figures are `None` if the backend did not answer.
pub struct ReplicaStatus {
    pub partition: String,
    pub tablet: TabletId,
    pub replica: ReplicaId,
    pub backend: BackendId,
    pub condition: &'static str,
    pub version: Option<Tso>,
    pub rows: Option<u64>,
    pub bytes: Option<u64>,
    pub binlog_bytes: Option<u64>,
}

impl Node {
    pub(crate) async fn replica_statuses(
        &self,
        state: &State,
        table: &Table,
    ) -> Vec<ReplicaStatus> {
        let tablets: Vec<_> = state.tablets_of_table(table).collect();
        let survey = self.survey(state, tablets.iter().copied()).await;
        let mut statuses = Vec::new();
        for partition in &table.partitions {
            for (id, tablet) in state.tablets_of(partition) {
                statuses.extend(tablet.all_replicas().map(|replica| {
                    let (health, report) = (survey.health(id, replica), survey.report(id, replica));
                    ReplicaStatus {
                        partition: partition.name.clone(),
                        tablet: id,
                        replica: replica.id,
                        backend: replica.backend,
                        condition: condition(tablet, replica, health),
                        version: health.map(|_| report.map_or(Tso::ZERO, |r| r.version)),
                        rows: health.map(|_| report.map_or(0, |report| report.rows)),
                        bytes: health.map(|_| report.map_or(0, |report| report.bytes)),
                        binlog_bytes: health.map(|_| report.map_or(0, |it| it.binlog_bytes)),
                    }
                }));
            }
        }
        statuses
    }

    pub(crate) async fn under_replicated_tablets(&self, state: &State) -> usize {
        state.under_replicated(&self.survey(state, std::iter::empty()).await)
    }

    /// Returns once the backend at `HOST:PORT` is draining. [`State::replicas_at`] tells the rest.
    pub(crate) async fn decommission(&self, address: &str) -> Result<()> {
        let address = address.to_owned();
        let command = Command::Decommission { address };
        self.meta.propose(command).await.map(drop)
    }

    /// Has each replica verify its files, and compares their rows and binlogs in the snapshot.
    /// Gives what is wrong. A replica that is found damaged is copied again.
    pub(crate) async fn check_table(
        &self,
        snapshot: &Snapshot,
        table: &Table,
    ) -> Result<Vec<String>> {
        let state = &*snapshot.state;
        let table = state.table(table.id)?;
        let checks = state.tablets_of_table(table).map(|(id, tablet)| {
            let audit = Audit {
                tablet: id,
                version: tablet.version,
                schema: table.schema().clone(),
                records_after: table.earliest_version.unwrap_or_default(),
            };
            self.check_tablet(state, tablet, audit)
        });
        let checks = stream::iter(checks.collect_vec());
        Ok(checks.buffered(PARALLEL_AUDITS_MAX).concat().await)
    }

    async fn check_tablet(&self, state: &State, tablet: &Tablet, audit: Audit) -> Vec<String> {
        let (id, audit) = (audit.tablet, &audit);
        let ask = |backend: BackendId| async move {
            let name = state.backend(backend).map(|entry| entry.address.rpc());
            let digest = async {
                let backend = self.backends.connect(state, backend)?;
                backend.audit(audit.clone()).await
            };
            (name.unwrap_or_default(), digest.await)
        };
        let asked = tablet.replicas.iter().map(|replica| ask(replica.backend));
        let (mut problems, mut digests) = (Vec::new(), Vec::<(_, Digest)>::new());
        for (name, digest) in join_all(asked.collect_vec()).await {
            match digest {
                Ok(digest) => digests.push((name, digest)),
                Err(cause) => problems.push(format!("tablet {id} on backend {name}: {cause}")),
            }
        }
        if !digests.iter().map(|(_, digest)| digest).all_equal() {
            let each = digests.iter().map(|(name, Digest { rows, records })| {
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

fn condition(tablet: &Tablet, replica: Replica, health: Option<&Health>) -> &'static str {
    match health {
        None => "UNREACHABLE",
        Some(Health::Damaged(_)) => "DAMAGED",
        _ if tablet.leaving.iter().any(|l| l.replica == replica) => "LEAVING",
        _ if !tablet.replicas.contains(&replica) => "CLONE",
        Some(Health::Behind) => "BEHIND",
        Some(Health::Sound) => "NORMAL",
    }
}
