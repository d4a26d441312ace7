//! The status of nodes and replicas, for SHOW, the console and `freshet admin`. Any frontend can
//! answer, since it asks the backends about their replicas.

use freshet_api::backend::ReplicaHealth;
use freshet_meta::{MetaState, Table, TabletEntry};
use freshet_proto::admin::{Backend, Frontend};
use freshet_types::partition::Replica;
use freshet_types::{BackendId, ReplicaId, TabletId, Tso};

use crate::ClusterManager;

/// The status of one replica. Its version and sizes are `None` if the backend did not answer.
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

impl ClusterManager {
    pub fn frontend_statuses(&self) -> Vec<Frontend> {
        let members = self.meta.members().into_iter();
        let frontends = members.map(|member| Frontend {
            id: member.id,
            address: member.address,
            alive: member.is_alive,
            is_leader: member.is_leader && member.is_alive,
            is_voter: member.is_voter,
            version: member.version.map(|version| version.0),
        });
        frontends.collect()
    }

    /// Returns the status of each backend, sorted by address.
    pub fn backend_statuses(&self, state: &MetaState) -> Vec<Backend> {
        let counts = state.replica_counts();
        let backends = state.backends().map(|(id, entry)| Backend {
            id: id.0,
            address: entry.address.rpc(),
            http_port: entry.address.http_port.into(),
            alive: self.backends.is_alive(id),
            decommissioned: entry.draining.is_some(),
            tablet_num: counts[&id] as u64,
            version: self.meta.backends.version(id).map(|version| version.0),
        });
        let mut backends: Vec<_> = backends.collect();
        backends.sort_by(|a, b| a.address.cmp(&b.address));
        backends
    }

    pub async fn replica_statuses(&self, state: &MetaState, table: &Table) -> Vec<ReplicaStatus> {
        let tablets: Vec<_> = state.tablets_of_table(table).collect();
        let reports = self.replica_reports(state, tablets.iter().copied()).await;
        let mut statuses = Vec::new();
        for partition in &table.partitions {
            for (id, tablet) in state.tablets_of(partition) {
                statuses.extend(tablet.all_replicas().map(|replica| {
                    let (health, report) =
                        (reports.health(id, replica), reports.report(id, replica));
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

    pub async fn under_replicated_tablets(&self, state: &MetaState) -> usize {
        state.under_replicated(&self.replica_reports(state, std::iter::empty()).await)
    }
}

fn condition(
    tablet: &TabletEntry,
    replica: Replica,
    health: Option<&ReplicaHealth>,
) -> &'static str {
    match health {
        None => "UNREACHABLE",
        Some(ReplicaHealth::Damaged(_)) => "DAMAGED",
        _ if tablet.leaving.iter().any(|l| l.replica == replica) => "LEAVING",
        _ if !tablet.replicas.contains(&replica) => "CLONE",
        Some(ReplicaHealth::Stalled) => "BEHIND",
        Some(ReplicaHealth::Healthy) => "NORMAL",
    }
}
