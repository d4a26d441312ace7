//! A node's HTTP port.

use std::net::SocketAddr;

use axum::Router;
use axum::serve::ListenerExt;
use tls_listener::TlsListener;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::tls::ServerTls;
use crate::{Error, Result};

/// Serves until `shutdown`, and with `tls` only HTTPS. Routes can extract `ConnectInfo<SocketAddr>`.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    tls: Option<&ServerTls>,
    shutdown: &CancellationToken,
) -> Result<()> {
    let service = routes.into_make_service_with_connect_info::<SocketAddr>();
    let serving = async {
        match tls {
            None => {
                let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
                axum::serve(listener, service).await
            }
            Some(tls) => {
                let listener = TlsListener::new(TlsAcceptor::from(tls.config.clone()), listener);
                let listener = listener.tap_io(|tls| drop(tls.get_ref().0.set_nodelay(true)));
                axum::serve(listener, service).await
            }
        }
    };
    let served = shutdown.run_until_cancelled(serving).await;
    served
        .unwrap_or(Ok(()))
        .map_err(|cause| Error::io("the HTTP server", cause))
}
