//! Both ends of the backend's gRPC service.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use freshet_proto as proto;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use proto::backend_client::BackendClient;
use tonic::{Request, Response, Status, Streaming};

use super::backend_messages::{
    decode_check, decode_header, decode_part, decode_scan, encode_check, encode_header,
    encode_part, encode_scan,
};
use super::encoding::{
    decode_batch, decode_writes, encode_batch, encode_writes, error_from, required,
};
use super::{Channel, Credentials};
use crate::backend::{Backend, Batches, Check, Scan, StagePart, Write};
use crate::{Error, Result, WriteId};

/// A backend in another process.
#[derive(Clone)]
pub struct RemoteBackend {
    name: Arc<str>,
    client: BackendClient<Channel>,
}

impl RemoteBackend {
    pub fn new(address: &str, credentials: &Credentials) -> Result<Self> {
        let client = BackendClient::new(credentials.channel(address)?);
        Ok(Self {
            name: format!("backend {address}").into(),
            client: client.max_decoding_message_size(super::MESSAGE_BYTES_MAX),
        })
    }

    fn reply<T>(&self, reply: Result<Response<T>, Status>) -> Result<T> {
        reply
            .map(Response::into_inner)
            .map_err(|status| self.error(&status))
    }

    fn error(&self, status: &Status) -> Error {
        error_from(&self.name, status)
    }
}

#[async_trait]
impl Backend for RemoteBackend {
    async fn stage(&self, write: Write, parts: BoxStream<'static, StagePart>) -> Result<()> {
        let messages = stream::iter([encode_header(&write)]).chain(parts.map(encode_part));
        let messages = StageRequests(messages.boxed());
        self.reply(self.client.clone().stage(messages).await)
            .map(drop)
    }

    async fn abort(&self, writes: Vec<WriteId>) -> Result<()> {
        let request = proto::Writes {
            ids: encode_writes(&writes),
        };
        self.reply(self.client.clone().abort(request).await)
            .map(drop)
    }

    async fn scan(&self, scan: Scan) -> Result<Batches> {
        let messages = self.reply(self.client.clone().scan(encode_scan(&scan)).await)?;
        let this = self.clone();
        let decode = move |message: Result<_, Status>| {
            decode_batch(message.map_err(|status| this.error(&status))?)
        };
        Ok(messages.map(decode).boxed())
    }

    async fn check(&self, check: Check) -> Result<bool> {
        let reply = self.reply(self.client.clone().check(encode_check(&check)).await)?;
        Ok(reply.holds)
    }

    async fn flush(&self) -> Result<()> {
        self.reply(self.client.clone().flush(proto::FlushRequest {}).await)
            .map(drop)
    }
}

/// Hides the boxed stream's lifetime, with which rustc cannot prove that the call is `Send`.
struct StageRequests(BoxStream<'static, proto::StageRequest>);

impl Stream for StageRequests {
    type Item = proto::StageRequest;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

pub(super) struct Service(pub Arc<dyn Backend>);

type Reply<T> = Result<Response<T>, Status>;

#[async_trait]
impl proto::backend_server::Backend for Service {
    type ScanStream = BoxStream<'static, Result<proto::Batch, Status>>;

    async fn stage(&self, request: Request<Streaming<proto::StageRequest>>) -> Reply<proto::Done> {
        let mut messages = request.into_inner();
        let write = decode_header(required(messages.message().await?)?)?;
        // Ending the parts before their seal makes the backend discard the write and fail the call.
        let parts = messages.scan((), |(), message| {
            let part = message
                .map_err(|status| error_from("the writer", &status))
                .and_then(decode_part);
            ready(
                part.inspect_err(|error| tracing::warn!("a write was cut short: {error}"))
                    .ok(),
            )
        });
        self.0.stage(write, parts.boxed()).await?;
        Ok(Response::new(proto::Done {}))
    }

    async fn abort(&self, request: Request<proto::Writes>) -> Reply<proto::Done> {
        self.0
            .abort(decode_writes(request.into_inner().ids))
            .await?;
        Ok(Response::new(proto::Done {}))
    }

    async fn scan(&self, request: Request<proto::ScanRequest>) -> Reply<Self::ScanStream> {
        let batches = self.0.scan(decode_scan(request.into_inner())?).await?;
        let messages = batches.map_ok(|batch| encode_batch(&batch)).err_into();
        Ok(Response::new(messages.boxed()))
    }

    async fn check(&self, request: Request<proto::CheckRequest>) -> Reply<proto::CheckReply> {
        let holds = self.0.check(decode_check(request.into_inner())?).await?;
        Ok(Response::new(proto::CheckReply { holds }))
    }

    async fn flush(&self, _: Request<proto::FlushRequest>) -> Reply<proto::Done> {
        self.0.flush().await?;
        Ok(Response::new(proto::Done {}))
    }
}
