//! One frontend process: what its sessions share, and the servers that it runs.

mod admin;
mod backends;
mod backlogs;
mod backup;
mod feed;
mod metrics;
mod placement;
mod processes;
mod recycle_bin;
mod repair;
mod replicas;
mod restore;
mod servers;
mod upkeep;
mod wakers;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use freshet_env::execution::Execution;
use freshet_env::metrics::Histogram;
use freshet_env::settings::Settings;
use freshet_exec::distributed::{Coordinator, Peers};
use freshet_load::Resources;
use freshet_meta::{Command, Commit, Meta, Outcome, Place, State};
use freshet_mysql::Processes;
use freshet_planner::Planner;
use freshet_rpc::{Connections, Credentials};
use freshet_types::access::AccountName;
use freshet_types::{ClusterVersion, Password, Result, TableId, Tso, bail};

pub(crate) use backlogs::Sample;
pub(crate) use freshet_meta::{Snapshot, Turn};
pub use servers::Listeners;

pub const ROOT_PASSWORD_VARIABLE: &str = "FRESHET_ROOT_PASSWORD";

/// More than two frontends' clocks can differ while both are believed.
const SETTLING_WAIT_MAX: Duration = Duration::from_secs(3);

pub struct Node {
    pub(crate) settings: Settings,
    /// Of its RPC port.
    address: String,
    pub(crate) meta: Arc<Meta>,
    pub(crate) planner: Planner,
    pub(crate) backends: backends::Backends,
    pub(crate) processes: Arc<Processes>,
    process_ids: processes::Ids,
    retention_failures: AtomicU64,
    pub(crate) wakers: wakers::Wakers,
    pub(crate) backlogs: backlogs::Backlogs,
    commit_seconds: Histogram,
    pub(crate) started: Instant,
    pub(crate) load_resources: Resources,
    peers: Peers,
    pub(crate) credentials: Credentials,
    expects_root_password: bool,
}

impl Node {
    pub async fn open(directory: &Path, settings: &Settings, place: Place) -> Result<Arc<Self>> {
        let (address, credentials) = (place.address.clone(), place.credentials.clone());
        let expects_root_password = place.root_password.is_some();
        let meta = Meta::open(directory, place, settings).await?;
        let backends = backends::Backends::new(&meta, &credentials);
        Ok(Arc::new(Self {
            settings: settings.clone(),
            address,
            meta,
            planner: Planner::new(freshet_exec::Runtime::new(settings, directory)?)?,
            processes: Arc::new(Processes::new(settings.slow_statement)),
            process_ids: Default::default(),
            retention_failures: Default::default(),
            wakers: Default::default(),
            backlogs: Default::default(),
            commit_seconds: metrics::commit_histogram(),
            started: Instant::now(),
            load_resources: Resources::new(settings, directory),
            peers: Peers::new(&backends.connections),
            backends,
            credentials,
            expects_root_password,
        }))
    }

    /// Returns once this frontend can take statements. [`Self::serve_cluster`] must be running.
    pub async fn enter(&self) -> Result<()> {
        self.meta.enter().await?;
        let state = self.meta.latest();
        let root = state.account(&AccountName::root());
        if self.expects_root_password && root.is_ok_and(|root| root.password == Password::None) {
            tracing::warn!(
                "root has no password: {ROOT_PASSWORD_VARIABLE} counts only when a cluster is founded, so use SET PASSWORD"
            );
        }
        Ok(())
    }

    /// Raises the cluster version now, if every node supports a higher one.
    pub async fn raise_version(&self) -> Result<()> {
        self.meta.raise_version().await
    }

    /// Fails, as a statement would, unless it can take one.
    pub async fn check_health(&self) -> Result<()> {
        self.meta.linearize().await
    }

    /// Those that a backend in this process shares.
    pub fn connections(&self) -> &Connections {
        &self.backends.connections
    }

    /// The means to spread a query, if there are several backends and all can run its plan.
    pub(crate) fn coordinator(&self, state: &State) -> Option<Coordinator> {
        if state.backends().count() < 2 || state.cluster_version() < ClusterVersion::V2 {
            return None;
        }
        let ids = state.backends().map(|(id, _)| id);
        let addresses = state.backends().map(|(id, one)| (id, one.address.rpc()));
        Some(Coordinator {
            peers: self.peers.clone(),
            addresses: addresses.collect(),
            alive: ids.filter(|id| self.backends.is_alive(*id)).collect(),
            rows_min: self.settings.distributed_rows_min,
        })
    }

    /// A snapshot that holds every commit acknowledged before this call.
    pub(crate) async fn snapshot(&self) -> Result<Snapshot> {
        self.meta.snapshot().await
    }

    /// [`Meta::commit`], timed.
    pub(crate) async fn commit(
        &self,
        commit: Commit,
        yields_on: &BTreeSet<TableId>,
        execution: &Execution,
    ) -> Result<Outcome> {
        let began = Instant::now();
        let outcome = self.meta.commit(commit, yields_on, execution).await;
        if let Ok(Outcome::Applied(_)) = outcome {
            self.commit_seconds.observe(began.elapsed().as_secs_f64());
        }
        outcome
    }

    /// Returns once no commit can still take a TSO at or below `tso`, which must not lie ahead of
    /// [`Meta::now`] by more than its own millisecond.
    pub(crate) async fn settle(&self, tso: Tso) -> Result<()> {
        let mut clock = self.meta.now();
        while self.meta.latest().last_tso() < tso {
            if clock < tso {
                let wait = Duration::from_millis(tso.unix_ms().abs_diff(clock.unix_ms()) + 1);
                if wait > SETTLING_WAIT_MAX {
                    bail!(
                        Unavailable,
                        "This frontend's clock is {wait:?} ahead of the leader's"
                    );
                }
                tokio::time::sleep(wait).await;
            }
            self.meta.propose(Command::Tick).await?;
            self.meta.linearize().await?;
            clock = self.meta.latest().last_tso();
        }
        Ok(())
    }
}
