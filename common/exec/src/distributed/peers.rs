//! A process's connections to the backends that run stages.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use dashmap::DashMap;
use datafusion::error::DataFusionError;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use datafusion_distributed::{ChannelResolver, WorkerChannel};
use freshet_functions::external;
use freshet_proto::MemoryRequest;
use freshet_proto::stages_client::StagesClient;
use freshet_rpc::{BackendConnections, error_from};
use freshet_types::{Error, Result};
use tonic::body::Body;
use tower::ServiceExt;
use url::{Position, Url};

use super::exchange::WorkerClient;

/// Connections to workers, opened on first use. Clones share them.
#[derive(Clone)]
pub struct WorkerConnections {
    pub(super) backends: BackendConnections,
    workers: Arc<DashMap<Url, BoxCloneSyncChannel>>,
}

impl WorkerConnections {
    pub fn new(backends: &BackendConnections) -> Self {
        Self {
            backends: backends.clone(),
            workers: Arc::default(),
        }
    }

    /// Returns the bytes of memory that each execution holds on the backend at `address`, by
    /// execution id.
    pub async fn memory(&self, address: &str) -> Result<HashMap<u64, u64>> {
        let mut client = StagesClient::new(self.channel(&url_of(address)?)?);
        let reply = client.memory(MemoryRequest {}).await;
        Ok(reply
            .map_err(|status| error_from(address, &status))?
            .into_inner()
            .bytes)
    }

    pub(super) fn channel(&self, url: &Url) -> Result<BoxCloneSyncChannel> {
        let connect = || {
            let address = &url[Position::BeforeHost..Position::AfterPort];
            let channel = self.backends.channel(address)?;
            let channel = channel.map_response(|response| response.map(Body::new));
            Ok::<_, Error>(BoxCloneSyncChannel::new(channel))
        };
        let known = self.workers.entry(url.clone());
        Ok(known.or_try_insert_with(connect)?.clone())
    }
}

/// Returns the URL that identifies a worker. The scheme is not `http`, because such a URL drops the
/// port if it is 80.
pub(super) fn url_of(address: &str) -> Result<Url> {
    Url::parse(&format!("grpc://{address}")).map_err(Error::internal)
}

#[async_trait]
impl ChannelResolver for WorkerConnections {
    async fn get_worker_client_for_url(
        &self,
        url: &Url,
    ) -> Result<Box<dyn WorkerChannel>, DataFusionError> {
        Ok(Box::new(WorkerClient {
            name: format!("Backend {}", url.authority()),
            channel: self.channel(url).map_err(external)?,
        }))
    }
}
