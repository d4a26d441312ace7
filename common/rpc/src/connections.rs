//! A process's connections to backends.

use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use freshet_api::backend::Backend;
use freshet_types::{BackendId, Result};
use tokio::runtime::Handle;

use crate::{Channel, Credentials, RemoteBackend};

/// Clones share the connections, and so what has been learnt of each backend's health.
#[derive(Clone)]
pub struct Connections {
    credentials: Credentials,
    /// A connection's tasks run where it was made, which must not be among a query's threads.
    runtime: Handle,
    local: Arc<OnceLock<Arc<dyn Backend>>>,
    remote: Arc<DashMap<BackendId, (String, Arc<RemoteBackend>)>>,
}

impl Connections {
    pub fn new(credentials: &Credentials) -> Self {
        Self {
            credentials: credentials.clone(),
            runtime: Handle::current(),
            local: Arc::default(),
            remote: Arc::default(),
        }
    }

    /// A new connection to any node.
    pub fn channel(&self, address: &str) -> Result<Channel> {
        let _entered = self.runtime.enter();
        self.credentials.channel(address)
    }

    /// Makes calls to the backend in this process go to it directly.
    pub fn attach(&self, backend: Arc<dyn Backend>) {
        self.local.get_or_init(|| backend);
    }

    pub fn local(&self, id: BackendId) -> Option<Arc<dyn Backend>> {
        let local = self.local.get()?;
        (local.link().id() == id).then(|| local.clone())
    }

    /// `address` is the backend's `HOST:PORT`.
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
