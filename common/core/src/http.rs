//! A node's HTTP port.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::serve::ListenerExt;
use tls_listener::TlsListener;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::tls::ServerTls;
use crate::{Error, Result};

/// Serves until `shutdown`, and then gives the open requests `grace` to end. With `tls` it serves only
/// HTTPS. Routes can extract `ConnectInfo<SocketAddr>`.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    tls: Option<&ServerTls>,
    shutdown: &CancellationToken,
    grace: Duration,
) -> Result<()> {
    let service = routes.into_make_service_with_connect_info::<SocketAddr>();
    let closing = shutdown.clone().cancelled_owned();
    let serving = async {
        match tls {
            None => {
                let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
                (axum::serve(listener, service).with_graceful_shutdown(closing)).await
            }
            Some(tls) => {
                let listener = TlsListener::new(TlsAcceptor::from(tls.config.clone()), listener);
                let listener = listener.tap_io(|tls| drop(tls.get_ref().0.set_nodelay(true)));
                (axum::serve(listener, service).with_graceful_shutdown(closing)).await
            }
        }
    };
    let overdue = async {
        shutdown.cancelled().await;
        tokio::time::sleep(grace).await;
    };
    tokio::select! {
        served = serving => served.map_err(|cause| Error::io("the HTTP server", cause)),
        () = overdue => Ok(()),
    }
}
