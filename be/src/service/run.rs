//! A backend's life in its cluster: following the feed, heartbeats and housekeeping.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use freshet_api::frontend::{BackendAddress, Frontend, Registration};
use freshet_rpc::Connections;
use freshet_types::{ClusterVersion, ErrorKind, Result, bail};
use futures::TryStreamExt;
use tokio::sync::{SetOnce, oneshot};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Node;
use crate::replication::{Connect, Recovery};
use crate::resources::unless_quick;
use crate::storage::Storage;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const CHECKPOINT_RETRY_PAUSE: Duration = Duration::from_secs(2);
const TIDY_INTERVAL: Duration = Duration::from_millis(250);
/// Queueing more commits than this would hold up the heartbeats.
const QUICK_COMMITS_MAX: usize = 1024;

impl Node {
    /// Joins the cluster and applies its commits until `shutdown`. `ready` fires once the backend
    /// has applied what it can of the first batch of its feed.
    ///
    /// An error means that the process must stop: the log or a shared file could not be synced, or the
    /// cluster refused this backend. Nothing is lost by stopping at any point.
    pub async fn run(
        self: Arc<Self>,
        frontend: Arc<dyn Frontend>,
        address: BackendAddress,
        peers: Connections,
        ready: oneshot::Sender<()>,
        shutdown: CancellationToken,
    ) -> Result<()> {
        let connect = |id, address: &BackendAddress| peers.connect(id, &address.rpc());
        self.run_among(&connect, frontend, address, ready, shutdown)
            .await
    }

    pub(crate) async fn run_among(
        &self,
        peers: Connect<'_>,
        frontend: Arc<dyn Frontend>,
        address: BackendAddress,
        ready: oneshot::Sender<()>,
        shutdown: CancellationToken,
    ) -> Result<()> {
        self.storage.start();
        let recovery = Recovery::new(self.id(), &self.storage, &*frontend, peers);
        let connected = SetOnce::new();
        let announce = async {
            connected.wait().await;
            self.storage.caught_up().await;
            let _ = ready.send(());
            tokio::select! {
                never = self.send_heartbeats(&*frontend) => never,
                never = self.keep_making_room(&*frontend) => never,
            }
        };
        let outcome = tokio::select! {
            () = shutdown.cancelled() => Ok(()),
            fault = self.storage.fault() => Err(fault),
            Err(cause) = self.stay_connected(&*frontend, &address, &connected) => Err(cause),
            never = self.keep_tidying() => match never {},
            never = self.keep_checkpointing() => match never {},
            never = self.storage.keep_scrubbing() => match never {},
            never = self.storage.keep_compacting() => match never {},
            never = recovery.run() => match never {},
            never = announce => match never {},
        };
        self.storage.settle().await;
        outcome
    }

    async fn stay_connected(
        &self,
        frontend: &dyn Frontend,
        address: &BackendAddress,
        connected: &SetOnce<()>,
    ) -> Result<Infallible> {
        let mut reported = None;
        loop {
            let registration = Registration {
                backend: self.id(),
                cluster: self.cluster(),
                address: address.clone(),
                version: ClusterVersion::LATEST,
            };
            let cause = match frontend.register(registration).await {
                Ok(cluster) => {
                    self.join(cluster).await?;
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
        let mut feed = frontend.follow(self.id(), self.storage.position()).await?;
        while let Some(batch) = feed.try_next().await? {
            let commits: usize = batch.entries.iter().map(|it| it.commits.len()).sum();
            let storage = Arc::clone(&self.storage);
            let dispatch = move || {
                storage.dispatch(batch);
                Ok(())
            };
            unless_quick(commits <= QUICK_COMMITS_MAX, dispatch).await?;
            let _ = connected.set(());
            self.feed_lost_at
                .send_if_modified(|lost_at| lost_at.take().is_some());
            // A feed that is always ready must not starve the heartbeats.
            tokio::task::consume_budget().await;
        }
        bail!(Unavailable, "the commit feed has ended")
    }

    async fn keep_tidying(&self) -> Infallible {
        loop {
            sleep(TIDY_INTERVAL).await;
            // A failure is a fault, which ends the run.
            let _ = self.storage.spawn(Storage::tidy).await;
        }
    }

    async fn keep_checkpointing(&self) -> Infallible {
        let storage = &self.storage;
        let interval = storage.settings.checkpoint_interval;
        let mut last_checkpoint = Instant::now();
        loop {
            sleep(TIDY_INTERVAL.min(interval)).await;
            if last_checkpoint.elapsed() >= interval || storage.needs_checkpoint() {
                match storage.attempt(Storage::checkpoint).await {
                    Ok(()) => last_checkpoint = Instant::now(),
                    Err(_) => sleep(CHECKPOINT_RETRY_PAUSE).await,
                }
            }
        }
    }
}
