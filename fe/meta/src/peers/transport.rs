//! Carries Raft's messages over the links between frontends.

use std::sync::Arc;
use std::time::Duration;

use freshet_types::Result;
use serde::de::DeserializeOwned;

use super::directory::PeerDirectory;
use super::link::PeerLink;
use super::messages::PeerMessage;
use crate::raft::{NodeId, RaftMessage, RaftTransport};

pub(crate) struct PeerTransport {
    id: NodeId,
    /// Raft keeps a transport when its peer moves, so the address is looked up for each call.
    peers: Arc<PeerDirectory>,
    /// Used while the peer is so new that `peers` does not list it.
    first_link: Result<PeerLink>,
}

impl PeerTransport {
    pub fn new(peers: &Arc<PeerDirectory>, id: NodeId, address: &str) -> Self {
        Self {
            id,
            peers: peers.clone(),
            first_link: PeerLink::new(address, Some(id), &peers.credentials),
        }
    }
}

impl RaftTransport for PeerTransport {
    async fn send<T: DeserializeOwned>(&self, message: RaftMessage, limit: Duration) -> Result<T> {
        let message = match message {
            RaftMessage::Append(request) => PeerMessage::Append(request),
            RaftMessage::Vote(request) => PeerMessage::Vote(request),
            RaftMessage::PreVote(request) => PeerMessage::PreVote(request),
            RaftMessage::Snapshot(vote, position, bytes) => {
                PeerMessage::Snapshot(vote, position, bytes)
            }
            RaftMessage::TransferLeader(request) => PeerMessage::TransferLeader(request),
        };
        let link = self.peers.link(self.id);
        let link = link.map_or_else(|| self.first_link.clone(), Ok)?;
        link.call(&message, limit).await
    }
}
