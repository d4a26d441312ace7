//! The bytes that a client without DEPRECATE_EOF sees, and what clients that misbehave get.

use mysql_common::constants::CapabilityFlags as Flags;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Fixture;

/// Two warnings, and autocommit on.
const EOF: &[u8] = b"\xfe\x02\0\x02\0";
const OK: &[u8] = b"\0\0\0\x02\0\x02\0";

struct Client(TcpStream);

impl Client {
    async fn greeted(fixture: &Fixture) -> Self {
        let mut client = Self(TcpStream::connect(fixture.address).await.unwrap());
        assert!(client.receive().await.starts_with(b"\x0a8.0.33-Freshet-"));
        client
    }

    async fn logged_in(fixture: &Fixture) -> Self {
        let mut client = Self::greeted(fixture).await;
        client
            .send(
                1,
                &handshake_response(Flags::empty(), "mysql_native_password"),
            )
            .await;
        assert!(
            client
                .receive()
                .await
                .starts_with(b"\xfemysql_native_password\0")
        );
        client.send(3, b"").await;
        assert_eq!(client.receive().await, OK);
        client
    }

    async fn send(&mut self, sequence: u8, payload: &[u8]) {
        let header = (payload.len() as u32 | u32::from(sequence) << 24).to_le_bytes();
        self.0
            .write_all(&[&header, payload].concat())
            .await
            .unwrap();
    }

    async fn receive(&mut self) -> Vec<u8> {
        let length = self.0.read_u32_le().await.unwrap() & 0xff_ffff;
        let mut payload = vec![0; length as usize];
        self.0.read_exact(&mut payload).await.unwrap();
        payload
    }

    async fn command(&mut self, payload: &[u8]) -> Vec<u8> {
        self.send(0, payload).await;
        self.receive().await
    }
}

fn handshake_response(extra: Flags, plugin: &str) -> Vec<u8> {
    // It claims attributes and sends none, as MySQL's shell does when they are not offered.
    let flags = Flags::CLIENT_PROTOCOL_41
        | Flags::CLIENT_SECURE_CONNECTION
        | Flags::CLIENT_PLUGIN_AUTH
        | Flags::CLIENT_CONNECT_ATTRS
        | Flags::CLIENT_QUERY_ATTRIBUTES
        | extra;
    [
        &flags.bits().to_le_bytes()[..],
        &[0; 28],
        b"root\0\0",
        plugin.as_bytes(),
        b"\0",
    ]
    .concat()
}

fn error_number(payload: &[u8]) -> u16 {
    assert_eq!(payload[0], 0xff, "{payload:?} is not an ERR packet");
    u16::from_le_bytes([payload[1], payload[2]])
}

#[tokio::test]
async fn lists_end_with_eof_and_an_early_failure_has_no_header() {
    let fixture = Fixture::start().await;
    let mut client = Client::logged_in(&fixture).await;
    assert_eq!(client.command(b"\x03hi").await, [1]);
    assert!(client.receive().await.starts_with(b"\x03def"));
    for expected in [EOF, b"\x02hi", EOF] {
        assert_eq!(client.receive().await, expected);
    }
    assert_eq!(error_number(&client.command(b"\x03fail early").await), 1690);

    assert!(
        client
            .command(b"\x04t\0")
            .await
            .starts_with(b"\x03def\0\x01t\x01t\x03int")
    );
    assert!(client.receive().await.ends_with(b"\xfb"));
    assert_eq!(client.receive().await, EOF);
}

#[tokio::test]
async fn each_command_gets_its_own_reply() {
    let mut fixture = Fixture::start().await;
    let mut client = Client::logged_in(&fixture).await;
    assert_eq!(client.command(b"\x02shop").await, OK);
    assert_eq!(error_number(&client.command(b"\x02missing").await), 1049);
    assert_eq!(error_number(&client.command(b"\x03caf\xe9").await), 1366);
    assert_eq!(error_number(&client.command(b"\x63").await), 1047);
    assert_eq!(error_number(&client.command(b"").await), 1047);
    assert!(client.command(b"\x09").await.starts_with(b"Uptime: "));

    client.command(b"\x03begin").await;
    client.send(0, b"\x19\x01\0\0\0").await;
    assert_eq!(
        client.command(b"\x0e").await,
        b"\0\0\0\x03\0\x02\0",
        "in a transaction"
    );
    assert_eq!(client.command(b"\x1f").await, OK);
    client.send(0, b"\x01").await;
    assert_eq!(fixture.next_event().await, "dropped");
}

#[tokio::test]
async fn a_client_that_leaves_stops_its_rows_but_not_its_statement() {
    let mut fixture = Fixture::start().await;
    for command in [b"\x03endless", b"\x03stalled"] {
        Client::logged_in(&fixture).await.send(0, command).await;
        assert_eq!(fixture.next_event().await, "dropped");
    }
    Client::logged_in(&fixture).await.send(0, b"\x03wait").await;
    assert_eq!(fixture.next_event().await, "started");
    // Another login gives the server time to notice.
    let _other = Client::logged_in(&fixture).await;
    fixture.release.notify_one();
    assert_eq!(
        [fixture.next_event().await, fixture.next_event().await],
        ["finished", "dropped"]
    );
}

#[tokio::test]
async fn a_bad_login_gets_an_error() {
    let fixture = Fixture::start().await;
    let tls_request = handshake_response(Flags::CLIENT_SSL, "");
    for (payload, expected) in [
        (&tls_request[..32], 1043),
        (b"", 1043),
        (&[0; 17 << 10], 1153),
    ] {
        let mut client = Client::greeted(&fixture).await;
        client.send(1, payload).await;
        assert_eq!(error_number(&client.receive().await), expected);
    }

    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..200 {
        let mut payload = handshake_response(
            Flags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA,
            "caching_sha2_password",
        );
        payload.truncate(random.random_range(30..=payload.len()));
        let position = random.random_range(28..payload.len().min(40));
        payload[position] = random.random_range(0xf8..=0xff);
        let mut client = Client::greeted(&fixture).await;
        client.send(1, &payload).await;
        let reply = client.receive().await;
        assert!(matches!(reply[0], 0 | 0xfe | 0xff), "{payload:?}");
    }
}
