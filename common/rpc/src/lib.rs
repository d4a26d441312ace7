//! The [`Backend`] and [`Frontend`] traits over gRPC. Nothing else knows that a peer is remote.

mod backend;
mod backend_messages;
mod connections;
mod credentials;
mod encoding;
mod feed_messages;
mod frontend;
mod frontend_failover;
mod maintenance_messages;
mod replica_messages;

use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::Backend;
use freshet_api::frontend::Frontend;
use freshet_proto::backend_server::BackendServer;
use freshet_proto::frontend_server::FrontendServer;
use freshet_types::{Error, Result};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::{InterceptorLayer, Routes, RoutesBuilder};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

pub use backend::RemoteBackend;
pub use connections::Connections;
pub use credentials::{Channel, Credentials, TOKEN_VARIABLE};
pub use encoding::{decode, decode_batch, encode, encode_batch, error_from};
pub use frontend::RemoteFrontend;

/// A batch of long strings can be this large; Arrow's offsets allow no more.
pub const MESSAGE_BYTES_MAX: usize = i32::MAX as usize;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A silent peer is given up after one ping goes unanswered for the timeout.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// A node that wakes from a freeze finds many calls already cancelled, which is no reason to drop
/// the connection.
const CANCELLED_CALLS_MAX: usize = 4096;

/// HTTP/2's largest. Each call has a window of its own, which bounds its memory. If they also shared
/// one, a few calls whose readers had stalled would hold up all the others.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;

/// What a node offers on its RPC port.
#[derive(Default)]
pub struct Services {
    pub frontend: Option<Arc<dyn Frontend>>,
    pub backend: Option<Arc<dyn Backend>>,
    /// Services that other crates implement.
    pub others: Routes,
}

/// Serves callers that have the right credentials, until `shutdown`. It does not wait for open
/// calls, since a feed never ends.
pub async fn serve(
    listener: TcpListener,
    services: Services,
    credentials: Credentials,
    shutdown: CancellationToken,
) -> Result<()> {
    let mut routes = RoutesBuilder::from(services.others);
    if let Some(frontend) = services.frontend {
        let service = FrontendServer::new(frontend::Service(frontend));
        routes.add_service(service.max_decoding_message_size(MESSAGE_BYTES_MAX));
    }
    if let Some(backend) = services.backend {
        let service = BackendServer::new(backend::Service(backend));
        routes.add_service(service.max_decoding_message_size(MESSAGE_BYTES_MAX));
    }
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    let mut server = Server::builder();
    if let Some(tls) = credentials.server_tls() {
        let secured = server.tls_config(tls.rpc.clone().timeout(PING_TIMEOUT));
        server = secured.map_err(|cause| Error::io("the RPC server", cause))?;
    }
    let server = server
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .http2_max_pending_accept_reset_streams(Some(CANCELLED_CALLS_MAX))
        .layer(InterceptorLayer::new(move |call| credentials.admit(call)))
        .add_routes(routes.routes())
        .serve_with_incoming(incoming);
    let served = shutdown.run_until_cancelled(server).await.unwrap_or(Ok(()));
    served.map_err(|cause| Error::io("the RPC server", cause))
}
