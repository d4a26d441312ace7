//! Connections to backends, and which of them are alive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use freshet_common::backend::Backend;
use freshet_common::frontend::BackendAddress;
use freshet_common::rpc::RemoteBackend;
use freshet_common::{BackendId, Result, error};
use freshet_meta::{State, Tablet};

/// Several heartbeats.
const SILENCE_MAX: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Backends {
    local: DashMap<BackendId, Arc<dyn Backend>>,
    remote: DashMap<BackendId, (BackendAddress, Arc<dyn Backend>)>,
    last_heard: DashMap<BackendId, Instant>,
}

impl Backends {
    pub fn attach(&self, id: BackendId, backend: Arc<dyn Backend>) {
        self.local.insert(id, backend);
    }

    pub fn connect(&self, state: &State, id: BackendId) -> Result<Arc<dyn Backend>> {
        if let Some(local) = self.local.get(&id) {
            return Ok(local.clone());
        }
        let entry = state
            .backend(id)
            .ok_or_else(|| error!(Internal, "backend {id} is unknown"))?;
        let address = &entry.address;
        if let Some(known) = self.remote.get(&id).filter(|known| known.0 == *address) {
            return Ok(known.1.clone());
        }
        let backend = Arc::new(RemoteBackend::new(&format!(
            "{}:{}",
            address.host, address.rpc_port
        ))?);
        self.remote.insert(id, (address.clone(), backend.clone()));
        Ok(backend)
    }

    /// The backends that hold a tablet, the live ones first.
    pub fn replicas(&self, state: &State, tablet: &Tablet) -> Result<Vec<Arc<dyn Backend>>> {
        let mut ids: Vec<_> = tablet
            .replicas
            .iter()
            .map(|replica| replica.backend)
            .collect();
        ids.sort_by_cached_key(|id| !self.is_alive(*id));
        ids.into_iter().map(|id| self.connect(state, id)).collect()
    }

    pub fn heard_from(&self, id: BackendId) {
        self.last_heard.insert(id, Instant::now());
    }

    pub fn is_alive(&self, id: BackendId) -> bool {
        self.last_heard
            .get(&id)
            .is_some_and(|heard| heard.elapsed() < SILENCE_MAX)
    }
}
