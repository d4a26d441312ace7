//! What a frontend tells Prometheus.

use freshet_common::metrics::{Histogram, Metrics, exponential_buckets};
use freshet_meta::{JobStatus, State};

use super::Node;

/// From an eighth of a millisecond to 16 seconds.
pub(super) fn commit_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_125, 2.0, 18))
}

impl Node {
    /// It answers without a majority too, and then leaves out what may be stale.
    pub async fn measure(&self, metrics: &mut Metrics) {
        self.measure_clients(metrics);
        self.measure_raft(metrics);
        if self.meta.status().has_leader {
            let state = self.meta.latest();
            self.measure_streams(&state, metrics);
            measure_jobs(&state, metrics);
            self.measure_backends(&state, metrics).await;
        }
    }

    fn measure_clients(&self, metrics: &mut Metrics) {
        let processes = &self.processes;
        metrics.gauge(
            "connections",
            "MySQL clients that are logged in",
            processes.count() as u64,
        );
        metrics.counter("statements", "Commands that ran SQL", processes.questions());
        let errors = processes.errors().into_iter();
        metrics.counters(
            "statement_errors",
            "Commands that failed, by MySQL error code",
            errors.map(|(code, count)| (vec![("code", code.to_string())], count)),
        );
        metrics.histogram(
            "commit_duration_seconds",
            "From when a commit's rows are staged until it is durable",
            &self.commit_seconds,
        );
    }

    fn measure_raft(&self, metrics: &mut Metrics) {
        let raft = self.meta.status();
        metrics.gauge(
            "raft_has_leader",
            "1 if this frontend reaches a leader and a majority",
            raft.has_leader.into(),
        );
        metrics.gauge(
            "raft_is_leader",
            "1 if this frontend leads",
            (raft.has_leader && self.meta.is_leader()).into(),
        );
        metrics.gauge("raft_term", "Rises with each election", raft.term);
        metrics.gauge(
            "raft_last_index",
            "The last entry in this frontend's log",
            raft.last_index,
        );
        metrics.gauge(
            "raft_applied_index",
            "The last entry that it has applied",
            raft.applied_index,
        );
        let frontends = self.frontend_statuses().into_iter();
        metrics.gauges(
            "frontend_up",
            "1 if this frontend hears from that one",
            frontends.map(|it| (vec![("address", it.address)], it.alive.into())),
        );
    }

    async fn measure_backends(&self, state: &State, metrics: &mut Metrics) {
        // One that came back without its data shares its address with its old self for a while.
        let backends = state.backends().map(|(id, entry)| {
            let labels = vec![("address", entry.address.rpc()), ("id", id.to_string())];
            (labels, self.backends.is_alive(id).into())
        });
        metrics.gauges("backend_up", "1 if a frontend hears from it", backends);
        metrics.gauge(
            "tablets",
            "The tablets of all tables",
            state.tablets().count() as u64,
        );
        let short = self.under_replicated_tablets(state).await;
        metrics.gauge(
            "under_replicated_tablets",
            "Those with fewer sound replicas than their tables ask for",
            short as u64,
        );
    }

    fn measure_streams(&self, state: &State, metrics: &mut Metrics) {
        let (mut stale, mut records, mut lags) = (Vec::new(), Vec::new(), Vec::new());
        for stream in state.streams() {
            let database = state.database_name(stream.database).unwrap_or_default();
            let labels = vec![
                ("database", database.to_owned()),
                ("stream", stream.name.clone()),
            ];
            if let Some(sample) = self.backlogs.latest(stream.id) {
                records.push((labels.clone(), sample.records));
                lags.push((labels.clone(), sample.lag.as_secs()));
            }
            stale.push((labels, state.stale_reason(stream).is_some().into()));
        }
        metrics.gauges(
            "stream_backlog_records",
            "The records that it has yet to consume",
            records.into_iter(),
        );
        metrics.gauges(
            "stream_lag_seconds",
            "The age of the oldest of them",
            lags.into_iter(),
        );
        metrics.gauges(
            "stream_stale",
            "1 if it no longer accounts for its table's changes",
            stale.into_iter(),
        );
    }
}

fn measure_jobs(state: &State, metrics: &mut Metrics) {
    // Prometheus has a label of its own named `job`.
    let jobs = || (state.jobs()).map(|job| (vec![("job_name", job.name.clone())], job));
    metrics.gauges(
        "job_paused",
        "1 if it was paused, by hand or by its failures",
        jobs().map(|(labels, job)| (labels, (job.status == JobStatus::Paused).into())),
    );
    metrics.counters(
        "job_runs",
        "Its runs that have ended",
        jobs().map(|(labels, job)| (labels, state.progress(&job.name).runs)),
    );
    metrics.counters(
        "job_failures",
        "Those of them that failed",
        jobs().map(|(labels, job)| (labels, state.progress(&job.name).failed_runs)),
    );
}
