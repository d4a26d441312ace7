//! A process's connections to backends. Whoever needs a [`Backend`] gets it here by id, and
//! receives either the backend in this process or a cached gRPC client.

use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use freshet_api::backend::Backend;
use freshet_types::{BackendId, Result};
use tokio::runtime::Handle;

use crate::{ClusterCredentials, RemoteBackend, RpcChannel};

/// Clones share the connections, and therefore what has been learnt about each backend's health.
#[derive(Clone)]
pub struct BackendConnections {
    credentials: ClusterCredentials,
    /// The runtime on which connections are made. A connection's tasks run on the runtime that made
    /// it, and must not compete with queries for their threads.
    runtime: Handle,
    local: Arc<OnceLock<Arc<dyn Backend>>>,
    remote: Arc<DashMap<BackendId, (String, Arc<RemoteBackend>)>>,
}

impl BackendConnections {
    pub fn new(credentials: &ClusterCredentials) -> Self {
        Self {
            credentials: credentials.clone(),
            runtime: Handle::current(),
            local: Arc::default(),
            remote: Arc::default(),
        }
    }

    /// Opens a new, uncached connection to any node.
    pub fn channel(&self, address: &str) -> Result<RpcChannel> {
        let _entered = self.runtime.enter();
        self.credentials.channel(address)
    }

    /// Registers the backend that runs in this process, so that calls to it bypass gRPC.
    pub fn attach(&self, backend: Arc<dyn Backend>) {
        self.local.get_or_init(|| backend);
    }

    pub fn local(&self, id: BackendId) -> Option<Arc<dyn Backend>> {
        let local = self.local.get()?;
        (local.link().id() == id).then(|| local.clone())
    }

    /// Returns the backend with this id. `address` is its `HOST:PORT`, and a change of address
    /// replaces the cached connection.
    pub fn connect(&self, id: BackendId, address: &str) -> Result<Arc<dyn Backend>> {
        if let Some(local) = self.local(id) {
            return Ok(local);
        }
        if let Some(known) = self.remote.get(&id).filter(|known| known.0 == address) {
            return Ok(known.1.clone());
        }
        let _entered = self.runtime.enter();
        let backend = Arc::new(RemoteBackend::new(id, address, &self.credentials)?);
        self.remote
            .insert(id, (address.to_owned(), backend.clone()));
        Ok(backend)
    }
}
