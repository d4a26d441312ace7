//! The services through which a backend runs stages.

use std::future::ready;
use std::num::NonZero;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};
use freshet_api::frontend::Frontend;
use freshet_client::write::DelegationContext;
use freshet_env::execution::Execution;
use freshet_functions::{
    QueryWarnings, StatementClock, aggregate_functions, scalar_functions, window_functions,
};
use freshet_proto::stages_server::{Stages, StagesServer};
use freshet_proto::{ExchangePart, ExchangeRequest, MemoryReply, MemoryRequest};
use freshet_rpc::MESSAGE_BYTES_MAX;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::codec::PlanCodec;
use super::warnings::HeldWarnings;
use super::{WorkerConnections, exchange};
use crate::QueryRuntime;

/// The frontend sends these headers with each plan.
pub(super) const EXECUTION_HEADER: &str = "freshet-execution";
pub(super) const BATCH_SIZE_HEADER: &str = "freshet-batch-size";

/// Adds the services that run stages. The routes must be served by [`freshet_rpc::serve`], which
/// authenticates every caller. This backend must be attached to the connections in `peers`.
pub fn add_worker(
    routes: Routes,
    frontend: Arc<dyn Frontend>,
    peers: WorkerConnections,
    runtime: QueryRuntime,
) -> Routes {
    let held = HeldWarnings::default();
    let routes = routes.add_service(held.clone());
    let start = move |query| {
        let session = session(query, frontend.clone(), peers.clone(), &runtime);
        ready(session.inspect(|session| held.hold(session)))
    };
    let worker = Worker::from_session_builder(start);
    let stages = StagesServer::new(StageService(worker.clone()));
    routes
        .add_service(stages.max_decoding_message_size(MESSAGE_BYTES_MAX))
        .add_service(worker.into_worker_server())
}

fn session(
    query: WorkerQueryContext,
    frontend: Arc<dyn Frontend>,
    peers: WorkerConnections,
    runtime: &QueryRuntime,
) -> Result<SessionState> {
    let delegation = DelegationContext {
        frontend,
        connections: peers.backends.clone(),
    };
    let number = |name| query.headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
    // A frontend that sends no execution id is too old to tell a broken stream from a short one.
    // When it is refused, it runs the query itself.
    let Some(execution) = number(EXECUTION_HEADER).map(Execution::join) else {
        return exec_err!(
            "this backend takes no stages from a frontend that has not been upgraded"
        );
    };
    let mut builder = query
        .builder
        .with_runtime_env(runtime.environment_for(&execution));
    let mut config = builder.config().take().unwrap_or_default();
    crate::configure(&mut config);
    if let Some(rows) = number(BATCH_SIZE_HEADER).and_then(NonZero::new) {
        config = config.with_batch_size(crate::batch_size(rows.get() as usize));
    }
    Ok(builder
        .with_config(config.with_extension(Arc::new(execution)))
        .with_scalar_functions(scalar_functions())
        .with_aggregate_functions(
            [aggregate_functions(), vec![freshet_functions::exact_sum()]].concat(),
        )
        .with_window_functions(window_functions())
        .with_distributed_option_extension_from_headers::<StatementClock>(&query.headers)?
        .with_distributed_option_extension_from_headers::<QueryWarnings>(&query.headers)?
        .with_distributed_channel_resolver(peers)
        .with_distributed_user_codec(PlanCodec::Worker(delegation))
        .build())
}

struct StageService(Worker);

#[async_trait]
impl Stages for StageService {
    type ExchangeStream = BoxStream<'static, Result<ExchangePart, Status>>;

    async fn exchange(
        &self,
        request: Request<ExchangeRequest>,
    ) -> Result<Response<Self::ExchangeStream>, Status> {
        let parts = exchange::send(self.0.clone(), request.into_inner()).await?;
        Ok(Response::new(parts.err_into().boxed()))
    }

    async fn memory(&self, _: Request<MemoryRequest>) -> Result<Response<MemoryReply>, Status> {
        let held = Execution::all()
            .into_iter()
            .map(|it| (it.id(), it.bytes() as u64));
        let bytes = held.filter(|(_, bytes)| *bytes > 0).collect();
        Ok(Response::new(MemoryReply { bytes }))
    }
}
