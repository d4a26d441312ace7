//! The server side of MySQL's text protocol.
//!
//! Each connection is one task that owns one [`Session`]. A statement that has started always runs
//! to its end, so a client that leaves cannot interrupt a commit; only the sending of rows can be
//! cut short. Bad input ends at most its own connection.

mod channel;
mod column;
mod connection;
mod error_code;
mod handshake;
mod reply;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use connection::Service;
pub use error_code::ErrorCode;
pub use session::{Login, Response, Server, Session, Status};

/// Drivers choose features by the leading MySQL version, and some fail without one.
pub const SERVER_VERSION: &str = concat!("8.0.33-Freshet-", env!("CARGO_PKG_VERSION"));

/// The longest command or row: MySQL's `max_allowed_packet`.
pub const PACKET_BYTES_MAX: usize = 64 << 20;

/// Accepting fails when file descriptors run out, and would fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Serves clients until `shutdown`. It then closes each connection as soon as no statement is
/// running on it, and returns when every session has been dropped.
pub async fn serve(listener: TcpListener, server: Arc<dyn Server>, shutdown: CancellationToken) {
    let connections = TaskTracker::new();
    let service = Arc::new(Service {
        server,
        started: Instant::now(),
        connections: connections.clone(),
    });
    let mut connection_id = 0_u32;
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, peer)) => {
                connection_id = connection_id.checked_add(1).unwrap_or(1);
                let (service, shutdown) = (service.clone(), shutdown.child_token());
                connections.spawn(async move {
                    let ended =
                        connection::run(stream, peer, connection_id, &service, shutdown).await;
                    if let Err(error) = ended {
                        tracing::debug!(connection_id, %peer, %error, "MySQL connection ended");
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
