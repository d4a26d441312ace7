//! Which frontend runs which job.
//!
//! A frontend offers to run jobs while it can pass a read barrier promptly and its clock is
//! trusted. The leader lists those that offer, and each follower takes that list from the leader's
//! peer heartbeats. So the frontends agree within a few heartbeats, even if some of them cannot
//! reach one another. Each job goes to one of the list by rendezvous hashing, which moves only the
//! jobs of a frontend that comes or goes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use freshet_types::ClusterVersion;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::MetaGroup;
use crate::raft::NodeId;

const OFFER_INTERVAL: Duration = Duration::from_millis(500);
/// A frontend that takes longer to catch up with the leader gives up its jobs.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(3);

/// The frontends that run jobs, as this one last heard.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobHosts {
    ids: Vec<NodeId>,
    /// This frontend's id, unless it has stopped offering to run jobs.
    own_id: Option<NodeId>,
}

impl JobHosts {
    /// The [`super::GroupMember::id`] of the frontend that runs a job, if any does.
    pub fn host_of(&self, job: &str) -> Option<u64> {
        let ids = self.ids.iter().copied();
        ids.max_by_key(|id| xxh3_64_with_seed(job.as_bytes(), *id))
    }

    pub fn is_local(&self, job: &str) -> bool {
        self.own_id.is_some() && self.host_of(job) == self.own_id
    }
}

/// Withdraws a frontend's offer when it is dropped.
struct JobOffer<'a>(&'a AtomicBool);

impl Drop for JobOffer<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

impl MetaGroup {
    /// Offers to run jobs whenever this frontend is fit to, until the future is dropped.
    pub async fn keep_offering_to_run_jobs(&self) {
        let offer = JobOffer(&self.is_fit_for_jobs);
        loop {
            let barrier = timeout(BARRIER_TIMEOUT, self.read_barrier()).await;
            let is_fit = matches!(barrier, Ok(Ok(()))) && self.proposal_clock().is_some();
            offer.0.store(is_fit, Ordering::Relaxed);
            sleep(OFFER_INTERVAL).await;
        }
    }

    pub fn job_hosts(&self) -> JobHosts {
        // A leader of the last release runs every job, and lists no hosts.
        if !self.spreads_jobs() {
            return JobHosts {
                ids: self.leader().into_iter().collect(),
                own_id: self.is_leader().then_some(self.id),
            };
        }
        JobHosts {
            ids: match self.leader() {
                Some(leader) if leader != self.id => self.peers.job_hosts(leader),
                _ => self.chosen_job_hosts(),
            },
            own_id: self.offers_to_run_jobs().then_some(self.id),
        }
    }

    /// The list that this frontend hands out. It is empty unless this frontend leads.
    pub(super) fn chosen_job_hosts(&self) -> Vec<NodeId> {
        let offers = |id: &NodeId| match *id == self.id {
            true => self.offers_to_run_jobs(),
            false => self.peers.offers_to_run_jobs(*id),
        };
        match self.is_leader() && self.spreads_jobs() {
            true => self.membership().voter_ids().filter(offers).collect(),
            false => Vec::new(),
        }
    }

    pub(super) fn offers_to_run_jobs(&self) -> bool {
        self.is_fit_for_jobs.load(Ordering::Relaxed) && self.spreads_jobs()
    }

    fn spreads_jobs(&self) -> bool {
        self.latest().cluster_version() >= ClusterVersion::V2
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::JobHosts;

    #[test]
    fn jobs_spread_evenly_and_only_those_of_a_lost_frontend_move() {
        let hosts = |ids: &[u64]| JobHosts {
            ids: ids.to_vec(),
            own_id: None,
        };
        let (three, two) = (hosts(&[1, 2, 3]), hosts(&[1, 3]));
        let jobs: Vec<_> = (0..300).map(|number| format!("job{number}")).collect();
        let counts = jobs.iter().counts_by(|job| three.host_of(job));
        assert!(counts.len() == 3 && counts.values().all(|count| *count > 70));
        for job in jobs.iter().filter(|job| three.host_of(job) != Some(2)) {
            assert_eq!(two.host_of(job), three.host_of(job));
        }
        assert!(!hosts(&[]).is_local("job0"));
    }
}
