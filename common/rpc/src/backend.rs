//! Both ends of the backend's gRPC service.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use freshet_api::backend::{
    Audit, Backend, Batches, Census, Check, Compaction, Count, Digest, Lack, Link, Parcel,
    PreparedShare, Report, Scan, StagePart, Weighing, Weight, Write,
};
use freshet_proto as proto;
use freshet_types::{BackendId, Error, Result, TabletId, Tso, WriteId, bail};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use proto::backend_client::BackendClient;
use proto::install_request::{Header as InstallHeader, Part as InstallPart};
use tonic::{Request, Response, Status, Streaming};

use crate::backend_messages::{
    decode_census, decode_check, decode_count, decode_header, decode_part, decode_scan,
    encode_census, encode_check, encode_count, encode_header, encode_part, encode_scan,
};
use crate::encoding::{
    decode_batch, decode_writes, encode_batch, encode_writes, error_from, required,
};
use crate::maintenance_messages::{
    decode_compaction, decode_weighing, decode_weight, encode_compaction, encode_weighing,
    encode_weight,
};
use crate::replica_messages::{
    decode_audit, decode_digest, decode_fetch, decode_report, decode_shares, encode_audit,
    encode_digest, encode_fetch, encode_report, encode_shares,
};
use crate::{Channel, Credentials};

/// A backend that lost its disk comes back under a new id, perhaps at the same address. It must
/// not be counted as holding what is sent to the old one, so each call names the one it is for.
const BACKEND_HEADER: &str = "freshet-backend";

/// A backend in another process.
#[derive(Clone)]
pub struct RemoteBackend {
    link: Arc<Link>,
    client: BackendClient<Channel>,
}

impl RemoteBackend {
    pub fn new(id: BackendId, address: &str, credentials: &Credentials) -> Result<Self> {
        let client = BackendClient::new(credentials.channel(address)?);
        Ok(Self {
            link: Arc::new(Link::new(id, address)),
            client: client.max_decoding_message_size(crate::MESSAGE_BYTES_MAX),
        })
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let id = self.link.id().0.into();
        request.metadata_mut().insert(BACKEND_HEADER, id);
        request
    }

    fn reply<T>(&self, reply: Result<Response<T>, Status>) -> Result<T> {
        reply
            .map(Response::into_inner)
            .map_err(|status| self.error(&status))
    }

    fn error(&self, status: &Status) -> Error {
        error_from(&self.link.to_string(), status)
    }
}

#[async_trait]
impl Backend for RemoteBackend {
    fn link(&self) -> &Link {
        &self.link
    }

    async fn stage(&self, write: Write, parts: BoxStream<'static, StagePart>) -> Result<()> {
        let messages = stream::iter([encode_header(&write)]).chain(parts.map(encode_part));
        let messages = self.request(Requests(messages.boxed()));
        self.reply(self.client.clone().stage(messages).await)
            .map(drop)
    }

    async fn abort(&self, writes: Vec<WriteId>) -> Result<()> {
        let request = self.request(proto::Writes {
            ids: encode_writes(&writes),
        });
        self.reply(self.client.clone().abort(request).await)
            .map(drop)
    }

    async fn scan(&self, scan: Scan) -> Result<Batches> {
        let request = self.request(encode_scan(&scan));
        let messages = self.reply(self.client.clone().scan(request).await)?;
        let this = self.clone();
        let decode = move |message: Result<_, Status>| {
            decode_batch(message.map_err(|status| this.error(&status))?)
        };
        Ok(messages.map(decode).boxed())
    }

    async fn estimate(&self, scans: Vec<Scan>) -> Result<Vec<u64>> {
        let scans = scans.iter().map(encode_scan).collect();
        let request = self.request(proto::EstimateRequest { scans });
        let reply = self.reply(self.client.clone().estimate(request).await)?;
        Ok(reply.rows)
    }

    async fn check(&self, check: Check) -> Result<bool> {
        let request = self.request(encode_check(&check));
        let reply = self.reply(self.client.clone().check(request).await)?;
        Ok(reply.holds)
    }

    async fn count(&self, count: Count) -> Result<Census> {
        let request = self.request(encode_count(count));
        let reply = self.reply(self.client.clone().count(request).await);
        reply.map(decode_census)
    }

    async fn flush(&self) -> Result<()> {
        let request = self.request(proto::FlushRequest {});
        self.reply(self.client.clone().flush(request).await)
            .map(drop)
    }

    async fn fetch(&self, tablet: TabletId, lack: Lack) -> Result<Parcel> {
        let request = self.request(encode_fetch(tablet, &lack));
        let chunks = self.reply(self.client.clone().fetch(request).await)?;
        let this = self.clone();
        let chunks = chunks.map_err(move |status| this.error(&status));
        Ok(chunks.map_ok(|chunk| chunk.bytes).boxed())
    }

    async fn install(&self, tablet: TabletId, since: Tso, parcel: Parcel) -> Result<()> {
        let header = InstallPart::Header(InstallHeader {
            tablet: tablet.0,
            since: since.0,
        });
        // A parcel that fails is cut short, which the backend refuses.
        let chunks = parcel.scan((), |(), chunk| ready(chunk.ok().map(InstallPart::Chunk)));
        let parts = stream::iter([header]).chain(chunks);
        let messages = parts.map(|part| proto::InstallRequest { part: Some(part) });
        let messages = self.request(Requests(messages.boxed()));
        self.reply(self.client.clone().install(messages).await)
            .map(drop)
    }

    async fn carry(&self, shares: Vec<PreparedShare>) -> Result<Vec<PreparedShare>> {
        let request = self.request(encode_shares(shares));
        let reply = self.reply(self.client.clone().carry(request).await);
        reply.map(decode_shares)
    }

    async fn report(&self, tablets: Vec<TabletId>) -> Result<Report> {
        let tablets = tablets.iter().map(|tablet| tablet.0).collect();
        let request = self.request(proto::ReportRequest { tablets });
        let reply = self.reply(self.client.clone().report(request).await);
        reply.map(decode_report)
    }

    async fn audit(&self, audit: Audit) -> Result<Digest> {
        let request = self.request(encode_audit(&audit));
        let reply = self.reply(self.client.clone().audit(request).await);
        reply.map(decode_digest)
    }

    async fn weigh(&self, weighing: Weighing) -> Result<Weight> {
        let request = self.request(encode_weighing(weighing));
        let reply = self.reply(self.client.clone().weigh(request).await);
        reply.map(decode_weight)
    }

    async fn compact(&self, compaction: Compaction) -> Result<()> {
        let request = self.request(encode_compaction(compaction));
        self.reply(self.client.clone().compact(request).await)
            .map(drop)
    }
}

/// Hides the boxed stream's lifetime, with which rustc cannot prove that the call is `Send`.
struct Requests<T>(BoxStream<'static, T>);

impl<T> Stream for Requests<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

pub(crate) struct Service(pub Arc<dyn Backend>);

impl Service {
    fn accept<T>(&self, request: Request<T>) -> Result<T> {
        let named = request.metadata().get(BACKEND_HEADER);
        let named = named.and_then(|id| id.to_str().ok()?.parse().ok());
        if BackendId(required(named)?) != self.0.link().id() {
            bail!(Unavailable, "another backend now has its address");
        }
        Ok(request.into_inner())
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[async_trait]
impl proto::backend_server::Backend for Service {
    type ScanStream = BoxStream<'static, Result<proto::Batch, Status>>;
    type FetchStream = BoxStream<'static, Result<proto::Chunk, Status>>;

    async fn stage(&self, request: Request<Streaming<proto::StageRequest>>) -> Reply<proto::Done> {
        let mut messages = self.accept(request)?;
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
            .abort(decode_writes(self.accept(request)?.ids))
            .await?;
        Ok(Response::new(proto::Done {}))
    }

    async fn scan(&self, request: Request<proto::ScanRequest>) -> Reply<Self::ScanStream> {
        let batches = self.0.scan(decode_scan(self.accept(request)?)?).await?;
        let messages = batches.map_ok(|batch| encode_batch(&batch)).err_into();
        Ok(Response::new(messages.boxed()))
    }

    async fn estimate(
        &self,
        request: Request<proto::EstimateRequest>,
    ) -> Reply<proto::EstimateReply> {
        let scans = self.accept(request)?.scans.into_iter().map(decode_scan);
        let rows = self.0.estimate(scans.collect::<Result<_>>()?).await?;
        Ok(Response::new(proto::EstimateReply { rows }))
    }

    async fn check(&self, request: Request<proto::CheckRequest>) -> Reply<proto::CheckReply> {
        let holds = self.0.check(decode_check(self.accept(request)?)?).await?;
        Ok(Response::new(proto::CheckReply { holds }))
    }

    async fn count(&self, request: Request<proto::CountRequest>) -> Reply<proto::CountReply> {
        let census = self.0.count(decode_count(self.accept(request)?)).await?;
        Ok(Response::new(encode_census(census)))
    }

    async fn flush(&self, request: Request<proto::FlushRequest>) -> Reply<proto::Done> {
        self.accept(request)?;
        self.0.flush().await?;
        Ok(Response::new(proto::Done {}))
    }

    async fn fetch(&self, request: Request<proto::FetchRequest>) -> Reply<Self::FetchStream> {
        let (tablet, lack) = decode_fetch(self.accept(request)?)?;
        let parcel = self.0.fetch(tablet, lack).await?;
        let chunks = parcel.map_ok(|bytes| proto::Chunk { bytes }).err_into();
        Ok(Response::new(chunks.boxed()))
    }

    async fn install(
        &self,
        request: Request<Streaming<proto::InstallRequest>>,
    ) -> Reply<proto::Done> {
        let mut messages = self.accept(request)?;
        let header = match required(messages.message().await?)?.part {
            Some(InstallPart::Header(header)) => Some(header),
            _ => None,
        };
        let header = required(header)?;
        let parcel = messages.map(|message| match message.map(|message| message.part) {
            Ok(Some(InstallPart::Chunk(chunk))) => Ok(chunk),
            Ok(_) => required(None),
            Err(status) => Err(error_from("the frontend", &status)),
        });
        let (tablet, since) = (TabletId(header.tablet), Tso(header.since));
        self.0.install(tablet, since, parcel.boxed()).await?;
        Ok(Response::new(proto::Done {}))
    }

    async fn carry(&self, request: Request<proto::PreparedShares>) -> Reply<proto::PreparedShares> {
        let held = self.0.carry(decode_shares(self.accept(request)?)).await?;
        Ok(Response::new(encode_shares(held)))
    }

    async fn report(&self, request: Request<proto::ReportRequest>) -> Reply<proto::ReportReply> {
        let tablets = self.accept(request)?.tablets.into_iter().map(TabletId);
        let report = self.0.report(tablets.collect()).await?;
        Ok(Response::new(encode_report(report)))
    }

    async fn audit(&self, request: Request<proto::AuditRequest>) -> Reply<proto::Digest> {
        let digest = self.0.audit(decode_audit(self.accept(request)?)?).await?;
        Ok(Response::new(encode_digest(digest)))
    }

    async fn weigh(&self, request: Request<proto::WeighRequest>) -> Reply<proto::Weight> {
        let weight = self.0.weigh(decode_weighing(self.accept(request)?)).await?;
        Ok(Response::new(encode_weight(weight)))
    }

    async fn compact(&self, request: Request<proto::CompactRequest>) -> Reply<proto::Done> {
        let compaction = decode_compaction(self.accept(request)?);
        self.0.compact(compaction).await?;
        Ok(Response::new(proto::Done {}))
    }
}
