//! The long-running tasks of a server process, and the order in which they stop.

use std::sync::Arc;

use anyhow::Result;
use freshet_api::backend::Backend;
use freshet_api::frontend::{BackendAddress, Frontend};
use freshet_rpc::BackendConnections;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::CancellationToken;

/// The tasks of a running server. When any of them ends, the whole process shuts down.
pub struct ServerTasks {
    /// The tasks that accept requests. They stop first, so that work in progress can finish on the
    /// backend.
    services: JoinSet<freshet_types::Result<()>>,
    backend: Option<JoinHandle<freshet_types::Result<()>>>,
    stop_backend: CancellationToken,
    /// The frontend's membership of the Raft group. It stops last, since the other tasks commit
    /// through it.
    raft_member: Option<JoinHandle<freshet_types::Result<()>>>,
    stop_raft_member: CancellationToken,
    pub shutdown: CancellationToken,
}

impl ServerTasks {
    pub fn new(shutdown: CancellationToken) -> Self {
        Self {
            services: JoinSet::new(),
            backend: None,
            stop_backend: CancellationToken::new(),
            raft_member: None,
            stop_raft_member: CancellationToken::new(),
            shutdown,
        }
    }

    pub fn spawn(
        &mut self,
        service: impl Future<Output = freshet_types::Result<()>> + Send + 'static,
    ) {
        self.services.spawn(self.shut_down_after(service));
    }

    pub fn start_raft_member(
        &mut self,
        frontend: Arc<freshet_server::FrontendNode>,
        listener: TcpListener,
        local_backend: Option<Arc<dyn Backend>>,
    ) {
        let running =
            frontend.serve_cluster(listener, local_backend, self.stop_raft_member.clone());
        self.raft_member = Some(tokio::spawn(self.shut_down_after(running)));
    }

    /// Starts the backend and waits until it is ready. Returns false if it stopped first.
    pub async fn start_backend(
        &mut self,
        backend: Arc<freshet_be::BackendNode>,
        frontend: Arc<dyn Frontend>,
        address: BackendAddress,
        connections: BackendConnections,
    ) -> bool {
        let (ready, readiness) = oneshot::channel();
        let stop = self.stop_backend.clone();
        let running = async move {
            backend
                .run(frontend, address, connections, ready, stop)
                .await
        };
        self.backend = Some(tokio::spawn(self.shut_down_after(running)));
        readiness.await.is_ok()
    }

    /// Wraps `task` so that the process shuts down when it returns or panics.
    fn shut_down_after<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        let guard = self.shutdown.clone().drop_guard();
        async move {
            let _guard = guard;
            task.await
        }
    }

    /// Waits for the shutdown, stops the tasks in order, and returns the first failure.
    pub async fn wait(mut self) -> Result<()> {
        self.shutdown.cancelled().await;
        let mut outcomes = Vec::new();
        while let Some(outcome) = self.services.join_next().await {
            outcomes.push(outcome);
        }
        self.stop_backend.cancel();
        if let Some(backend) = self.backend {
            outcomes.push(backend.await);
        }
        self.stop_raft_member.cancel();
        if let Some(raft_member) = self.raft_member {
            outcomes.push(raft_member.await);
        }
        outcomes.into_iter().try_for_each(|outcome| Ok(outcome??))
    }
}
