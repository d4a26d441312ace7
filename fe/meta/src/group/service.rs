//! The gRPC service that answers other nodes' calls to this member of the group.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_proto::group_server::{Group, GroupServer};
use freshet_proto::{
    GroupCall, GroupReply, LabelAnswer, LabelRequest, LocateReply, LocateRequest, WriteLockGranted,
    WriteLockRequest,
};
use freshet_types::{Result, TableId, bail};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::{MetaGroup, unavailable};
use crate::coordination::{LockGuards, LockScope};
use crate::peers::{LeaderRequest, PeerMessage, decode, encode};
use crate::raft::{NodeId, RaftSnapshot};

type OpenStream<T> = BoxStream<'static, Result<T, Status>>;

struct GroupService(Arc<MetaGroup>);

impl MetaGroup {
    /// The routes that this frontend's RPC port must serve for it to take part in the group.
    pub fn routes(self: &Arc<Self>) -> Routes {
        let server = GroupServer::new(GroupService(self.clone()));
        Routes::new(server.max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX))
    }

    async fn answer(&self, call: GroupCall) -> Result<Bytes> {
        if let Some(target) = call.target.filter(|target| *target != self.id) {
            let (address, id) = (&self.member_config.address, self.id);
            bail!(AccessDenied, "{address} is frontend {id}, not {target}");
        }
        let raft = &self.raft;
        match decode(&call.call)? {
            PeerMessage::Append(request) => reply(raft.append_entries(request).await),
            PeerMessage::Vote(request) => reply(raft.vote(request).await),
            PeerMessage::PreVote(request) => reply(raft.pre_vote(request).await),
            PeerMessage::TransferLeader(request) => {
                reply(raft.handle_transfer_leader(request).await)
            }
            PeerMessage::Snapshot(vote, meta, bytes) => {
                let snapshot = bytes.into();
                reply((raft.install_full_snapshot(vote, RaftSnapshot { meta, snapshot })).await)
            }
            PeerMessage::Heartbeat => Ok(encode(&self.own_heartbeat())),
            PeerMessage::RunningLoads => Ok(encode(&self.running_loads.list())),
            PeerMessage::StopLoad(id) => {
                self.running_loads.stop(id);
                Ok(encode(&()))
            }
            PeerMessage::LeaderRequest(request) => {
                Ok(encode(&self.serve_leader_request(request).await))
            }
            PeerMessage::Join(joiner) => {
                let reply = self.ask_leader(LeaderRequest::Admit(joiner)).await?;
                Ok(encode(&reply.index))
            }
        }
    }
}

fn reply(answer: Result<impl Serialize, impl std::fmt::Display>) -> Result<Bytes> {
    Ok(encode(&answer.map_err(unavailable)?))
}

#[async_trait]
impl Group for GroupService {
    type TakeTurnStream = OpenStream<WriteLockGranted>;
    type HoldLabelStream = OpenStream<LabelAnswer>;

    async fn call(&self, request: Request<GroupCall>) -> Result<Response<GroupReply>, Status> {
        let reply = self.0.answer(request.into_inner()).await?;
        Ok(Response::new(GroupReply { reply }))
    }

    async fn take_turn(
        &self,
        request: Request<WriteLockRequest>,
    ) -> Result<Response<Self::TakeTurnStream>, Status> {
        let (meta, request) = (self.0.clone(), request.into_inner());
        let keys = request.keys.as_deref().map(decode).transpose()?;
        let scope = Arc::new(LockScope {
            tables: request.tables.into_iter().map(TableId).collect(),
            keys: keys.unwrap_or_default(),
        });
        let locks = tokio::select! {
            biased;
            locks = meta.write_locks.lock(&scope, request.exclusive) => locks,
            () = meta.peers.goes_down(request.holder) => {
                return Err(unavailable("the leader cannot reach this frontend").into());
            }
        };
        Ok(Response::new(hold_while_open(
            meta,
            request.holder,
            locks,
            WriteLockGranted {},
        )))
    }

    async fn hold_label(
        &self,
        request: Request<LabelRequest>,
    ) -> Result<Response<Self::HoldLabelStream>, Status> {
        let (meta, request) = (self.0.clone(), request.into_inner());
        let taken = meta.take_label_here(&request).await;
        let owner = taken.as_ref().err().map(|owner| owner.0);
        let held = taken.unwrap_or_default();
        Ok(Response::new(hold_while_open(
            meta,
            request.holder,
            held,
            LabelAnswer { owner_write: owner },
        )))
    }

    async fn locate(&self, _: Request<LocateRequest>) -> Result<Response<LocateReply>, Status> {
        self.0.read_barrier().await?;
        let members = self.0.members().into_iter();
        let frontends = members.map(|member| member.address).collect();
        Ok(Response::new(LocateReply { frontends }))
    }
}

/// Sends `answer` on a stream, and keeps `held` for as long as the stream is open and the holder is
/// up.
fn hold_while_open<T: Send + 'static>(
    meta: Arc<MetaGroup>,
    holder: NodeId,
    held: LockGuards,
    answer: T,
) -> OpenStream<T> {
    // This runs in a task, because the stream is not polled while a frozen holder's connection is
    // full.
    let (open, closed) = tokio::sync::oneshot::channel::<()>();
    let lease = tokio::spawn(async move {
        tokio::select! {
            _ = closed => {}
            () = meta.peers.goes_down(holder) => {}
        }
        drop(held);
    });
    let end = lease.map(move |_| drop(open));
    let answered = stream::iter([Ok(answer)]).chain(stream::pending());
    answered.take_until(end).boxed()
}
