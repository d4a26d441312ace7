//! Logging in: the greeting and the client's answer to it, or a later change of user.

use std::io;
use std::net::SocketAddr;

use freshet_types::access::login_refusal;
use mysql_common::constants::{CapabilityFlags, StatusFlags};
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthSwitchRequest, HandshakePacket, HandshakeResponse};
use mysql_common::proto::MySerialize;

use crate::channel::Channel;
use crate::character_set::UTF8MB4_BIN;
use crate::error_code::Failure;
use crate::reader::Reader;
use crate::scramble::{Nonce, Plugin, Proof};
use crate::{CharacterSet, ErrorCode, Login, Options, SERVER_VERSION, Server, Session};

const PROTOCOL_VERSION: u8 = 10;

const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_LONG_PASSWORD
    .union(CapabilityFlags::CLIENT_FOUND_ROWS)
    .union(CapabilityFlags::CLIENT_LONG_FLAG)
    .union(CapabilityFlags::CLIENT_CONNECT_WITH_DB)
    .union(CapabilityFlags::CLIENT_LOCAL_FILES)
    .union(CapabilityFlags::CLIENT_PROTOCOL_41)
    .union(CapabilityFlags::CLIENT_TRANSACTIONS)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_MULTI_STATEMENTS)
    .union(CapabilityFlags::CLIENT_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_PS_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA)
    .union(CapabilityFlags::CLIENT_DEPRECATE_EOF);

/// In the client's answer, the collation follows the capabilities and the largest packet.
const COLLATION_OFFSET: usize = 8;

/// `caching_sha2_password`'s word that no more is needed.
const FAST_AUTHENTICATION_DONE: &[u8] = &[1, 3];

/// Who a client says that it is.
pub(crate) struct Claim {
    pub login: Login,
    pub character_set: CharacterSet,
    proof: Proof,
}

impl Claim {
    /// Checks the proof and opens a session. Only the OK is left to send.
    pub async fn admit(
        &self,
        channel: &mut Channel,
        server: &dyn Server,
    ) -> Result<Box<dyn Session>, Failure> {
        let Login { user, peer, .. } = &self.login;
        let password = channel.while_open(server.password(user, *peer)).await??;
        let Some(password) = password.filter(|password| self.proof.proves(password)) else {
            return Err(login_refusal(user, peer.ip(), !self.proof.is_empty()).into());
        };
        let connecting = server.connect(self.login.clone(), password);
        let mut session = channel.while_open(connecting).await??;
        session.set_names(self.character_set);
        if self.proof.plugin == Plugin::CachingSha2 && !self.proof.is_empty() {
            channel.send(FAST_AUTHENTICATION_DONE)?;
        }
        Ok(session)
    }
}

/// Also gives the capabilities that both sides set.
pub(crate) async fn greet(
    channel: &mut Channel,
    connection_id: u32,
    peer: SocketAddr,
    options: &Options,
) -> Result<(Claim, CapabilityFlags), Failure> {
    let mut offered = CAPABILITIES;
    offered.set(CapabilityFlags::CLIENT_SSL, options.tls.is_some());
    let nonce = Nonce::random();
    let (head, tail) = (nonce.0.split_first_chunk()).expect("the nonce is longer than its head");
    let greeting = HandshakePacket::new(
        PROTOCOL_VERSION,
        SERVER_VERSION.as_bytes(),
        connection_id,
        *head,
        Some(tail),
        offered,
        UTF8MB4_BIN,
        StatusFlags::SERVER_STATUS_AUTOCOMMIT,
        Some(Plugin::CachingSha2.name()),
    );
    let mut answer = ask(channel, greeting).await?;
    let mut cipher = None;
    if claimed(&answer)?.contains(CapabilityFlags::CLIENT_SSL) {
        let config = options.tls.clone();
        let config = config.ok_or_else(|| bad("this server has no TLS certificate"))?;
        cipher = Some(channel.encrypt(config).await?);
        answer = channel.receive().await?;
    } else if options.requires_tls {
        let advice = "This server has 'require_secure_transport' set, so connect with TLS";
        return Err(ErrorCode::TLS_REQUIRED.because(advice));
    }
    // Clients claim capabilities that were not offered, and then leave out their fields.
    let capabilities = claimed(&answer)? & offered;
    answer[..4].copy_from_slice(&capabilities.bits().to_le_bytes());
    let response: HandshakeResponse = ParseBuf(&answer).parse(()).map_err(|_| malformed())?;
    // The field has one byte. Drivers let a larger id run on into the zeros that follow it.
    let collation = Reader(&answer[COLLATION_OFFSET..]).u16();
    let character_set = asked_for(collation, CharacterSet::UTF8MB4)?;

    let given = |plugin| Proof {
        plugin,
        nonce,
        scramble: response.scramble_buf().to_vec(),
    };
    let proof = match response.auth_plugin().map(|plugin| plugin.as_bytes()) {
        None => given(Plugin::Native),
        Some(name) if name == Plugin::CachingSha2.name() => given(Plugin::CachingSha2),
        // A client that starts with another plugin may hold back its proof until it is asked.
        Some(_) => ask_for_proof(channel, Plugin::Native).await?,
    };
    let login = Login {
        connection_id,
        user: character_set.decode(response.user(), "user name")?.into(),
        database: database_name(response.db_name().unwrap_or_default(), character_set)?,
        peer,
        cipher,
    };
    Ok((
        Claim {
            login,
            character_set,
            proof,
        },
        capabilities,
    ))
}

/// The proof within the command answers the greeting's nonce, so a fresh one is asked for.
pub(crate) async fn change_user(
    channel: &mut Channel,
    arguments: &[u8],
    earlier: &Login,
    earlier_set: CharacterSet,
) -> Result<Claim, Failure> {
    let mut reader = Reader(arguments);
    let user = reader.terminated().ok_or_else(malformed)?;
    let length = reader.byte().ok_or_else(malformed)?;
    reader.bytes(length.into()).ok_or_else(malformed)?;
    let database = reader.terminated().ok_or_else(malformed)?;
    let character_set = asked_for(reader.u16(), earlier_set)?;
    let plugin = match reader.terminated() {
        Some(name) if name == Plugin::CachingSha2.name() => Plugin::CachingSha2,
        _ => Plugin::Native,
    };
    Ok(Claim {
        login: Login {
            user: character_set.decode(user, "user name")?.into(),
            database: database_name(database, character_set)?,
            ..earlier.clone()
        },
        character_set,
        proof: ask_for_proof(channel, plugin).await?,
    })
}

async fn ask_for_proof(channel: &mut Channel, plugin: Plugin) -> io::Result<Proof> {
    let nonce = Nonce::random();
    let request = AuthSwitchRequest::new(plugin.name(), nonce.0.as_slice());
    Ok(Proof {
        plugin,
        nonce,
        scramble: ask(channel, request).await?,
    })
}

async fn ask(channel: &mut Channel, question: impl MySerialize) -> io::Result<Vec<u8>> {
    let mut payload = Vec::new();
    question.serialize(&mut payload);
    channel.send(&payload)?;
    channel.flush().await?;
    channel.receive().await
}

fn claimed(answer: &[u8]) -> Result<CapabilityFlags, Failure> {
    let flags = CapabilityFlags::from_bits_retain(Reader(answer).u32().ok_or_else(malformed)?);
    match flags.contains(CapabilityFlags::CLIENT_PROTOCOL_41) {
        true => Ok(flags),
        false => Err(bad("the protocol from before MySQL 4.1 is not supported")),
    }
}

/// A client that names no collation, or zero, gets the `default`.
fn asked_for(collation: Option<u16>, default: CharacterSet) -> Result<CharacterSet, Failure> {
    let named = collation.filter(|id| *id != 0);
    Ok(named.map_or(Ok(default), CharacterSet::of_collation)?)
}

fn database_name(bytes: &[u8], set: CharacterSet) -> Result<Option<String>, Failure> {
    let name = set.decode(bytes, "database name")?;
    Ok((!name.is_empty()).then(|| name.into()))
}

fn malformed() -> Failure {
    bad("the response is malformed")
}

fn bad(reason: &str) -> Failure {
    ErrorCode::BAD_HANDSHAKE.because(format!("Bad handshake: {reason}"))
}
