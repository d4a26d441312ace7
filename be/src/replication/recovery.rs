//! Fetches missing data from other replicas, so that a stalled tablet can go on applying commits.
//!
//! A missing write is first looked for on this backend, since it may only have been late, and then
//! on the peers. If no peer has it any more, one of them must have applied it, and the whole tablet
//! is copied. Replicas that are missing different writes cannot wait for each other for ever,
//! because the earliest commit that none of them has applied is still in the logs of a majority.
//!
//! A replica also fetches its fragments of prepared writes (two-phase loads), so that those survive
//! the loss of the backends that first received them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use freshet_api::backend::{Backend, MissingData, PreparedFragment};
use freshet_api::frontend::{BackendAddress, Frontend};
use freshet_client::failover::{ReplicaBackends, ask_any};
use freshet_types::{BackendId, Result, TabletId, Tso, WriteId, bail, error};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::transfer::{self, IncomingTransfer, PackedFragments};
use crate::storage::Storage;
use crate::tablet::{FragmentsByWrite, StallReason, Tablet, TabletManifest};
use crate::wal::StagedRows;

const PARALLEL_FETCHES_MAX: usize = 16;
/// Copying a small tablet is mostly round trips and syncs, so many copies can run at once.
const PARALLEL_SMALL_COPIES_MAX: usize = 32;
const SMALL_COPY_BYTES_MAX: u64 = 4 << 20;
const PARALLEL_LARGE_COPIES_MAX: usize = 4;
/// How long recovery waits for a write that is still arriving from its writer.
const ARRIVAL_WAIT: Duration = Duration::from_secs(3);
const ARRIVAL_POLL: Duration = Duration::from_millis(2);
const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(50);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);

/// Returns a client for another backend.
pub type ConnectToPeer<'a> =
    &'a (dyn Fn(BackendId, &BackendAddress) -> Result<Arc<dyn Backend>> + Sync);

/// The background task that serves all of a backend's stalled tablets.
pub struct ReplicaRecovery<'a> {
    backend: BackendId,
    storage: &'a Arc<Storage>,
    frontend: &'a dyn Frontend,
    connect: ConnectToPeer<'a>,
    fetches: Semaphore,
    small_copies: Semaphore,
    large_copies: Semaphore,
}

/// The other backends that have a replica of a tablet, and the tablet's latest version.
struct TabletPeers(ReplicaBackends, Tso);

impl<'a> ReplicaRecovery<'a> {
    pub fn new(
        backend: BackendId,
        storage: &'a Arc<Storage>,
        frontend: &'a dyn Frontend,
        connect: ConnectToPeer<'a>,
    ) -> Self {
        Self {
            backend,
            storage,
            frontend,
            connect,
            fetches: Semaphore::new(PARALLEL_FETCHES_MAX),
            small_copies: Semaphore::new(PARALLEL_SMALL_COPIES_MAX),
            large_copies: Semaphore::new(PARALLEL_LARGE_COPIES_MAX),
        }
    }

    pub async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.recover_stalled() => never,
            never = self.keep_fetching_prepared() => never,
        }
    }

    /// Fetches the fragments of prepared writes that the leader found missing. A failure is not
    /// retried here, because the leader asks again in each round of repairs.
    async fn keep_fetching_prepared(&self) -> Infallible {
        let mut wanted = self.storage.wanted_fragments.subscribe();
        loop {
            wanted
                .changed()
                .await
                .expect("the storage holds the sender");
            let fragments = wanted.borrow_and_update().clone();
            let fetch_prepared = |fragment: PreparedFragment| async move {
                if let Err(cause) = self.fetch_prepared(fragment).await {
                    tracing::debug!("prepared write {} was not fetched: {cause}", fragment.write);
                }
            };
            stream::iter(fragments)
                .for_each_concurrent(PARALLEL_LARGE_COPIES_MAX, fetch_prepared)
                .await;
        }
    }

    async fn fetch_prepared(&self, fragment: PreparedFragment) -> Result<()> {
        let PreparedFragment {
            write,
            tablet,
            deadline,
        } = fragment;
        let Storage {
            staging, segments, ..
        } = &**self.storage;
        if staging.is_arriving(write) || staging.undecided(write, tablet).is_ok() {
            return Ok(());
        }
        segments.disk.check_free_space()?;
        let Some(TabletPeers(peers, _)) = self.locate(tablet, self.storage.feed_position()).await?
        else {
            return Ok(());
        };
        let incoming =
            request_transfer::<PackedFragments>(tablet, peers, MissingData::Writes(vec![write]))
                .await?;
        let fragments = incoming.into_fragments(tablet, segments).await?;
        let adopt = move |storage: &Arc<Storage>| {
            storage.segments.sync()?;
            fragments
                .into_values()
                .map(Arc::unwrap_or_clone)
                .try_for_each(|write| storage.staging.adopt(StagedRows { deadline, ..write }))
        };
        self.storage.run_critical(adopt).await
    }

    async fn recover_stalled(&self) -> Infallible {
        let mut stalls = self.storage.stalls.lock().await;
        let mut recoveries = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some((tablet, stall)) = stalls.recv() => {
                    recoveries.push(self.recover(tablet, stall));
                }
                Some(()) = recoveries.next() => {}
            }
        }
    }

    /// Retries until the stall is resolved or the tablet is dropped, then restarts the tablet's
    /// worker.
    async fn recover(&self, tablet: Arc<Tablet>, stall: StallReason) {
        let (mut pause, mut reported) = (RETRY_PAUSE_MIN, None);
        while let Err(cause) = self.resolve_stall(&tablet, &stall).await {
            if pause == RETRY_PAUSE_MAX && reported.as_ref() != Some(&cause) {
                tracing::warn!("tablet {} cannot catch up yet: {cause}", tablet.id());
                reported = Some(cause);
            }
            sleep(pause).await;
            pause = RETRY_PAUSE_MAX.min(pause * 2);
        }
        self.storage.start_workers(vec![tablet]);
        self.storage.stalled_count.fetch_sub(1, Ordering::Relaxed);
    }

    async fn resolve_stall(&self, tablet: &Arc<Tablet>, stall: &StallReason) -> Result<()> {
        match stall {
            StallReason::MissingWrites(ids, version) => match self.fetch(tablet, ids).await? {
                true => Ok(()),
                false => self.copy(tablet, Some(*version)).await,
            },
            StallReason::MissingVersion(version) => self.copy(tablet, Some(*version)).await,
            StallReason::Damaged if tablet.can_work() => Ok(()),
            StallReason::Damaged => self.copy(tablet, None).await,
            StallReason::DiskFull => {
                sleep(RETRY_PAUSE_MAX).await;
                // A drop that would free space may be queued behind the stalled commit, so ask
                // whether the tablet still belongs here.
                self.peers(tablet).await.map(drop)
            }
        }
    }

    /// Gives the tablet its missing writes. Returns false if no peer can supply the first of them.
    async fn fetch(&self, tablet: &Arc<Tablet>, ids: &[WriteId]) -> Result<bool> {
        let (id, staging) = (tablet.id(), &self.storage.staging);
        let deadline = Instant::now() + ARRIVAL_WAIT;
        while staging.is_arriving(ids[0]) && Instant::now() < deadline {
            sleep(ARRIVAL_POLL).await;
        }
        let _permit = self.fetches.acquire().await;
        let (storage, wanted) = (Arc::clone(self.storage), ids.to_vec());
        let late =
            spawn_blocking(move || transfer::collect_fragments(&storage, id, &wanted)).await??;
        let missing = ids.iter().filter(|write| !late.contains_key(write));
        let (missing, is_enough) = (missing.copied().collect(), late.contains_key(&ids[0]));
        self.supply(tablet, late).await?;
        if is_enough {
            return Ok(true);
        }
        let Some(TabletPeers(peers, _)) = self.peers(tablet).await? else {
            return Ok(true);
        };
        let Ok(incoming) =
            request_transfer::<PackedFragments>(id, peers, MissingData::Writes(missing)).await
        else {
            return Ok(false);
        };
        let fragments = incoming.into_fragments(id, &self.storage.segments).await;
        // The peer's file may be damaged, and a retry would get the same file, so give up.
        let Ok(fragments) = fragments else {
            return Ok(false);
        };
        self.supply(tablet, fragments).await.map(|()| true)
    }

    async fn supply(&self, tablet: &Arc<Tablet>, fragments: FragmentsByWrite) -> Result<()> {
        if fragments.is_empty() {
            return Ok(());
        }
        let tablet = Arc::clone(tablet);
        Ok(spawn_blocking(move || tablet.supply(&fragments)).await?)
    }

    /// Replaces the tablet with a peer's copy at `version` or later. `None` asks for the latest
    /// version.
    async fn copy(&self, tablet: &Arc<Tablet>, version: Option<Tso>) -> Result<()> {
        let mut permit = self.small_copies.acquire().await;
        let mut incoming = self.request_copy(tablet, version).await?;
        if (incoming.as_ref()).is_some_and(|it| it.bytes_left() > SMALL_COPY_BYTES_MAX) {
            permit = match self.large_copies.try_acquire() {
                Ok(large) => Ok(large),
                // A stream that waited unread would hold up the others on its connection. So drop
                // it, and ask again once there is a permit.
                Err(_) => {
                    drop((permit, incoming));
                    let large = self.large_copies.acquire().await;
                    incoming = self.request_copy(tablet, version).await?;
                    large
                }
            };
        }
        let Some(incoming) = incoming else {
            return Ok(());
        };
        let copy = incoming.into_state(&self.storage.segments).await?;
        let (id, version, bytes) = (tablet.id(), copy.version, copy.bytes());
        self.storage.install(Arc::clone(tablet), copy).await?;
        drop(permit);
        tracing::info!("copied tablet {id} from a peer: {bytes} bytes at version {version}");
        Ok(())
    }

    /// Asks the peers for a copy. Returns `None` if the tablet no longer belongs on this backend.
    async fn request_copy(
        &self,
        tablet: &Arc<Tablet>,
        version: Option<Tso>,
    ) -> Result<Option<IncomingTransfer<TabletManifest<usize>>>> {
        let Some(TabletPeers(peers, latest)) = self.peers(tablet).await? else {
            return Ok(None);
        };
        if peers.is_empty() {
            bail!(Unavailable, "it has no other replica");
        }
        self.storage.segments.disk.check_free_space()?;
        let request = MissingData::Version(version.unwrap_or(latest).max(tablet.state().version));
        request_transfer(tablet.id(), peers, request)
            .await
            .map(Some)
    }

    /// Finds the tablet's peers. If the tablet no longer belongs on this backend, erases it and
    /// returns `None`.
    async fn peers(&self, tablet: &Arc<Tablet>) -> Result<Option<TabletPeers>> {
        let seen = self.storage.feed_position().max(tablet.state().assigned_at);
        let peers = self.locate(tablet.id(), seen).await?;
        if peers.is_none() {
            let tablet = Arc::clone(tablet);
            spawn_blocking(move || tablet.erase_now(seen)).await?;
        }
        Ok(peers)
    }

    /// Asks a frontend where a tablet's replicas are, as of the TSO `seen` or later. Returns `None`
    /// if this backend is not among them.
    async fn locate(&self, tablet: TabletId, seen: Tso) -> Result<Option<TabletPeers>> {
        let location = timeout(LOCATE_TIMEOUT, self.frontend.locate(tablet, seen)).await;
        let location = location.map_err(|_| error!(Unavailable, "no frontend answers"))??;
        let is_own = |(id, _): &(BackendId, _)| *id == self.backend;
        let Some(location) = location.filter(|location| location.backends.iter().any(is_own))
        else {
            return Ok(None);
        };
        let others = location
            .backends
            .into_iter()
            .filter(|replica| !is_own(replica));
        let others = others.filter_map(|(id, address)| (self.connect)(id, &address).ok());
        Ok(Some(TabletPeers(others.collect(), location.version)))
    }
}

/// Asks the peers for a transfer until one of them starts to send it.
async fn request_transfer<T: DeserializeOwned + Send + 'static>(
    tablet: TabletId,
    peers: ReplicaBackends,
    request: MissingData,
) -> Result<IncomingTransfer<T>> {
    let ask = |peer: Arc<dyn Backend>| {
        let request = request.clone();
        async move { IncomingTransfer::open(peer.fetch(tablet, request).await?).await }
    };
    ask_any(tablet, peers, ask).await
}
