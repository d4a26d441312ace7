//! The service through which a backend runs stages.

use std::future::ready;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};
use freshet_common::frontend::Frontend;
use freshet_common::write::Site;
use freshet_functions::{Clock, Warnings, aggregate_functions, scalar_functions, window_functions};
use futures::TryFutureExt;
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::service::{LayerExt, Routes};
use tower::layer::layer_fn;
use tower::{ServiceExt, service_fn};

use super::Peers;
use super::codec::Codec;
use super::panics::Watch;
use super::warnings::HeldWarnings;

/// The routes must be served by [`freshet_common::rpc::serve`], which checks every caller. The
/// backend must be attached to the connections of `peers`.
pub fn add_worker(
    routes: Routes,
    frontend: Arc<dyn Frontend>,
    peers: Peers,
    runtime: Arc<RuntimeEnv>,
) -> Routes {
    let held = HeldWarnings::default();
    let routes = routes.add_service(held.clone());
    let start = move |query| {
        let session = session(query, frontend.clone(), peers.clone());
        ready(session.inspect(|session| held.hold(session)))
    };
    let worker = Worker::from_session_builder(start).with_runtime_env(runtime);
    let server = worker.into_worker_server();
    let guarded = server.clone();
    let guarded = service_fn(move |request: Request<Body>| {
        let watch = Watch::start();
        let reply = guarded.clone().oneshot(request);
        reply.map_ok(|reply| reply.map(|body| watch.guard(body)))
    });
    routes.add_service(layer_fn(|_| guarded.clone()).named_layer(server))
}

fn session(
    query: WorkerQueryContext,
    frontend: Arc<dyn Frontend>,
    peers: Peers,
) -> Result<SessionState> {
    let site = Site {
        frontend,
        connections: peers.backends.clone(),
    };
    let mut builder = query.builder;
    crate::configure(builder.config().get_or_insert_default());
    Ok(builder
        .with_scalar_functions(scalar_functions())
        .with_aggregate_functions(aggregate_functions())
        .with_window_functions(window_functions())
        .with_distributed_option_extension_from_headers::<Clock>(&query.headers)?
        .with_distributed_option_extension_from_headers::<Warnings>(&query.headers)?
        .with_distributed_channel_resolver(peers)
        .with_distributed_user_codec(Codec::Worker(site))
        .build())
}
