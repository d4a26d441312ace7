//! What a frontend tells Prometheus.
//!
//! The node's own figures are for anyone. Those that name a database, stream or job are only for
//! loopback, or for an account that may see that object.

use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use freshet_cluster::ClusterManager;
use freshet_engine::{AccountPrivileges, Engine};
use freshet_env::http::basic_credentials;
use freshet_env::metrics::Metrics;
use freshet_meta::{Job, JobStatus, MetaState};
use freshet_types::Result;
use tokio::time::timeout;

/// Well below Prometheus's default timeout, so that an election costs a scrape only its names.
const LOGIN_WAIT_MAX: Duration = Duration::from_secs(2);

/// Who asks for the metrics.
enum Scraper {
    /// On loopback, with no login.
    Local,
    /// From elsewhere, with no login.
    Anonymous,
    Account(AccountPrivileges),
    /// Its login could not be checked, for lack of a majority.
    Unchecked,
}

impl Scraper {
    fn sees_stream(&self, database: &str, stream: &str) -> bool {
        match self {
            Self::Local => true,
            Self::Account(privileges) => privileges.sees(database, stream),
            Self::Anonymous | Self::Unchecked => false,
        }
    }

    fn sees_job(&self, state: &MetaState, job: &Job) -> bool {
        match self {
            Self::Local => true,
            Self::Account(privileges) => privileges.sees_job_metrics(state, job),
            Self::Anonymous | Self::Unchecked => false,
        }
    }
}

/// It answers without a majority too, and then leaves out what may be stale. It fails only
/// if the request's `headers` give a wrong login.
pub async fn add_metrics(
    engine: &Engine,
    metrics: &mut Metrics,
    peer: IpAddr,
    headers: &HeaderMap,
) -> Result<()> {
    let cluster = &engine.cluster;
    let scraper = identify_scraper(cluster, peer, headers).await?;
    metrics.gauge(
        "scrape_needs_login",
        "1 if streams and jobs were left out because the request gave no login",
        matches!(scraper, Scraper::Anonymous).into(),
    );
    measure_clients(engine, metrics);
    measure_raft(cluster, metrics);
    metrics.counter(
        "retention_failures",
        "Tries to clean up a binlog or the recycle bin that failed",
        cluster.retention_failures.load(Ordering::Relaxed),
    );
    if cluster.meta.status().has_leader {
        let state = cluster.meta.latest();
        measure_streams(cluster, &state, &scraper, metrics);
        measure_jobs(&state, &scraper, metrics);
        measure_backends(cluster, &state, metrics).await;
    }
    Ok(())
}

async fn identify_scraper(
    cluster: &ClusterManager,
    peer: IpAddr,
    headers: &HeaderMap,
) -> Result<Scraper> {
    if !headers.contains_key(AUTHORIZATION) {
        return Ok(match peer.to_canonical().is_loopback() {
            true => Scraper::Local,
            false => Scraper::Anonymous,
        });
    }
    let (user, password) = basic_credentials(headers)?;
    if cluster.meta.status().has_leader
        && let Ok(Ok(snapshot)) = timeout(LOGIN_WAIT_MAX, cluster.snapshot()).await
    {
        return AccountPrivileges::log_in(&snapshot.state, &user, &password, peer)
            .map(Scraper::Account);
    }
    Ok(Scraper::Unchecked)
}

fn measure_clients(engine: &Engine, metrics: &mut Metrics) {
    let processes = &engine.processes.local;
    metrics.gauge(
        "connections",
        "MySQL clients that are logged in",
        processes.connection_count() as u64,
    );
    metrics.counter("statements", "Commands that ran SQL", processes.questions());
    metrics.counter(
        "slow_statements",
        "Statements, job runs and loads that were logged as slow",
        processes.slow_count(),
    );
    let errors = processes.errors().into_iter();
    metrics.counters(
        "statement_errors",
        "Commands that failed, by MySQL error code",
        errors.map(|(code, count)| (vec![("code", code.to_string())], count)),
    );
    metrics.histogram(
        "commit_duration_seconds",
        "From when a commit's rows are staged until it is durable",
        &engine.cluster.commit_seconds,
    );
}

fn measure_raft(cluster: &ClusterManager, metrics: &mut Metrics) {
    let raft = cluster.meta.status();
    metrics.gauge(
        "raft_has_leader",
        "1 if this frontend reaches a leader and a majority",
        raft.has_leader.into(),
    );
    metrics.gauge(
        "raft_is_leader",
        "1 if this frontend leads",
        (raft.has_leader && cluster.meta.is_leader()).into(),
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
    let frontends = cluster.frontend_statuses().into_iter();
    metrics.gauges(
        "frontend_up",
        "1 if this frontend hears from that one",
        frontends.map(|it| (vec![("address", it.address)], it.alive.into())),
    );
}

async fn measure_backends(cluster: &ClusterManager, state: &MetaState, metrics: &mut Metrics) {
    // One that came back without its data shares its address with its old self for a while.
    let backends = state.backends().map(|(id, entry)| {
        let labels = vec![("address", entry.address.rpc()), ("id", id.to_string())];
        (labels, cluster.backends.is_alive(id).into())
    });
    metrics.gauges("backend_up", "1 if a frontend hears from it", backends);
    metrics.gauge(
        "tablets",
        "The tablets of all tables",
        state.tablets().count() as u64,
    );
    let short = cluster.under_replicated_tablets(state).await;
    metrics.gauge(
        "under_replicated_tablets",
        "Those with fewer sound replicas than their tables ask for",
        short as u64,
    );
}

fn measure_streams(
    cluster: &ClusterManager,
    state: &MetaState,
    scraper: &Scraper,
    metrics: &mut Metrics,
) {
    let (mut stale, mut records, mut lags) = (Vec::new(), Vec::new(), Vec::new());
    for stream in state.streams() {
        let database = state.database_name(stream.database).unwrap_or_default();
        if !scraper.sees_stream(database, &stream.name) {
            continue;
        }
        let labels = vec![
            ("database", database.to_owned()),
            ("stream", stream.name.clone()),
        ];
        if let Some(sample) = cluster.backlogs.latest(stream.id) {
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

fn measure_jobs(state: &MetaState, scraper: &Scraper, metrics: &mut Metrics) {
    let seen = || state.jobs().filter(|job| scraper.sees_job(state, job));
    // Prometheus has a label of its own named `job`.
    let jobs = || seen().map(|job| (vec![("job_name", job.name.clone())], job));
    metrics.gauges(
        "job_paused",
        "1 if it was paused, by hand or by its failures",
        jobs().map(|(labels, job)| (labels, (job.status == JobStatus::Paused).into())),
    );
    metrics.counters(
        "job_runs",
        "Its runs that have ended",
        jobs().map(|(labels, job)| (labels, state.job_progress(&job.name).runs)),
    );
    metrics.counters(
        "job_failures",
        "Those of them that failed",
        jobs().map(|(labels, job)| (labels, state.job_progress(&job.name).failed_runs)),
    );
}
