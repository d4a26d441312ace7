//! The MySQL, HTTP and gRPC servers of a frontend, and its housekeeping.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use freshet_api::backend::Backend;
use freshet_env::http;
use freshet_exec::distributed::add_worker;
use freshet_meta::Command;
use freshet_mysql::{Login, Session as _};
use freshet_types::access::login_refusal;
use freshet_types::{Password, Result};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::Node;
use crate::load::{self, Loads};
use crate::session::Session;
use crate::{console, jobs};

/// Each round also takes a TSO, which lets idle backends see that abandoned writes have expired.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Listeners {
    pub query: TcpListener,
    pub http: TcpListener,
}

impl Node {
    /// Serves other nodes until `shutdown`, and then hands over the leadership. It fails if the
    /// metadata can no longer be stored, or this frontend is removed. A backend in the same process
    /// shares the RPC port.
    pub async fn serve_cluster(
        self: Arc<Self>,
        listener: TcpListener,
        local_backend: Option<Arc<dyn Backend>>,
        shutdown: CancellationToken,
    ) -> Result<()> {
        let mut routes = self.add_admin_routes(self.meta.routes())?;
        routes = freshet_load::add_loader(routes, Arc::new(Loads(self.clone())));
        if local_backend.is_some() {
            let (peers, runtime) = (self.peers.clone(), self.planner.runtime());
            routes = add_worker(routes, self.clone(), peers, runtime);
        }
        let services = freshet_rpc::Services {
            frontend: Some(self.clone()),
            backend: local_backend,
            others: routes,
        };
        let credentials = self.credentials.clone();
        let leave = async {
            shutdown.cancelled().await;
            self.meta.step_down().await;
        };
        tokio::select! {
            served = freshet_rpc::serve(listener, services, credentials, CancellationToken::new()) => served?,
            () = leave => {}
            error = self.meta.failed() => return Err(error),
            () = self.keep_repairing() => unreachable!("repair has no end"),
            () = self.wakers.keep_waking(&self.meta) => unreachable!("waking has no end"),
            () = self.keep_cleaning() => unreachable!("retention has no end"),
            () = self.keep_sampling() => unreachable!("sampling has no end"),
            () = self.keep_watching_restores() => unreachable!("watching has no end"),
            () = self.meta.keep_raising_version() => unreachable!("it never returns"),
            () = self.keep_house() => unreachable!("housekeeping has no end"),
        };
        self.meta.shutdown().await
    }

    /// Serves SQL, loads, the console and the `other` HTTP routes, and runs jobs, until `shutdown`.
    pub async fn serve_clients(
        self: Arc<Self>,
        listeners: Listeners,
        other: Router,
        shutdown: CancellationToken,
    ) -> Result<()> {
        let mysql = async {
            let sessions = Arc::new(Sessions { node: self.clone() });
            let options = freshet_mysql::Options {
                limits: self.settings.limits,
                tls: self.credentials.server_tls().map(|tls| tls.config.clone()),
                requires_tls: self.settings.require_secure_transport,
                processes: self.processes.clone(),
            };
            tokio::select! {
                () = freshet_mysql::serve(listeners.query, sessions, options, shutdown.clone()) => {}
                () = self.keep_supplying_ids() => unreachable!("the supply has no end"),
                () = self.run_jobs_and_wind_down(&shutdown) => unreachable!("it never returns"),
            }
            Ok(())
        };
        let routes = other
            .merge(load::routes(self.clone()))
            .merge(console::routes(self.clone()));
        let tls = self.credentials.server_tls();
        let http = http::serve(listeners.http, routes, tls, &self.settings, &shutdown);
        tokio::join!(mysql, http).0
    }

    /// Runs jobs until `shutdown`, and then sees to it that every statement ends. It never returns.
    async fn run_jobs_and_wind_down(self: &Arc<Self>, shutdown: &CancellationToken) {
        shutdown.run_until_cancelled(jobs::keep_running(self)).await;
        self.wakers.closing.cancel();
        tokio::time::sleep(self.settings.shutdown_grace).await;
        tracing::warn!("interrupting the statements that outlasted grace_shutdown_wait_seconds");
        self.processes.interrupt_all();
        std::future::pending().await
    }

    async fn keep_house(&self) {
        loop {
            tokio::time::sleep(HOUSEKEEPING_INTERVAL).await;
            if self.meta.is_leader()
                && let Err(error) = self.meta.propose(Command::ForgetLabels).await
            {
                tracing::warn!("expired labels were not dropped: {error}");
            }
        }
    }
}

struct Sessions {
    node: Arc<Node>,
}

#[async_trait]
impl freshet_mysql::Server for Sessions {
    async fn connection_id(&self) -> Result<u32> {
        self.node.process_id().await
    }

    async fn password(&self, user: &str, peer: SocketAddr) -> Result<Option<Password>> {
        let state = self.node.snapshot().await?.state;
        let account = state.account_for(user, peer.ip());
        Ok(account.map(|account| account.password.clone()))
    }

    async fn connect(
        &self,
        login: Login,
        password: Password,
    ) -> Result<Box<dyn freshet_mysql::Session>> {
        let (state, peer) = (self.node.meta.latest(), login.peer.ip());
        // Another account may have taken the name since its password was looked up.
        let account = state.account_for(&login.user, peer);
        let Some(account) = account.filter(|account| account.password == password) else {
            return Err(login_refusal(&login.user, peer, password != Password::None));
        };
        let mut session = Session::new(self.node.clone(), &login, account.identity());
        if let Some(database) = &login.database {
            session.use_database(database).await?;
        }
        Ok(Box::new(session))
    }
}
