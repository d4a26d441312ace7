//! The gRPC server on a node's RPC port. It checks every call's credentials before any service
//! sees the call.

use std::sync::Arc;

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

use crate::backend::BackendService;
use crate::frontend::FrontendService;
use crate::{
    CONNECTION_WINDOW_BYTES, ClusterCredentials, MESSAGE_BYTES_MAX, PING_INTERVAL, PING_TIMEOUT,
};

/// How many calls may be cancelled before the server has accepted them. It is high because a node
/// that wakes from a freeze finds many such calls, which is no reason to drop the connection.
const CANCELLED_CALLS_MAX: usize = 4096;

/// The services that a node offers on its RPC port.
#[derive(Default)]
pub struct RpcServices {
    pub frontend: Option<Arc<dyn Frontend>>,
    pub backend: Option<Arc<dyn Backend>>,
    /// Services that other crates implement.
    pub others: Routes,
}

/// Serves callers that have the right credentials, until `shutdown`. It does not wait for open
/// calls to finish, because a commit feed never ends.
pub async fn serve(
    listener: TcpListener,
    services: RpcServices,
    credentials: ClusterCredentials,
    shutdown: CancellationToken,
) -> Result<()> {
    let mut routes = RoutesBuilder::from(services.others);
    if let Some(frontend) = services.frontend {
        let service = FrontendServer::new(FrontendService(frontend));
        routes.add_service(service.max_decoding_message_size(MESSAGE_BYTES_MAX));
    }
    if let Some(backend) = services.backend {
        let service = BackendServer::new(BackendService(backend));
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
