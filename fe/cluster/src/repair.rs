//! Replica repair, which the leader runs in rounds. Each round collects replica reports from the
//! backends, and proposes the steps that [`MetaState::plan_repairs`] derives from them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use freshet_api::backend::PreparedFragment;
use freshet_meta::{MetaCommand, MetaState, RepairStep, ReplicaReports, TabletEntry};
use freshet_types::partition::Replica;
use freshet_types::{BackendId, Result, TabletId};
use futures::future::join_all;
use itertools::Itertools;
use tokio::time::{sleep, timeout};

use crate::ClusterManager;

const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// The interval between rounds while replicas are moving.
const BUSY_INTERVAL: Duration = Duration::from_millis(200);
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);

impl ClusterManager {
    pub(crate) async fn keep_repairing(&self) {
        loop {
            let state = self.meta.latest();
            let mut interval = IDLE_INTERVAL;
            if self.meta.is_leader() && state.backends().count() > 1 {
                if let Err(error) = self.repair(&state).await {
                    tracing::warn!("a round of repairs failed: {error}");
                }
                let state = self.meta.latest();
                if state.moving_tablets().any(|(_, t)| t.moving.is_some()) {
                    interval = BUSY_INTERVAL;
                }
            }
            sleep(interval).await;
        }
    }

    /// Returns once the backend at `HOST:PORT` is draining. To follow its progress, call
    /// [`MetaState::replicas_at`].
    pub async fn decommission(&self, address: &str) -> Result<()> {
        let address = address.to_owned();
        let command = MetaCommand::Decommission { address };
        self.meta.propose(command).await.map(drop)
    }

    async fn repair(&self, state: &MetaState) -> Result<()> {
        let reports = self.replica_reports(state, state.moving_tablets()).await;
        let mut steps = self.replicate_prepared_writes(state).await;
        steps.extend(state.plan_repairs(&reports, &self.settings));
        if !steps.is_empty() {
            steps.iter().for_each(log);
            self.meta.propose(MetaCommand::Repair(steps)).await?;
        }
        Ok(())
    }

    /// Has live backends fetch the fragments of prepared writes that they are missing. Returns the
    /// steps that record which replicas now have them.
    async fn replicate_prepared_writes(&self, state: &MetaState) -> Vec<RepairStep> {
        let missing = state.missing_prepared_fragments();
        let missing = missing.filter(|(replica, _)| self.backends.is_alive(replica.backend));
        let ask = |(id, missing): (BackendId, Vec<(Replica, PreparedFragment)>)| async move {
            let replicas: HashMap<_, _> = missing.into_iter().map(|(r, it)| (it, r.id)).collect();
            let backend = self.backends.connect(state, id).ok()?;
            let held = backend.replicate_prepared(replicas.keys().copied().collect());
            let held = timeout(REPORT_TIMEOUT, held).await.ok()?.ok()?.into_iter();
            Some(held.map(move |fragment| {
                RepairStep::RecordFragment(fragment.tablet, replicas[&fragment], fragment.write)
            }))
        };
        let requests = missing.into_group_map_by(|(replica, _)| replica.backend);
        let answers = join_all(requests.into_iter().map(ask)).await;
        answers.into_iter().flatten().flatten().collect()
    }

    /// Asks every live backend about its replicas of these tablets, and about any other replica
    /// that is not healthy.
    pub async fn replica_reports<'a>(
        &self,
        state: &MetaState,
        tablets: impl Iterator<Item = (TabletId, &'a TabletEntry)>,
    ) -> ReplicaReports {
        let mut reports = ReplicaReports {
            oldest_snapshot: self.meta.oldest_snapshot(),
            ..ReplicaReports::default()
        };
        let mut requests = BTreeMap::<BackendId, Vec<_>>::new();
        for (id, _) in state.backends() {
            if self.backends.is_alive(id) {
                requests.insert(id, Vec::new());
            } else {
                reports.silent_for.insert(id, self.backends.silence(id));
            }
        }
        for (id, tablet) in tablets {
            for replica in tablet.all_replicas() {
                requests
                    .entry(replica.backend)
                    .and_modify(|ids| ids.push(id));
            }
        }
        let ask = |(id, tablets)| async move {
            let backend = self.backends.connect(state, id).ok()?;
            let report = timeout(REPORT_TIMEOUT, backend.report(tablets)).await;
            Some((id, report.ok()?.ok()?.into()))
        };
        let answers = join_all(requests.into_iter().map(ask)).await;
        reports.by_backend.extend(answers.into_iter().flatten());
        reports
    }
}

fn log(step: &RepairStep) {
    match *step {
        RepairStep::Begin {
            tablet,
            to: Some(backend),
            ..
        } => tracing::info!("copying tablet {tablet} to backend {backend}"),
        RepairStep::Cancel(tablet, _) => tracing::info!("giving up a move of tablet {tablet}"),
        RepairStep::CondenseFeed { backend, .. } => {
            tracing::info!("backend {backend} has missed too many commits, and will copy tablets");
        }
        RepairStep::SetReplicas(table, count) => {
            tracing::info!("table {table} is to have {count} replicas");
        }
        RepairStep::Remove(backend) => tracing::info!("removing backend {backend}"),
        RepairStep::Begin { .. }
        | RepairStep::Switch(..)
        | RepairStep::Erase(..)
        | RepairStep::RecordFragment(..) => {
            tracing::debug!("{step:?}")
        }
    }
}
