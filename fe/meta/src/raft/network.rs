//! The network of a group of one, in which every peer is unreachable.

use std::io;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};

use super::snapshot::{Snapshot, SnapshotBytes};
use super::types::{NodeId, Types, Vote};

pub(super) struct NoPeers;

pub(super) struct Peer {
    address: String,
}

impl RaftNetworkFactory<Types> for NoPeers {
    type Network = Peer;

    async fn new_client(&mut self, _: NodeId, node: &BasicNode) -> Peer {
        Peer {
            address: node.addr.clone(),
        }
    }
}

impl Peer {
    fn unreachable<T, E: From<Unreachable<Types>>>(&self) -> Result<T, E> {
        let cause = io::Error::other(format!("no connection to frontend {}", self.address));
        Err(Unreachable::new(&cause).into())
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotBytes;

    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        self.unreachable()
    }

    async fn vote(
        &mut self,
        _: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.unreachable()
    }

    /// The default would grant the vote without asking.
    async fn pre_vote(
        &mut self,
        _: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.unreachable()
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        self.unreachable()
    }
}
