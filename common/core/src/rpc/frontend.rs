//! Both ends of the frontend's gRPC service.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use freshet_proto as proto;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use proto::frontend_client::FrontendClient;
use tonic::{Code, Request, Response, Status};

use super::encoding::{decode_schema, decode_writes, encode_schema, encode_writes, error_from};
use super::failover::{Failover, Target};
use super::{Channel, Credentials};
use crate::frontend::{
    BackendAddress, Feed, FeedBatch, FeedEntry, Frontend, Heartbeat, HeartbeatReply, Registration,
    TabletCommit,
};
use crate::{BackendId, ClusterId, Result, TabletId, Tso, bail, error};

/// The frontends of a cluster. Calls go to one that is in touch with the leader. When it is given
/// up, its open calls and its feed fail as unavailable.
pub struct RemoteFrontend {
    failover: Failover,
    credentials: Credentials,
    /// After that, a refusal only means that a stranger has taken a frontend's address.
    was_accepted: AtomicBool,
}

impl RemoteFrontend {
    pub fn new(addresses: &[String], credentials: &Credentials) -> Result<Self> {
        Ok(Self {
            failover: Failover::start(addresses, credentials)?,
            credentials: credentials.clone(),
            was_accepted: AtomicBool::new(false),
        })
    }

    async fn call<T, F>(&self, send: impl FnOnce(FrontendClient<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (Target { address, channel }, given_up) = self.failover.choice();
        let client = FrontendClient::new(channel);
        let reply = tokio::select! {
            reply = send(client.max_decoding_message_size(super::MESSAGE_BYTES_MAX)) => reply,
            () = given_up => bail!(Unavailable, "frontend {address} does not answer"),
        };
        match reply {
            Ok(reply) => {
                self.was_accepted.store(true, Ordering::Relaxed);
                Ok(reply.into_inner())
            }
            Err(status)
                if status.code() == Code::Unauthenticated
                    && self.was_accepted.load(Ordering::Relaxed) =>
            {
                bail!(Unavailable, "frontend {address}: {}", status.message())
            }
            Err(status) => Err(error_from(&format!("frontend {address}"), &status)),
        }
    }
}

#[async_trait]
impl Frontend for RemoteFrontend {
    async fn register(&self, registration: Registration) -> Result<ClusterId> {
        let request = proto::RegisterRequest {
            backend: registration.backend.0,
            cluster: registration.cluster.map(|cluster| cluster.0),
            host: registration.address.host,
            rpc_port: registration.address.rpc_port.into(),
            http_port: registration.address.http_port.into(),
        };
        let reply = self.call(|mut client| async move { client.register(request).await });
        let cluster = ClusterId(reply.await?.cluster);
        self.credentials.join(cluster)?;
        Ok(cluster)
    }

    async fn follow(&self, backend: BackendId, after: Tso) -> Result<Feed> {
        let request = proto::FollowRequest {
            backend: backend.0,
            after: after.0,
        };
        let (_, given_up) = self.failover.choice();
        let messages = self.call(|mut client| async move { client.follow(request).await });
        let decode = |message: Result<_, Status>| {
            decode_feed(message.map_err(|status| error_from("the frontend", &status))?)
        };
        Ok(messages.await?.map(decode).take_until(given_up).boxed())
    }

    async fn heartbeat(&self, heartbeat: Heartbeat) -> Result<HeartbeatReply> {
        let request = proto::HeartbeatRequest {
            backend: heartbeat.backend.0,
            durable_through: heartbeat.durable_through.0,
        };
        let reply = self.call(|mut client| async move { client.heartbeat(request).await });
        Ok(HeartbeatReply {
            oldest_snapshot: Tso(reply.await?.oldest_snapshot),
        })
    }
}

pub(super) struct Service(pub Arc<dyn Frontend>);

#[async_trait]
impl proto::frontend_server::Frontend for Service {
    type FollowStream = BoxStream<'static, Result<proto::FeedBatch, Status>>;

    async fn register(
        &self,
        request: Request<proto::RegisterRequest>,
    ) -> Result<Response<proto::RegisterReply>, Status> {
        let request = request.into_inner();
        let port = |port| u16::try_from(port).map_err(|_| error!(Invalid, "{port} is not a port"));
        let registration = Registration {
            backend: BackendId(request.backend),
            cluster: request.cluster.map(ClusterId),
            address: BackendAddress {
                host: request.host,
                rpc_port: port(request.rpc_port)?,
                http_port: port(request.http_port)?,
            },
        };
        let cluster = self.0.register(registration).await?.0;
        Ok(Response::new(proto::RegisterReply { cluster }))
    }

    async fn follow(
        &self,
        request: Request<proto::FollowRequest>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let proto::FollowRequest { backend, after } = request.into_inner();
        let feed = self.0.follow(BackendId(backend), Tso(after)).await?;
        Ok(Response::new(feed.map_ok(encode_feed).err_into().boxed()))
    }

    async fn heartbeat(
        &self,
        request: Request<proto::HeartbeatRequest>,
    ) -> Result<Response<proto::HeartbeatReply>, Status> {
        let request = request.into_inner();
        let heartbeat = Heartbeat {
            backend: BackendId(request.backend),
            durable_through: Tso(request.durable_through),
        };
        let oldest_snapshot = self.0.heartbeat(heartbeat).await?.oldest_snapshot.0;
        Ok(Response::new(proto::HeartbeatReply { oldest_snapshot }))
    }
}

fn encode_feed(batch: FeedBatch) -> proto::FeedBatch {
    let commit = |commit: &TabletCommit| proto::TabletCommit {
        tablet: commit.tablet.0,
        previous: commit.previous.0,
        schema: commit.schema.as_deref().map(encode_schema),
        writes: encode_writes(&commit.writes),
    };
    let entry = |entry: &FeedEntry| proto::FeedEntry {
        tso: entry.tso.0,
        commits: entry.commits.iter().map(commit).collect(),
        dropped: entry.dropped.iter().map(|tablet| tablet.0).collect(),
    };
    proto::FeedBatch {
        entries: batch.entries.iter().map(entry).collect(),
        through: batch.through.0,
    }
}

fn decode_feed(message: proto::FeedBatch) -> Result<FeedBatch> {
    let commit = |commit: proto::TabletCommit| {
        Ok(TabletCommit {
            tablet: TabletId(commit.tablet),
            previous: Tso(commit.previous),
            schema: commit.schema.as_deref().map(decode_schema).transpose()?,
            writes: decode_writes(commit.writes),
        })
    };
    let entry = |entry: proto::FeedEntry| {
        Ok(FeedEntry {
            tso: Tso(entry.tso),
            commits: entry
                .commits
                .into_iter()
                .map(commit)
                .collect::<Result<_>>()?,
            dropped: entry.dropped.into_iter().map(TabletId).collect(),
        })
    };
    Ok(FeedBatch {
        entries: message
            .entries
            .into_iter()
            .map(entry)
            .collect::<Result<_>>()?,
        through: Tso(message.through),
    })
}
