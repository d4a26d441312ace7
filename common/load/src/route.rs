//! The HTTP route, from the login to the reply.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, BodyDataStream};
use axum::extract::{ConnectInfo, Path, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::put;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use freshet_common::{Error, Result, bail, error};
use futures::stream::Fuse;
use futures::{Stream, StreamExt};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::chunks::chunks;
use crate::csv::Decoder;
use crate::options::{self, Options, TIMEOUT_DEFAULT, check_label};
use crate::reply::Progress;
use crate::{Load, LoadRequest, Loader};

const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS_IN_FLIGHT_MAX: usize = 8;
/// After a failure, a client that sends nothing for this long is taken to be waiting for the reply.
const DRAIN_PAUSE_MAX: Duration = Duration::from_secs(5);
/// How long a client that failed to log in may go on sending.
const STRANGER_DRAIN_MAX: Duration = Duration::from_secs(10);

/// Serves `PUT /api/{db}/{table}/_stream_load`. The server must supply `ConnectInfo<SocketAddr>`.
pub fn router(loader: Arc<dyn Loader>) -> Router {
    Router::new()
        .route("/api/{db}/{table}/_stream_load", put(stream_load))
        .with_state(loader)
}

async fn stream_load(
    State(loader): State<Arc<dyn Loader>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path((database, table)): Path<(String, String)>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let mut upload = Upload {
        body: body.into_data_stream().fuse(),
        progress: Progress {
            label: options::label(&headers),
            ..Progress::default()
        },
        started: Instant::now(),
    };
    if let Err(error) = authenticate(&*loader, &headers, peer) {
        let reply = upload.finish(Err(error), STRANGER_DRAIN_MAX).await;
        let challenge = [(WWW_AUTHENTICATE, r#"Basic realm="freshet""#)];
        return (StatusCode::UNAUTHORIZED, challenge, reply).into_response();
    }
    // The server drops this future if the client hangs up. A task sees a commit through.
    let task = tokio::spawn(async move {
        let outcome = upload.load(&*loader, database, table, &headers).await;
        upload.finish(outcome, TIMEOUT_DEFAULT).await
    });
    task.await.unwrap_or_else(|cause| {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            Error::from(cause).message,
        )
            .into_response()
    })
}

fn authenticate(loader: &dyn Loader, headers: &HeaderMap, peer: SocketAddr) -> Result<()> {
    let credentials = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
        .and_then(|(_, encoded)| {
            String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
        });
    let Some((user, password)) = credentials.as_ref().and_then(|pair| pair.split_once(':')) else {
        bail!(
            AccessDenied,
            "a load needs HTTP Basic authentication, such as curl's `-u root:`"
        );
    };
    loader.authenticate(user, password, peer)
}

struct Upload {
    body: Fuse<BodyDataStream>,
    progress: Progress,
    started: Instant,
}

impl Upload {
    async fn load(
        &mut self,
        loader: &dyn Loader,
        database: String,
        table: String,
        headers: &HeaderMap,
    ) -> Result<()> {
        let label = self.progress.label.clone();
        check_label(&label)?;
        let options = Options::parse(headers)?;
        let mut load = loader
            .begin(LoadRequest {
                database,
                table,
                label,
                timeout: options.timeout,
            })
            .await?;
        self.progress.id = Some(load.id());
        let columns = load.columns();
        options.check_columns(&columns)?;

        let decoder = Decoder::new(columns, &options.separator);
        let chunks = chunks(&mut self.body, CHUNK_BYTES);
        let seconds = options.timeout.as_secs();
        timeout(
            options.timeout,
            write_rows(chunks, decoder, &mut *load, &mut self.progress),
        )
        .await
        .map_err(|_| {
            error!(
                LimitExceeded,
                "the load was aborted at its timeout of {seconds} s"
            )
        })??;
        load.commit().await
    }

    /// Reads the rest of the body first: closing a socket that has unread data resets it, and a
    /// client that is still sending would see only that.
    async fn finish(mut self, outcome: Result<()>, drain_max: Duration) -> Response {
        if let Err(error) = &outcome {
            tracing::debug!(label = self.progress.label, "a load failed: {error}");
            let drain = async {
                while let Ok(Some(Ok(_))) = timeout(DRAIN_PAUSE_MAX, self.body.next()).await {}
            };
            let _ = timeout(drain_max, drain).await;
        }
        self.progress.reply(&outcome, self.started.elapsed())
    }
}

/// Decodes chunks in parallel and writes their rows in order.
pub async fn write_rows(
    chunks: impl Stream<Item = Result<Bytes>>,
    decoder: Decoder,
    load: &mut dyn Load,
    progress: &mut Progress,
) -> Result<()> {
    let decoder = Arc::new(decoder);
    let decoding = chunks.enumerate().map(|(index, chunk)| {
        let decoder = decoder.clone();
        async move {
            let chunk = chunk?;
            let decode = move || (chunk.len(), decoder.decode(&chunk, index == 0));
            Ok::<_, Error>(spawn_blocking(decode).await?)
        }
    });
    let mut decoding = pin!(decoding.buffered(CHUNKS_IN_FLIGHT_MAX));
    let mut lines = 0;
    while let Some((bytes, decoded)) = decoding.next().await.transpose()? {
        progress.bytes += bytes as u64;
        let decoded = decoded.map_err(|bad| {
            progress.filtered_rows += 1;
            let field = bad
                .field
                .map(|field| format!(", column {field}"))
                .unwrap_or_default();
            error!(
                BadValue,
                "too many filtered rows: line {}{field}: {}",
                lines + bad.line,
                bad.cause
            )
        })?;
        lines += decoded.lines;
        if decoded.rows > 0 {
            load.write(decoded.columns).await?;
            progress.written_rows += decoded.rows;
        }
    }
    Ok(())
}
