//! The backend's background loops. They follow the commit feed, send heartbeats, and run
//! checkpoints, compaction, indexing, scrubbing and replica recovery.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use freshet_api::frontend::{BackendAddress, BackendRegistration, Frontend};
use freshet_rpc::BackendConnections;
use freshet_types::{ClusterVersion, ErrorKind, Result, bail};
use futures::TryStreamExt;
use tokio::sync::{SetOnce, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::BackendNode;
use crate::replication::{ConnectToPeer, ReplicaRecovery};
use crate::resources::inline_or_blocking;
use crate::storage::Storage;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const CHECKPOINT_RETRY_PAUSE: Duration = Duration::from_secs(2);
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(250);
/// Dispatching more commits than this on the async task would hold up the heartbeats.
const QUICK_COMMITS_MAX: usize = 1024;

impl BackendNode {
    /// Joins the cluster and applies its commits until `shutdown`. `ready` fires once the backend
    /// has applied as much as it can of the feed's first batch.
    ///
    /// An error means that the process must stop: the log or a shared file could not be synced, or
    /// the cluster refused this backend. It is safe to stop at any point.
    pub async fn run(
        self: Arc<Self>,
        frontend: Arc<dyn Frontend>,
        address: BackendAddress,
        peers: BackendConnections,
        ready: oneshot::Sender<()>,
        shutdown: CancellationToken,
    ) -> Result<()> {
        let connect = |id, address: &BackendAddress| peers.connect(id, &address.rpc());
        self.run_with_peers(&connect, frontend, address, ready, shutdown)
            .await
    }

    /// Like [`Self::run`], but lets tests choose how peers are reached.
    pub(crate) async fn run_with_peers(
        &self,
        peers: ConnectToPeer<'_>,
        frontend: Arc<dyn Frontend>,
        address: BackendAddress,
        ready: oneshot::Sender<()>,
        shutdown: CancellationToken,
    ) -> Result<()> {
        self.storage.start();
        let recovery = ReplicaRecovery::new(self.id(), &self.storage, &*frontend, peers);
        let connected = SetOnce::new();
        let announce = async {
            connected.wait().await;
            self.storage.caught_up().await;
            let _ = ready.send(());
            tokio::select! {
                never = self.send_heartbeats(&*frontend) => never,
                never = self.keep_freeing_disk_space(&*frontend) => never,
            }
        };
        let outcome = tokio::select! {
            () = shutdown.cancelled() => Ok(()),
            fault = self.storage.fault() => Err(fault),
            Err(cause) = self.stay_connected(&*frontend, &address, &connected) => Err(cause),
            never = self.keep_maintaining() => match never {},
            never = self.keep_checkpointing() => match never {},
            never = self.storage.keep_ending_gatherings() => match never {},
            never = self.storage.keep_scrubbing() => match never {},
            never = self.storage.keep_compacting() => match never {},
            never = self.storage.keep_indexing() => match never {},
            never = recovery.run() => match never {},
            never = announce => match never {},
        };
        self.storage.stop_and_wait().await;
        outcome
    }

    /// Registers and follows the feed, and starts over whenever the connection is lost.
    async fn stay_connected(
        &self,
        frontend: &dyn Frontend,
        address: &BackendAddress,
        connected: &SetOnce<()>,
    ) -> Result<Infallible> {
        let mut reported = None;
        loop {
            let registration = BackendRegistration {
                backend: self.id(),
                cluster: self.cluster(),
                address: address.clone(),
                version: ClusterVersion::LATEST,
            };
            let cause = match frontend.register(registration).await {
                Ok(cluster) => {
                    self.join_cluster(cluster).await?;
                    let Err(cause) = self.follow(frontend, connected).await;
                    self.feed_lost_at.send_modify(|lost_at| {
                        lost_at.get_or_insert_with(Instant::now);
                    });
                    if cause.kind == ErrorKind::Damaged {
                        return Err(cause);
                    }
                    cause
                }
                Err(cause) => match cause.kind {
                    ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => cause,
                    _ => return Err(cause),
                },
            };
            if reported.as_ref() != Some(&cause) {
                tracing::info!("waiting for a frontend: {cause}");
                reported = Some(cause);
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn follow(&self, frontend: &dyn Frontend, connected: &SetOnce<()>) -> Result<Infallible> {
        let mut feed = frontend
            .follow(self.id(), self.storage.feed_position())
            .await?;
        while let Some(batch) = feed.try_next().await? {
            let commits: usize = batch.entries.iter().map(|it| it.commits.len()).sum();
            let storage = Arc::clone(&self.storage);
            let dispatch = move || {
                storage.dispatch(batch);
                Ok(())
            };
            inline_or_blocking(commits <= QUICK_COMMITS_MAX, dispatch).await?;
            let _ = connected.set(());
            self.feed_lost_at
                .send_if_modified(|lost_at| lost_at.take().is_some());
            // A feed that is always ready must not starve the heartbeats.
            tokio::task::consume_budget().await;
        }
        bail!(Unavailable, "the commit feed has ended")
    }

    async fn keep_maintaining(&self) -> Infallible {
        loop {
            sleep(MAINTENANCE_INTERVAL).await;
            // A failure is recorded as the storage's fault, which ends `run`.
            let _ = self.storage.run_critical(Storage::maintain).await;
        }
    }

    async fn keep_checkpointing(&self) -> Infallible {
        let storage = &self.storage;
        let interval = storage.settings.checkpoint_interval;
        let mut last_checkpoint = Instant::now();
        loop {
            sleep(MAINTENANCE_INTERVAL.min(interval)).await;
            if last_checkpoint.elapsed() >= interval || storage.needs_checkpoint() {
                match storage.run_blocking(Storage::checkpoint).await {
                    Ok(()) => last_checkpoint = Instant::now(),
                    Err(_) => sleep(CHECKPOINT_RETRY_PAUSE).await,
                }
            }
        }
    }
}
