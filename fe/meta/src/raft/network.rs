//! Raft's own messages, on their way to a peer.

use std::sync::Arc;
use std::time::Duration;

use freshet_types::Result;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;

use super::calls::{Call, Link};
use super::peers::Peers;
use super::snapshot::{Snapshot, SnapshotBytes};
use super::types::{NodeId, Types, Vote};

/// Raft offers one heartbeat interval, which a large entry or a slow sync would never meet.
const APPEND_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Network(pub Arc<Peers>);

pub(super) struct Client {
    id: NodeId,
    /// Raft keeps a client when its peer moves, so the address is looked up for each call.
    peers: Arc<Peers>,
    /// For a peer so new that it is not tracked yet.
    first_link: Result<Link>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, id: NodeId, node: &BasicNode) -> Client {
        Client {
            id,
            peers: self.0.clone(),
            first_link: Link::new(&node.addr, Some(id), &self.0.credentials),
        }
    }
}

impl Client {
    async fn call<T: DeserializeOwned>(
        &self,
        call: Call,
        limit: Duration,
    ) -> Result<T, Unreachable<Types>> {
        let link = self.peers.link(self.id);
        let link = link.map_or_else(|| self.first_link.clone(), Ok);
        let reply = async { link?.call(&call, limit).await };
        reply.await.map_err(|cause| Unreachable::new(&cause))
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = SnapshotBytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::Append(request), APPEND_TIMEOUT).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::Vote(request), option.hard_ttl()).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Call::PreVote(request), option.hard_ttl()).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let call = Call::TransferLeader(request);
        Ok(self.call(call, option.hard_ttl()).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let call = Call::Snapshot(vote, snapshot.meta, snapshot.snapshot.into());
        tokio::select! {
            reply = self.call(call, option.hard_ttl()) => Ok(reply?),
            closed = cancelled => Err(closed.into()),
        }
    }
}
