//! Talking to the other frontends: the [`messages`], the [`link`] that carries them, and a
//! [`directory`] of what is known about each peer. Raft's own messages use the same links, through
//! [`transport`]. [`crate::group`] decides what to send, and answers what arrives.

mod directory;
mod link;
mod messages;
mod transport;

pub(crate) use self::directory::{PEER_HEARTBEAT_INTERVAL, PEER_HEARTBEAT_TIMEOUT, PeerDirectory};
pub(crate) use self::link::PeerLink;
pub use self::messages::ClientPorts;
pub(crate) use self::messages::{
    AttemptFailure, JoinRequest, LeaderReply, LeaderRequest, PeerHeartbeat, PeerMessage, decode,
    encode,
};
pub(crate) use self::transport::PeerTransport;
