//! The greeting, and the client's answer to it.

use std::io;
use std::net::SocketAddr;

use mysql_common::constants::{CapabilityFlags, StatusFlags};
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse};
use mysql_common::proto::MySerialize;
use rand::Rng;

use crate::channel::Channel;
use crate::column::UTF8MB4_BIN;
use crate::{ErrorCode, Login, SERVER_VERSION};

const PROTOCOL_VERSION: u8 = 10;
const NONCE_BYTES: usize = 20;

const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_LONG_PASSWORD
    .union(CapabilityFlags::CLIENT_FOUND_ROWS)
    .union(CapabilityFlags::CLIENT_LONG_FLAG)
    .union(CapabilityFlags::CLIENT_CONNECT_WITH_DB)
    .union(CapabilityFlags::CLIENT_PROTOCOL_41)
    .union(CapabilityFlags::CLIENT_TRANSACTIONS)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA)
    .union(CapabilityFlags::CLIENT_DEPRECATE_EOF);

/// `caching_sha2_password`'s word that no more is needed.
const FAST_AUTHENTICATION_DONE: &[u8] = &[1, 3];

pub(crate) struct Handshake {
    pub login: Login,
    /// Those that both sides set.
    pub capabilities: CapabilityFlags,
    /// A packet that the client's password plugin awaits before the OK.
    pub before_ok: Option<&'static [u8]>,
}

pub(crate) async fn exchange(
    channel: &mut Channel,
    connection_id: u32,
    peer: SocketAddr,
) -> io::Result<Handshake> {
    // Clients read it as a C string.
    let mut nonce: [u8; NONCE_BYTES + 1] =
        std::array::from_fn(|_| rand::rng().random_range(b'!'..=b'~'));
    nonce[NONCE_BYTES] = 0;
    let (head, tail) = nonce
        .split_first_chunk()
        .expect("the nonce is longer than its head");
    let greeting = HandshakePacket::new(
        PROTOCOL_VERSION,
        SERVER_VERSION.as_bytes(),
        connection_id,
        *head,
        Some(tail),
        CAPABILITIES,
        UTF8MB4_BIN,
        StatusFlags::SERVER_STATUS_AUTOCOMMIT,
        Some(b"caching_sha2_password".as_slice()),
    );
    let mut answer = ask(channel, greeting).await?;
    let response = match read_response(&mut answer) {
        Ok(response) => response,
        Err(reason) => {
            channel.send(&ErrorCode::BAD_HANDSHAKE.packet(&format!("Bad handshake: {reason}")))?;
            channel.flush().await?;
            return Err(io::Error::other(reason));
        }
    };

    let is_sha2 = response.auth_plugin() == Some(&AuthPlugin::CachingSha2Password);
    let proof = if is_sha2 || response.auth_plugin().is_none() {
        response.scramble_buf().to_vec()
    } else {
        // A client that starts with another plugin may hold back its proof until it is asked.
        ask(
            channel,
            AuthSwitchRequest::new(b"mysql_native_password".as_slice(), nonce.as_slice()),
        )
        .await?
    };
    let has_password = !matches!(proof.as_slice(), [] | [0]);
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(Handshake {
        login: Login {
            connection_id,
            user: text(response.user()),
            database: response.db_name().filter(|name| !name.is_empty()).map(text),
            peer,
            has_password,
        },
        capabilities: response.capabilities(),
        before_ok: (is_sha2 && has_password).then_some(FAST_AUTHENTICATION_DONE),
    })
}

async fn ask(channel: &mut Channel, question: impl MySerialize) -> io::Result<Vec<u8>> {
    let mut payload = Vec::new();
    question.serialize(&mut payload);
    channel.send(&payload)?;
    channel.flush().await?;
    channel.receive().await
}

fn read_response(payload: &mut [u8]) -> Result<HandshakeResponse<'_>, &'static str> {
    const MALFORMED: &str = "the response is malformed";
    let flags = payload.first_chunk_mut().ok_or(MALFORMED)?;
    let claimed = CapabilityFlags::from_bits_retain(u32::from_le_bytes(*flags));
    if claimed.contains(CapabilityFlags::CLIENT_SSL) {
        return Err("TLS is not supported");
    }
    if !claimed.contains(CapabilityFlags::CLIENT_PROTOCOL_41) {
        return Err("the protocol from before MySQL 4.1 is not supported");
    }
    // Clients claim capabilities that were not offered, and then leave out their fields.
    *flags = (claimed & CAPABILITIES).bits().to_le_bytes();
    ParseBuf(payload).parse(()).map_err(|_| MALFORMED)
}
