//! The [`Backend`] and [`Frontend`] traits over gRPC. Nothing else knows that a peer is remote.

mod backend;
mod backend_messages;
mod encoding;
mod frontend;

use std::sync::Arc;
use std::time::Duration;

use freshet_proto::backend_server::BackendServer;
use freshet_proto::frontend_server::FrontendServer;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

pub use backend::RemoteBackend;
pub use frontend::RemoteFrontend;

use crate::backend::Backend;
use crate::frontend::Frontend;
use crate::{Error, Result, error};

/// A batch of long strings can be this large; Arrow's offsets allow no more.
const MESSAGE_BYTES_MAX: usize = i32::MAX as usize;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A silent peer is given up after one ping goes unanswered for the timeout.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// What a node offers on its RPC port.
pub struct Services {
    pub frontend: Option<Arc<dyn Frontend>>,
    pub backend: Option<Arc<dyn Backend>>,
}

/// Serves until `shutdown`. It does not wait for open calls, since a feed never ends.
pub async fn serve(
    listener: TcpListener,
    services: Services,
    shutdown: CancellationToken,
) -> Result<()> {
    let mut routes = Routes::builder();
    if let Some(frontend) = services.frontend {
        routes.add_service(FrontendServer::new(frontend::Service(frontend)));
    }
    if let Some(backend) = services.backend {
        let service = BackendServer::new(backend::Service(backend));
        routes.add_service(service.max_decoding_message_size(MESSAGE_BYTES_MAX));
    }
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let server = Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .add_routes(routes.routes())
        .serve_with_incoming(incoming);
    let served = shutdown.run_until_cancelled(server).await.unwrap_or(Ok(()));
    served.map_err(|cause| Error::io("the RPC server", cause))
}

/// A channel that connects on first use, and resolves the host again whenever it reconnects.
fn channel(address: &str) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .ok()
        .filter(|endpoint| endpoint.uri().port().is_some())
        .ok_or_else(|| error!(Invalid, "'{address}' is not a HOST:PORT address"))?;
    Ok(endpoint
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_lazy())
}
