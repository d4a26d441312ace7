//! Starts and stops the nodes of one process.
//!
//! The data directory and every port are claimed before a file is opened, so a start that is
//! refused changes no data. If one part of the process ends, the others are stopped too.

use std::env::{self, VarError};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use freshet_api::backend::Backend;
use freshet_api::frontend::{BackendAddress, Frontend};
use freshet_client::write::Site;
use freshet_env::durable::DirectoryLock;
use freshet_env::http;
use freshet_env::settings::Settings;
use freshet_exec::distributed::{Peers, add_worker};
use freshet_fe::{Listeners, Place, ROOT_PASSWORD_VARIABLE};
use freshet_load::http::Service;
use freshet_load::{RemoteLoader, Resources};
use freshet_rpc::{Connections, Credentials, RemoteFrontend, Services};
use freshet_types::Password;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cli::{LOOPBACK, Role};
use crate::config::Config;
use crate::heap;
use crate::monitor::Monitor;
use crate::network::Network;

/// A process that has its directory and its ports, and has not yet opened its data.
pub struct Server {
    role: Role,
    settings: Settings,
    network: Network,
    credentials: Credentials,
    root_password: Option<Password>,
}

impl Server {
    pub async fn claim(role: Role, root_password: Option<Password>) -> Result<Self> {
        // The usual soft limit, 1024, is less than `max_connections` alone may take.
        rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
        freshet_env::time_zone::system_zone()?;
        let flags = role.node();
        let config = flags
            .config
            .as_deref()
            .map(Config::read)
            .transpose()?
            .unwrap_or_default();
        let credentials = config.credentials()?;
        let network = Network::bind(&role, &config, &credentials).await?;
        // Threads may write until the process ends, so only its end releases the lock.
        std::mem::forget(DirectoryLock::acquire(&flags.data_dir)?);
        Ok(Self {
            role,
            settings: config.settings,
            network,
            credentials,
            root_password,
        })
    }

    /// Where a MySQL client on this machine connects.
    pub fn query_address(&self) -> Option<SocketAddr> {
        let mut address = self.network.query.as_ref()?.address;
        if address.ip().is_unspecified() {
            address.set_ip(LOOPBACK);
        }
        Some(address)
    }

    /// What to print once the server is ready. Scripts read its first line.
    pub fn greeting(&self) -> String {
        let Network { http, rpc, .. } = &self.network;
        let ports = format!(
            "http_port={} rpc_port={}",
            http.address.port(),
            rpc.address.port()
        );
        let Some(query) = self.query_address() else {
            return format!("Freshet is ready: {ports}\n");
        };
        let (host, port) = (query.ip(), query.port());
        let prompt = self.root_password.as_ref().map_or("", |_| " -p");
        format!(
            "Freshet is ready: query_port={port} {ports}\nConnect with: mysql -h {host} -P {port} -u root{prompt}\n"
        )
    }

    /// Serves until `shutdown` or a fatal error. Calls `on_ready` once clients can be served.
    pub async fn run(self, on_ready: impl FnOnce(), shutdown: CancellationToken) -> Result<()> {
        let mut parts = Parts {
            services: JoinSet::new(),
            backend: None,
            stop_backend: CancellationToken::new(),
            member: None,
            stop_member: CancellationToken::new(),
            shutdown: shutdown.clone(),
        };
        let _trimming = AbortOnDropHandle::new(tokio::spawn(heap::keep_trimming()));
        let started = shutdown.run_until_cancelled(self.start(&mut parts)).await;
        match started {
            Some(Ok(true)) => on_ready(),
            _ => shutdown.cancel(),
        }
        let stopped = parts.wait().await;
        started.transpose().and(stopped)
    }

    /// False if the backend ended before it was ready.
    async fn start(self, parts: &mut Parts) -> Result<bool> {
        let address = self.network.backend_address();
        let shutdown = parts.shutdown.clone();
        let data_directory = self.role.node().data_dir.clone();
        match &self.role {
            Role::Standalone { .. } => {
                let (frontend, backend) =
                    tokio::try_join!(self.open_frontend(), self.open_backend())?;
                let connections = frontend.connections().clone();
                connections.attach(backend.clone());
                let (clients, rpc) = self.listeners();
                parts.start_member(frontend.clone(), rpc, Some(backend.clone()));
                frontend.enter().await?;
                // Until they are served, early clients wait rather than hear that it has no backend.
                if !parts
                    .start_backend(backend.clone(), frontend.clone(), address, connections)
                    .await
                {
                    return Ok(false);
                }
                // So that the first statement after an upgrade already has the new behaviour.
                frontend.raise_version().await?;
                let monitor = Monitor::new(data_directory, Some(frontend.clone()));
                monitor.watch(backend);
                parts.spawn(frontend.serve_clients(clients, monitor.routes(), shutdown));
            }
            Role::Fe { .. } => {
                let frontend = self.open_frontend().await?;
                let (clients, rpc) = self.listeners();
                parts.start_member(frontend.clone(), rpc, None);
                let routes = Monitor::new(data_directory, Some(frontend.clone())).routes();
                // Meanwhile, clients are told what it is waiting for.
                parts.spawn(frontend.clone().serve_clients(clients, routes, shutdown));
                frontend.enter().await?;
            }
            Role::Be { frontends, .. } => {
                let frontend = Arc::new(RemoteFrontend::new(frontends, &self.credentials)?);
                let opening = self.open_backend();
                let directory = self.directory("be");
                let monitor = Monitor::new(data_directory, None);
                let connections = Connections::new(&self.credentials);
                let site = Site {
                    frontend: frontend.clone(),
                    connections: connections.clone(),
                };
                let loader = Arc::new(RemoteLoader(frontend.clone()));
                let resources = Resources::new(&self.settings, &directory);
                let tls = self.credentials.server_tls().cloned();
                let loads = Service::new(loader, site, resources, tls.is_some());
                let routes = monitor.routes().merge(loads.into_router());
                let (listener, settings) = (self.network.http.listener, self.settings.clone());
                let closing = shutdown.clone();
                parts.spawn(async move {
                    http::serve(listener, routes, tls.as_ref(), &settings, &closing).await;
                    Ok(())
                });
                let backend = opening.await?;
                if let Some(cluster) = backend.cluster() {
                    self.credentials.join(cluster)?;
                }
                let runtime = freshet_exec::Runtime::new(&self.settings, &directory)?;
                connections.attach(backend.clone());
                let peers = Peers::new(&connections);
                let services = Services {
                    frontend: None,
                    backend: Some(backend.clone()),
                    others: add_worker(Default::default(), frontend.clone(), peers, runtime),
                };
                parts.spawn(freshet_rpc::serve(
                    self.network.rpc.listener,
                    services,
                    self.credentials.clone(),
                    shutdown,
                ));
                tracing::info!("joining the cluster at {}", frontends.join(","));
                if !parts
                    .start_backend(backend.clone(), frontend, address, connections)
                    .await
                {
                    return Ok(false);
                }
                monitor.watch(backend);
            }
        }
        Ok(true)
    }

    fn directory(&self, name: &str) -> PathBuf {
        self.role.node().data_dir.join(name)
    }

    async fn open_frontend(&self) -> Result<Arc<freshet_fe::Node>> {
        let directory = self.directory("fe");
        let (founders, join) = match &self.role {
            Role::Fe { peers, join, .. } => (peers.clone(), join.clone()),
            _ => Default::default(),
        };
        let place = Place {
            address: self.network.rpc_address(),
            ports: self.network.client_ports(),
            founders,
            join,
            credentials: self.credentials.clone(),
            root_password: self.root_password.clone(),
        };
        let opened = freshet_fe::Node::open(&directory, &self.settings, place);
        opened.await.context("cannot open the frontend")
    }

    fn open_backend(&self) -> impl Future<Output = Result<Arc<freshet_be::BackendNode>>> + use<> {
        let (directory, settings) = (self.directory("be"), self.settings.clone());
        let opening = spawn_blocking(move || freshet_be::BackendNode::open(&directory, &settings));
        async { opening.await?.context("cannot open the backend") }
    }

    /// The ports for clients, and the RPC port.
    fn listeners(self) -> (Listeners, TcpListener) {
        let Network {
            query, http, rpc, ..
        } = self.network;
        let clients = Listeners {
            query: query.expect("a frontend has a query port").listener,
            http: http.listener,
        };
        (clients, rpc.listener)
    }
}

pub fn root_password() -> Result<Option<Password>> {
    match env::var(ROOT_PASSWORD_VARIABLE) {
        Ok(clear) => Ok((!clear.is_empty()).then(|| Password::new(&clear))),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!("{ROOT_PASSWORD_VARIABLE} is not UTF-8"),
    }
}

/// The tasks of a running process.
struct Parts {
    /// Those that take requests. They stop first, so that open work can finish on the backend.
    services: JoinSet<freshet_types::Result<()>>,
    backend: Option<JoinHandle<freshet_types::Result<()>>>,
    stop_backend: CancellationToken,
    /// The frontend's part in its Raft group. It stops last, since the others commit through it.
    member: Option<JoinHandle<freshet_types::Result<()>>>,
    stop_member: CancellationToken,
    shutdown: CancellationToken,
}

impl Parts {
    fn spawn(&mut self, service: impl Future<Output = freshet_types::Result<()>> + Send + 'static) {
        self.services.spawn(self.vital(service));
    }

    fn start_member(
        &mut self,
        frontend: Arc<freshet_fe::Node>,
        listener: TcpListener,
        local_backend: Option<Arc<dyn Backend>>,
    ) {
        let running = frontend.serve_cluster(listener, local_backend, self.stop_member.clone());
        self.member = Some(tokio::spawn(self.vital(running)));
    }

    /// Waits until the backend is ready. False if it ended first.
    async fn start_backend(
        &mut self,
        backend: Arc<freshet_be::BackendNode>,
        frontend: Arc<dyn Frontend>,
        address: BackendAddress,
        connections: Connections,
    ) -> bool {
        let (ready, readiness) = oneshot::channel();
        let stop = self.stop_backend.clone();
        let running = async move {
            backend
                .run(frontend, address, connections, ready, stop)
                .await
        };
        self.backend = Some(tokio::spawn(self.vital(running)));
        readiness.await.is_ok()
    }

    /// Makes the end of `part`, by a panic too, shut the process down.
    fn vital<F: Future>(&self, part: F) -> impl Future<Output = F::Output> + use<F> {
        let guard = self.shutdown.clone().drop_guard();
        async move {
            let _guard = guard;
            part.await
        }
    }

    /// Waits for the shutdown and for every part to end, and gives the first failure.
    async fn wait(mut self) -> Result<()> {
        self.shutdown.cancelled().await;
        let mut outcomes = Vec::new();
        while let Some(outcome) = self.services.join_next().await {
            outcomes.push(outcome);
        }
        self.stop_backend.cancel();
        if let Some(backend) = self.backend {
            outcomes.push(backend.await);
        }
        self.stop_member.cancel();
        if let Some(member) = self.member {
            outcomes.push(member.await);
        }
        outcomes.into_iter().try_for_each(|outcome| Ok(outcome??))
    }
}
