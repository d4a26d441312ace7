//! The server side of MySQL's protocol.
//!
//! Each connection is one task that owns one [`Session`]. A statement that has started is always
//! polled to its end. KILL, or a client that leaves, only asks it to stop, so neither can cut a
//! commit short. Bad input ends at most its own connection.

mod channel;
mod character_set;
mod column;
mod connection;
mod error_code;
mod files;
mod handshake;
mod parameter;
mod prepared;
mod processes;
mod reader;
mod reply;
mod row;
mod scramble;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use freshet_env::settings::Limits;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use character_set::{CharacterSet, CharacterSets};
use connection::Service;
pub use error_code::ErrorCode;
pub use files::ClientFiles;
pub use processes::{Kill, Listed, Process, ProcessKind, Processes};
pub use session::{Binding, Login, Prepared, Request, Response, Server, Session, Status};

/// Drivers choose features by the leading MySQL version, and some fail without one. The lexer
/// compares `/*! */` comments with the same one.
pub const SERVER_VERSION: &str = concat!("8.0.33-Freshet-", env!("CARGO_PKG_VERSION"));

/// Accepting fails when file descriptors run out, and would fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Options {
    pub limits: Limits,
    /// With this, a client may ask for TLS.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub requires_tls: bool,
    /// Where the connections are listed.
    pub processes: Arc<Processes>,
}

/// Serves clients until `shutdown`. It then closes each connection as soon as no statement is
/// running on it, and returns when every session has been dropped.
pub async fn serve(
    listener: TcpListener,
    server: Arc<dyn Server>,
    options: Options,
    shutdown: CancellationToken,
) {
    let connections = TaskTracker::new();
    let service = Arc::new(Service {
        server,
        started: Instant::now(),
        seats: Semaphore::new(options.limits.connections_max),
        options,
    });
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, peer)) => {
                let (service, closing) = (service.clone(), shutdown.child_token());
                connections.spawn(async move {
                    if let Err(error) = connection::run(stream, peer, &service, closing).await {
                        tracing::debug!(%peer, %error, "MySQL connection ended");
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a MySQL connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}
