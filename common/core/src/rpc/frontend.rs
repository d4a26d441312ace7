//! Both ends of the frontend's gRPC service.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use freshet_proto as proto;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use proto::frontend_client::FrontendClient;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::encoding::{decode_schema, decode_writes, encode_schema, encode_writes, error_from};
use crate::frontend::{
    BackendAddress, Feed, FeedBatch, FeedEntry, Frontend, Heartbeat, HeartbeatReply, Registration,
    TabletCommit,
};
use crate::{BackendId, ClusterId, ErrorKind, Result, TabletId, Tso, bail, error};

/// The frontends of a cluster. Calls go to one of them until it is unavailable, then to the next.
pub struct RemoteFrontend {
    peers: Vec<(String, FrontendClient<Channel>)>,
    current: AtomicUsize,
}

impl RemoteFrontend {
    pub fn new(addresses: &[String]) -> Result<Self> {
        if addresses.is_empty() {
            bail!(Invalid, "a backend needs the address of a frontend");
        }
        let peers = addresses.iter().map(|address| {
            let client = FrontendClient::new(super::channel(address)?);
            let client = client.max_decoding_message_size(super::MESSAGE_BYTES_MAX);
            Ok((format!("frontend {address}"), client))
        });
        Ok(Self {
            peers: peers.collect::<Result<_>>()?,
            current: AtomicUsize::new(0),
        })
    }

    async fn call<T, F>(&self, send: impl FnOnce(FrontendClient<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let current = self.current.load(Ordering::Relaxed);
        let (name, client) = &self.peers[current];
        let reply = send(client.clone()).await;
        reply.map(Response::into_inner).map_err(|status| {
            let error = error_from(name, &status);
            if error.kind == ErrorKind::Unavailable {
                self.current
                    .store((current + 1) % self.peers.len(), Ordering::Relaxed);
            }
            error
        })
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
        Ok(ClusterId(reply.await?.cluster))
    }

    async fn follow(&self, backend: BackendId, after: Tso) -> Result<Feed> {
        let request = proto::FollowRequest {
            backend: backend.0,
            after: after.0,
        };
        let messages = self.call(|mut client| async move { client.follow(request).await });
        let decode = |message: Result<_, Status>| {
            decode_feed(message.map_err(|status| error_from("the frontend", &status))?)
        };
        Ok(messages.await?.map(decode).boxed())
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
