//! Serves a node's HTTP port, with optional TLS and limits on connections. The routes come from the
//! caller: Stream Load, metrics and the console.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use axum::serve::Listener;
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_types::{Result, error};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::Layer;

use crate::settings::Settings;
use crate::tls::ServerTls;

/// The `WWW-Authenticate` value that asks a client for a SQL account's name and password.
pub const BASIC_CHALLENGE: &str = r#"Basic realm="freshet", charset="UTF-8""#;

/// Serves until `shutdown`, and then gives open requests `shutdown_grace` to finish. With `tls` it
/// serves only HTTPS. Routes can extract `ConnectInfo<SocketAddr>`.
///
/// We do not use axum's own server, because it limits neither the number of connections nor how
/// long they stay silent. Unauthenticated clients could take every file descriptor that storage
/// needs.
pub async fn serve(
    mut listener: TcpListener,
    routes: Router,
    tls: Option<&ServerTls>,
    settings: &Settings,
    shutdown: &CancellationToken,
) {
    let port = Arc::new(HttpPort {
        routes,
        tls: tls.map(|tls| TlsAcceptor::from(tls.config.clone())),
        header_timeout: settings.limits.login_timeout,
        closing: shutdown.clone(),
    });
    let permits = Arc::new(Semaphore::new(settings.limits.connections_max));
    let connections = TaskTracker::new();
    let accepting = async {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let (socket, peer) = Listener::accept(&mut listener).await;
            let port = port.clone();
            connections.spawn(async move {
                port.admit(socket, peer).await;
                drop(permit);
            });
        }
    };
    shutdown.run_until_cancelled(accepting).await;
    drop(listener);
    connections.close();
    _ = timeout(settings.shutdown_grace, connections.wait()).await;
}

struct HttpPort {
    routes: Router,
    tls: Option<TlsAcceptor>,
    /// The time allowed for the TLS handshake, and for each request's headers.
    header_timeout: Duration,
    closing: CancellationToken,
}

impl HttpPort {
    async fn admit(&self, socket: TcpStream, peer: SocketAddr) {
        _ = socket.set_nodelay(true);
        let Some(tls) = &self.tls else {
            return self.answer(socket, peer).await;
        };
        if let Ok(Ok(socket)) = timeout(self.header_timeout, tls.accept(socket)).await {
            self.answer(socket, peer).await;
        }
    }

    async fn answer(&self, socket: impl AsyncRead + AsyncWrite + Unpin, peer: SocketAddr) {
        let routes = Extension(ConnectInfo(peer)).layer(self.routes.clone());
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.header_timeout)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes));
        let mut connection = pin!(connection);
        let ended = self.closing.run_until_cancelled(connection.as_mut()).await;
        if ended.is_none() {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}

/// The user name and password in a request's Basic `Authorization` header.
pub fn basic_credentials(headers: &HeaderMap) -> Result<(String, String)> {
    let read = || {
        let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
        let (user, password) = pair.split_once(':')?;
        (scheme.eq_ignore_ascii_case("basic")).then(|| (user.into(), password.into()))
    };
    read().ok_or_else(|| {
        error!(
            AccessDenied,
            "This needs HTTP Basic authentication, such as curl's `-u root:`. To follow a redirect \
             with it, curl needs `--location-trusted`"
        )
    })
}
