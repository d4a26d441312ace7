//! A process's connections to the backends that run stages and hold tablets.

use std::sync::Arc;

use async_trait::async_trait;
use dashmap::DashMap;
use datafusion::error::DataFusionError;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{ChannelResolver, WorkerChannel};
use freshet_common::backend::Backend;
use freshet_common::rpc::{Credentials, RemoteBackend};
use freshet_common::{BackendId, Error, Result};
use freshet_functions::external;
use tonic::body::Body;
use tower::ServiceExt;
use url::{Position, Url};

/// Clones share the connections.
#[derive(Clone)]
pub struct Peers {
    credentials: Credentials,
    workers: Arc<DashMap<Url, BoxCloneSyncChannel>>,
    backends: Arc<DashMap<(BackendId, String), Arc<dyn Backend>>>,
}

impl Peers {
    pub fn new(credentials: &Credentials) -> Self {
        Self {
            credentials: credentials.clone(),
            workers: Arc::default(),
            backends: Arc::default(),
        }
    }

    pub(super) fn backend(&self, id: BackendId, address: String) -> Result<Arc<dyn Backend>> {
        let connect = || {
            let backend = RemoteBackend::new(id, &address, &self.credentials)?;
            Ok::<Arc<dyn Backend>, Error>(Arc::new(backend))
        };
        let known = self.backends.entry((id, address.clone()));
        Ok(known.or_try_insert_with(connect)?.clone())
    }
}

/// Not `http`, whose URLs drop the port if it is 80.
pub(super) fn url_of(address: &str) -> Result<Url> {
    Url::parse(&format!("grpc://{address}")).map_err(Error::internal)
}

#[async_trait]
impl ChannelResolver for Peers {
    async fn get_worker_client_for_url(
        &self,
        url: &Url,
    ) -> Result<Box<dyn WorkerChannel>, DataFusionError> {
        let connect = || {
            let address = &url[Position::BeforeHost..Position::AfterPort];
            let channel = self.credentials.channel(address).map_err(external)?;
            let channel = channel.map_response(|response| response.map(Body::new));
            Ok::<_, DataFusionError>(BoxCloneSyncChannel::new(channel))
        };
        let known = self.workers.entry(url.clone());
        Ok(create_worker_client(
            known.or_try_insert_with(connect)?.clone(),
        ))
    }
}
