//! What the backends report about their replicas. It is an input to repair, and is not part of the
//! replicated state.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use freshet_api::backend::{BackendReport, ReplicaHealth, ReplicaReport};
use freshet_types::partition::Replica;
use freshet_types::{BackendId, TabletId, Tso};

/// What one frontend has learned from all the backends at one time.
#[derive(Clone, Debug, Default)]
pub struct ReplicaReports {
    /// The report of each live backend that answered.
    pub by_backend: BTreeMap<BackendId, ReportsByTablet>,
    /// For each backend that is not alive, the time since its last heartbeat.
    pub silent_for: BTreeMap<BackendId, Duration>,
    /// No open statement or transaction began before this TSO.
    pub oldest_snapshot: Tso,
}

/// One backend's report, indexed by tablet.
#[derive(Clone, Debug, Default)]
pub struct ReportsByTablet {
    pub is_full: bool,
    pub replicas: HashMap<TabletId, ReplicaReport>,
}

impl From<BackendReport> for ReportsByTablet {
    fn from(report: BackendReport) -> Self {
        let replicas = report.replicas.into_iter();
        Self {
            is_full: report.is_full,
            replicas: replicas.map(|replica| (replica.tablet, replica)).collect(),
        }
    }
}

impl ReplicaReports {
    pub fn report(&self, tablet: TabletId, replica: Replica) -> Option<&ReplicaReport> {
        self.by_backend.get(&replica.backend)?.replicas.get(&tablet)
    }

    /// A replica's health, or `None` if its backend did not answer. Backends report every replica
    /// that is not healthy, so one that is not mentioned is healthy.
    pub fn health(&self, tablet: TabletId, replica: Replica) -> Option<&ReplicaHealth> {
        let report = self.by_backend.get(&replica.backend)?.replicas.get(&tablet);
        Some(report.map_or(&ReplicaHealth::Healthy, |report| &report.health))
    }

    pub(super) fn is_healthy(&self, tablet: TabletId, replica: Replica) -> bool {
        self.health(tablet, replica) == Some(&ReplicaHealth::Healthy)
    }

    pub(super) fn has_saved(&self, tablet: TabletId, replica: Replica, version: Tso) -> bool {
        let saved = self.report(tablet, replica).map(|r| r.saved_version);
        self.is_healthy(tablet, replica) && saved.unwrap_or(Tso::ZERO) >= version
    }
}
