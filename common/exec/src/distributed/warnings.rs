//! Brings the warnings of a query's stages to its frontend.
//!
//! A backend keeps each task's list, and the frontend asks for the lists once it has all its rows.
//! The warnings cannot be sent at the end of a stream of rows, since a stream is dropped unfinished
//! when a LIMIT is met.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use datafusion::execution::SessionState;
use freshet_functions::QueryWarnings;
use freshet_rpc::{decode, encode};
use freshet_types::{Error, Result};
use futures::future::join_all;
use http_body_util::{BodyExt, Full};
use tokio::time::timeout;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::server::NamedService;
use tower::{Service, ServiceExt};

use super::WorkerConnections;
use super::peers::url_of;

/// How long to wait for a backend's warnings. A slower backend's warnings are left out, since the
/// query's rows are correct without them.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The most lists that a backend keeps. The oldest are dropped first. Lists pile up only when
/// queries are cut short and never ask for them.
const HELD_MAX: usize = 4096;
const STATEMENT_HEADER: &str = "freshet-statement";

/// Collects a statement's warnings from its workers, on the frontend.
pub struct RemoteWarnings {
    pub(super) into: QueryWarnings,
    pub(super) peers: WorkerConnections,
    pub(super) addresses: Vec<String>,
}

impl RemoteWarnings {
    pub async fn gather(self) {
        let requests = self.addresses.iter();
        let requests = requests.map(|address| timeout(ANSWER_TIMEOUT, self.ask(address)));
        for (count, listed) in join_all(requests).await.into_iter().flatten().flatten() {
            self.into.merge(count, listed);
        }
    }

    async fn ask(&self, address: &str) -> Result<(u64, Vec<Error>)> {
        let request = Request::post(format!("/{}/Take", HeldWarnings::NAME))
            .header(STATEMENT_HEADER, self.into.id().unwrap_or_default())
            .body(Body::empty())
            .map_err(Error::internal)?;
        let reply = self
            .peers
            .channel(&url_of(address)?)?
            .oneshot(request)
            .await;
        let reply = reply.map_err(|cause| Error::io(address, cause))?;
        let body = reply.into_body().collect().await;
        decode(&body.map_err(|cause| Error::io(address, cause))?.to_bytes())
    }
}

/// Keeps the warnings of a backend's tasks, and serves them on its RPC port.
#[derive(Clone, Default)]
pub struct HeldWarnings(Arc<Mutex<VecDeque<QueryWarnings>>>);

impl HeldWarnings {
    pub fn hold(&self, task: &SessionState) {
        let Some(warnings) = QueryWarnings::of(task.config_options()) else {
            return;
        };
        let mut held = self.lists();
        held.retain(|list| !list.is_final() || list.count() > 0);
        if held.len() == HELD_MAX {
            held.pop_front();
        }
        held.push_back(warnings.clone());
    }

    fn take(&self, statement: Option<u64>) -> QueryWarnings {
        let all = QueryWarnings::default();
        self.lists().retain(|list| {
            let is_wanted = list.id() == statement;
            if is_wanted {
                all.merge(list.count(), list.listed());
            }
            !is_wanted
        });
        all
    }

    fn lists(&self) -> MutexGuard<'_, VecDeque<QueryWarnings>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl NamedService for HeldWarnings {
    const NAME: &str = "freshet.StageWarnings";
}

impl Service<Request<Body>> for HeldWarnings {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let statement = request.headers().get(STATEMENT_HEADER);
        let all = self.take(statement.and_then(|id| id.to_str().ok()?.parse().ok()));
        let message = encode(&(all.count(), all.listed()));
        ready(Ok(Response::new(Body::new(Full::new(message)))))
    }
}
