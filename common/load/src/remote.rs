//! Both ends of the [`Loader`] over gRPC. A call whose frontend fails is sent again to the next.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use freshet_proto::LoadMessage;
use freshet_proto::loads_client::LoadsClient;
use freshet_proto::loads_server::{Loads, LoadsServer};
use freshet_rpc::{MESSAGE_BYTES_MAX, RemoteFrontend, RpcChannel, decode, encode};
use freshet_types::{ErrorKind, Result, WriteId, error};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    HttpCaller, LoadFailure, LoadGuard, LoadPlan, LoadRequest, Loader, RequiredAccess, StagedLoad,
    TwoPhaseDecision,
};

/// How long a call is retried. This is long enough to find another frontend, even during an
/// election.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
enum LoaderCall {
    Authorize(HttpCaller, RequiredAccess),
    Finish(StagedLoad),
    Decide(HttpCaller, TwoPhaseDecision),
}

pub struct RemoteLoader(pub Arc<RemoteFrontend>);

impl RemoteLoader {
    /// Sends a request, and retries while no frontend is available. Also returns whether an attempt
    /// failed in a way that may still have taken effect.
    async fn send_with_retries<T, F>(
        &self,
        send: impl Fn(LoadsClient<RpcChannel>) -> F,
    ) -> (Result<T>, bool)
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (deadline, mut is_in_doubt) = (Instant::now() + RETRY_TIMEOUT, false);
        let client =
            |channel| LoadsClient::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX);
        loop {
            match self.0.call_on(|channel| send(client(channel))).await {
                Err(error) if error.kind == ErrorKind::Unavailable => {
                    is_in_doubt = true;
                    if Instant::now() >= deadline {
                        return (Err(error), is_in_doubt);
                    }
                }
                outcome => return (outcome, is_in_doubt),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn call<T: DeserializeOwned>(&self, call: LoaderCall) -> Result<T, LoadFailure> {
        let request = message(&call);
        let send = |mut client: LoadsClient<RpcChannel>| {
            let request = request.clone();
            async move { client.call(request).await }
        };
        let (reply, is_in_doubt) = self.send_with_retries(send).await;
        let reply = reply
            .map_err(LoadFailure::from)
            .and_then(|reply| decode(&reply.body)?);
        let may_have_committed = is_in_doubt && !matches!(call, LoaderCall::Authorize(..));
        reply.map_err(|refusal| match refusal.error {
            cause if may_have_committed && cause.kind == ErrorKind::Unavailable => error!(
                OutcomeUnknown,
                "The outcome of the commit is unknown, so check before repeating it: {cause}"
            )
            .into(),
            _ => refusal,
        })
    }
}

#[async_trait]
impl Loader for RemoteLoader {
    async fn authorize(&self, caller: &HttpCaller, need: &RequiredAccess) -> Result<()> {
        let reply = self.call(LoaderCall::Authorize(caller.clone(), need.clone()));
        reply.await.map_err(|refusal| refusal.error)
    }

    async fn begin(&self, request: &LoadRequest) -> Result<(LoadPlan, LoadGuard), LoadFailure> {
        let send = |mut client: LoadsClient<RpcChannel>| async move {
            let mut open = client.begin(message(request)).await?.into_inner();
            let first = open.message().await?;
            let first = first.ok_or_else(|| Status::unavailable("it sent no plan"))?;
            Ok(Response::new((first.body, open)))
        };
        let (plan, mut open): (Bytes, Streaming<LoadMessage>) =
            self.send_with_retries(send).await.0?;
        let plan: Result<LoadPlan, LoadFailure> = decode(&plan)?;
        let execution = request.execution();
        let watching = tokio::spawn(async move {
            while let Ok(Some(stop)) = open.message().await {
                execution.stop(decode(&stop.body).unwrap_or_else(|malformed| malformed));
            }
        });
        let guard = AbortOnDropHandle::new(watching);
        Ok((plan?, Box::new(guard)))
    }

    async fn finish(&self, load: &StagedLoad) -> Result<(), LoadFailure> {
        self.call(LoaderCall::Finish(load.clone())).await
    }

    async fn decide(&self, caller: &HttpCaller, decision: &TwoPhaseDecision) -> Result<WriteId> {
        let reply = self.call(LoaderCall::Decide(caller.clone(), decision.clone()));
        reply.await.map_err(|refusal| refusal.error)
    }
}

/// Adds the service that backends call. The routes must be served by [`freshet_rpc::serve`], which
/// authenticates every caller.
pub fn add_loader(routes: Routes, loader: Arc<dyn Loader>) -> Routes {
    let server = LoadsServer::new(LoaderService(loader));
    routes.add_service(server.max_decoding_message_size(MESSAGE_BYTES_MAX))
}

struct LoaderService(Arc<dyn Loader>);

#[async_trait]
impl Loads for LoaderService {
    type BeginStream = BoxStream<'static, Result<LoadMessage, Status>>;

    async fn call(&self, request: Request<LoadMessage>) -> Result<Response<LoadMessage>, Status> {
        let loader = &self.0;
        Ok(Response::new(match decode(&request.into_inner().body)? {
            LoaderCall::Authorize(caller, need) => message(
                &loader
                    .authorize(&caller, &need)
                    .await
                    .map_err(LoadFailure::from),
            ),
            LoaderCall::Finish(load) => message(&loader.finish(&load).await),
            LoaderCall::Decide(caller, decision) => message(
                &loader
                    .decide(&caller, &decision)
                    .await
                    .map_err(LoadFailure::from),
            ),
        }))
    }

    async fn begin(
        &self,
        request: Request<LoadMessage>,
    ) -> Result<Response<Self::BeginStream>, Status> {
        let request: LoadRequest = decode(&request.into_inner().body)?;
        let execution = request.execution();
        let begun = self.0.begin(&request).await;
        let plan = message(&begun.as_ref().map(|(plan, _)| plan));
        let guard = begun.map(|(_, guard)| guard);
        let stopping = execution.clone();
        let stop = stream::once(async move { Ok(message(&stopping.stopped().await)) });
        let holding = stream::once(async move {
            let _held = (guard, execution);
            std::future::pending().await
        });
        Ok(Response::new(
            stream::iter([Ok(plan)]).chain(stop).chain(holding).boxed(),
        ))
    }
}

fn message(body: &impl Serialize) -> LoadMessage {
    LoadMessage { body: encode(body) }
}
