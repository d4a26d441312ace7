//! The receiving end of calls from other nodes.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_proto::group_server::{Group, GroupServer};
use freshet_proto::{
    GroupCall, GroupReply, LabelAnswer, LabelRequest, LocateReply, LocateRequest, TurnGranted,
    TurnRequest,
};
use freshet_types::{Result, TableId, bail};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::calls::{Call, Errand, decode, encode};
use super::snapshot::Snapshot;
use super::turns::Held;
use super::types::NodeId;
use super::{Meta, unavailable};

type Open<T> = BoxStream<'static, Result<T, Status>>;

struct Service(Arc<Meta>);

impl Meta {
    /// What this frontend's RPC port must serve for it to take part in the group.
    pub fn routes(self: &Arc<Self>) -> Routes {
        let server = GroupServer::new(Service(self.clone()));
        Routes::new(server.max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX))
    }

    async fn answer(&self, call: GroupCall) -> Result<Bytes> {
        if let Some(target) = call.target.filter(|target| *target != self.id) {
            let (address, id) = (&self.place.address, self.id);
            bail!(AccessDenied, "{address} is frontend {id}, not {target}");
        }
        let raft = &self.raft;
        match decode(&call.call)? {
            Call::Append(request) => reply(raft.append_entries(request).await),
            Call::Vote(request) => reply(raft.vote(request).await),
            Call::PreVote(request) => reply(raft.pre_vote(request).await),
            Call::TransferLeader(request) => reply(raft.handle_transfer_leader(request).await),
            Call::Snapshot(vote, meta, bytes) => {
                let snapshot = bytes.into();
                reply((raft.install_full_snapshot(vote, Snapshot { meta, snapshot })).await)
            }
            Call::Hello => Ok(encode(&self.greeting())),
            Call::RunningLoads => Ok(encode(&self.running_loads.list())),
            Call::StopLoad(id) => {
                self.running_loads.stop(id);
                Ok(encode(&()))
            }
            Call::Errand(errand) => Ok(encode(&self.run_errand(errand).await)),
            Call::Join(applicant) => {
                let done = self.ask_leader(Errand::Admit(applicant)).await?;
                Ok(encode(&done.index))
            }
        }
    }
}

fn reply(answer: Result<impl Serialize, impl std::fmt::Display>) -> Result<Bytes> {
    Ok(encode(&answer.map_err(unavailable)?))
}

#[async_trait]
impl Group for Service {
    type TakeTurnStream = Open<TurnGranted>;
    type HoldLabelStream = Open<LabelAnswer>;

    async fn call(&self, request: Request<GroupCall>) -> Result<Response<GroupReply>, Status> {
        let reply = self.0.answer(request.into_inner()).await?;
        Ok(Response::new(GroupReply { reply }))
    }

    async fn take_turn(
        &self,
        request: Request<TurnRequest>,
    ) -> Result<Response<Self::TakeTurnStream>, Status> {
        let (meta, request) = (self.0.clone(), request.into_inner());
        let tables = request.tables.into_iter().map(TableId).collect();
        let locks = tokio::select! {
            biased;
            locks = meta.turns.lock(&tables, request.alone) => locks,
            () = meta.peers.goes_down(request.holder) => {
                return Err(unavailable("the leader cannot reach this frontend").into());
            }
        };
        Ok(Response::new(lend(
            meta,
            request.holder,
            locks,
            TurnGranted {},
        )))
    }

    async fn hold_label(
        &self,
        request: Request<LabelRequest>,
    ) -> Result<Response<Self::HoldLabelStream>, Status> {
        let (meta, request) = (self.0.clone(), request.into_inner());
        let taken = meta.labels.take(&request).await;
        let user = taken.as_ref().err().map(|user| user.0);
        let held = taken.unwrap_or_default();
        Ok(Response::new(lend(
            meta,
            request.holder,
            held,
            LabelAnswer { user },
        )))
    }

    async fn locate(&self, _: Request<LocateRequest>) -> Result<Response<LocateReply>, Status> {
        self.0.linearize().await?;
        let members = self.0.members().into_iter();
        let frontends = members.map(|member| member.address).collect();
        Ok(Response::new(LocateReply { frontends }))
    }
}

/// Sends `answer`, and keeps `held` while the stream is open and the holder is up.
fn lend<T: Send + 'static>(meta: Arc<Meta>, holder: NodeId, held: Held, answer: T) -> Open<T> {
    // In a task, because the stream is not polled while a frozen holder's connection is full.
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
