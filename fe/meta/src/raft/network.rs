//! Sends openraft's messages to the other members, over a [`RaftTransport`] that the caller
//! supplies.

use std::time::Duration;

use bytes::Bytes;
use freshet_types::Result;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;

use super::snapshot::{RaftSnapshot, SnapshotBytes};
use super::types::{AppliedPosition, MetaRaftTypes, NodeId, Vote};

/// Replaces the timeout that openraft suggests. That is one heartbeat interval, which a large entry
/// or a slow sync would never meet.
const APPEND_TIMEOUT: Duration = Duration::from_secs(10);

/// A message of the Raft protocol.
pub(crate) enum RaftMessage {
    Append(AppendEntriesRequest<MetaRaftTypes>),
    Vote(VoteRequest<MetaRaftTypes>),
    PreVote(VoteRequest<MetaRaftTypes>),
    Snapshot(Vote, AppliedPosition, Bytes),
    TransferLeader(TransferLeaderRequest<MetaRaftTypes>),
}

/// Carries Raft messages to one other member.
pub(crate) trait RaftTransport: Send + Sync + 'static {
    /// Sends a message, and waits for its reply for at most `limit`.
    fn send<T: DeserializeOwned>(
        &self,
        message: RaftMessage,
        limit: Duration,
    ) -> impl Future<Output = Result<T>> + Send;
}

/// Holds the function that makes a transport from a member's id and address.
pub(crate) struct PeerNetwork<F>(pub F);

/// openraft's client for one other member.
pub(crate) struct RaftPeerClient<C>(C);

impl<F, C> RaftNetworkFactory<MetaRaftTypes> for PeerNetwork<F>
where
    F: Fn(NodeId, &str) -> C + Send + Sync + 'static,
    C: RaftTransport,
{
    type Network = RaftPeerClient<C>;

    async fn new_client(&mut self, id: NodeId, node: &BasicNode) -> RaftPeerClient<C> {
        RaftPeerClient((self.0)(id, &node.addr))
    }
}

impl<C: RaftTransport> RaftPeerClient<C> {
    async fn call<T: DeserializeOwned>(
        &self,
        message: RaftMessage,
        limit: Duration,
    ) -> Result<T, Unreachable<MetaRaftTypes>> {
        let reply = self.0.send(message, limit).await;
        reply.map_err(|cause| Unreachable::new(&cause))
    }
}

impl<C: RaftTransport> RaftNetworkV2<MetaRaftTypes> for RaftPeerClient<C> {
    type SnapshotData = SnapshotBytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<MetaRaftTypes>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<MetaRaftTypes>, RPCError<MetaRaftTypes>> {
        Ok(self
            .call(RaftMessage::Append(request), APPEND_TIMEOUT)
            .await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<MetaRaftTypes>,
        option: RPCOption,
    ) -> Result<VoteResponse<MetaRaftTypes>, RPCError<MetaRaftTypes>> {
        Ok(self
            .call(RaftMessage::Vote(request), option.hard_ttl())
            .await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<MetaRaftTypes>,
        option: RPCOption,
    ) -> Result<VoteResponse<MetaRaftTypes>, RPCError<MetaRaftTypes>> {
        Ok(self
            .call(RaftMessage::PreVote(request), option.hard_ttl())
            .await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<MetaRaftTypes>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<MetaRaftTypes>, RPCError<MetaRaftTypes>> {
        let message = RaftMessage::TransferLeader(request);
        Ok(self.call(message, option.hard_ttl()).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: RaftSnapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<MetaRaftTypes>, StreamingError<MetaRaftTypes>> {
        let message = RaftMessage::Snapshot(vote, snapshot.meta, snapshot.snapshot.into());
        tokio::select! {
            reply = self.call(message, option.hard_ttl()) => Ok(reply?),
            closed = cancelled => Err(closed.into()),
        }
    }
}
