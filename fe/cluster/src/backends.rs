//! Connections to backends, and which of them are alive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_api::backend::Backend;
use freshet_meta::{BackendLiveness, MetaGroup, MetaState, TabletEntry};
use freshet_rpc::{BackendConnections, ClusterCredentials};
use freshet_types::{BackendId, ClusterVersion, Result, error};

/// A backend counts as dead after this long without a heartbeat. It spans several heartbeats.
const SILENCE_MAX: Duration = Duration::from_secs(5);

pub struct BackendPool {
    pub connections: BackendConnections,
    liveness: Arc<BackendLiveness>,
    started: Instant,
}

impl BackendPool {
    pub fn new(meta: &MetaGroup, credentials: &ClusterCredentials) -> Self {
        Self {
            connections: BackendConnections::new(credentials),
            liveness: meta.backends.clone(),
            started: Instant::now(),
        }
    }

    pub fn connect(&self, state: &MetaState, id: BackendId) -> Result<Arc<dyn Backend>> {
        if let Some(local) = self.connections.local(id) {
            return Ok(local);
        }
        let entry = state
            .backend(id)
            .ok_or_else(|| error!(Internal, "backend {id} is unknown"))?;
        self.connections.connect(id, &entry.address.rpc())
    }

    /// Connects to the backends that have a tablet's replicas, and lists the live ones first.
    pub fn replicas(
        &self,
        state: &MetaState,
        tablet: &TabletEntry,
    ) -> Result<Vec<Arc<dyn Backend>>> {
        let mut ids: Vec<_> = tablet
            .replicas
            .iter()
            .map(|replica| replica.backend)
            .collect();
        ids.sort_by_cached_key(|id| !self.is_alive(*id));
        ids.into_iter().map(|id| self.connect(state, id)).collect()
    }

    pub fn heard_from(&self, id: BackendId, version: ClusterVersion) {
        self.liveness.heard_from(id, version);
    }

    /// The time since any frontend heard from the backend, or since this process started if it
    /// knows of no heartbeat.
    pub fn silence(&self, id: BackendId) -> Duration {
        let heard = self.liveness.last_heard(id);
        heard.unwrap_or(self.started).elapsed()
    }

    /// Whether any frontend has heard from the backend recently.
    pub fn is_alive(&self, id: BackendId) -> bool {
        self.liveness
            .last_heard(id)
            .is_some_and(|heard| heard.elapsed() < SILENCE_MAX)
    }
}
