//! A client that writes its own packets. It does not set `CLIENT_DEPRECATE_EOF`.

use std::sync::Arc;

use mysql_common::constants::CapabilityFlags as Flags;
use mysql_common::scramble::scramble_native;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::MockFixture;

/// The mock's EOF and OK packets report two warnings, and that autocommit is on.
pub const EOF: &[u8] = b"\xfe\x02\0\x02\0";
pub const OK: &[u8] = b"\0\0\0\x02\0\x02\0";
const NATIVE: &str = "mysql_native_password";

pub struct RawClient<S = TcpStream>(pub S);

impl RawClient {
    pub async fn connected(fixture: &MockFixture) -> Self {
        let stream = TcpStream::connect(fixture.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub async fn greeted(fixture: &MockFixture) -> Self {
        let mut client = Self::connected(fixture).await;
        assert!(client.receive().await.starts_with(b"\x0a8.0.33-Freshet-"));
        client
    }

    pub async fn logged_in(fixture: &MockFixture) -> Self {
        let mut client = Self::greeted(fixture).await;
        assert_eq!(client.log_in(1, "root", "").await, OK);
        client
    }

    pub async fn encrypted(mut self, config: ClientConfig) -> RawClient<TlsStream<TcpStream>> {
        let request = handshake_response(Flags::CLIENT_SSL, "", "");
        self.send(1, &request[..32]).await;
        let host = "localhost".try_into().unwrap();
        let stream = TlsConnector::from(Arc::new(config)).connect(host, self.0);
        RawClient(stream.await.unwrap())
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> RawClient<S> {
    /// Logs in, and returns the server's OK or ERR packet.
    pub async fn log_in(&mut self, sequence: u8, user: &str, password: &str) -> Vec<u8> {
        let response = handshake_response(Flags::CLIENT_LOCAL_FILES, user, NATIVE);
        self.send(sequence, &response).await;
        let request = self.receive().await;
        let nonce = request
            .strip_prefix(b"\xfemysql_native_password\0")
            .unwrap();
        let proof = scramble_native(&nonce[..20], password.as_bytes());
        self.send(sequence + 2, &proof.map_or(Vec::new(), Vec::from))
            .await;
        self.receive().await
    }

    pub async fn send(&mut self, sequence: u8, payload: &[u8]) {
        let header = (payload.len() as u32 | u32::from(sequence) << 24).to_le_bytes();
        self.0
            .write_all(&[&header, payload].concat())
            .await
            .unwrap();
    }

    pub async fn receive(&mut self) -> Vec<u8> {
        let length = self.0.read_u32_le().await.unwrap() & 0xff_ffff;
        let mut payload = vec![0; length as usize];
        self.0.read_exact(&mut payload).await.unwrap();
        payload
    }

    pub async fn command(&mut self, payload: &[u8]) -> Vec<u8> {
        self.send(0, payload).await;
        self.receive().await
    }
}

pub fn handshake_response(extra: Flags, user: &str, plugin: &str) -> Vec<u8> {
    // The client claims attributes and sends none, as MySQL's shell does when they are not offered.
    let flags = Flags::CLIENT_PROTOCOL_41
        | Flags::CLIENT_SECURE_CONNECTION
        | Flags::CLIENT_PLUGIN_AUTH
        | Flags::CLIENT_CONNECT_ATTRS
        | Flags::CLIENT_QUERY_ATTRIBUTES
        | extra;
    [
        &flags.bits().to_le_bytes()[..],
        &[0; 28],
        user.as_bytes(),
        b"\0\0",
        plugin.as_bytes(),
        b"\0",
    ]
    .concat()
}

pub fn error_number(payload: &[u8]) -> u16 {
    assert_eq!(payload[0], 0xff, "{payload:?} is not an ERR packet");
    u16::from_le_bytes([payload[1], payload[2]])
}
