//! Getting stalled tablets what they need from their peers.
//!
//! A missing write is looked for here, since it may only have been late, and then on the peers. If
//! none has it any more, one of them has applied it, and the tablet is copied. Replicas that lack
//! different writes cannot wait for each other for ever: the earliest commit that none has applied
//! is still in the logs of a majority.
//!
//! A replica also fetches its shares of prepared writes, so that they outlast their first holders.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use freshet_api::backend::{Backend, Lack, PreparedShare};
use freshet_api::frontend::{BackendAddress, Frontend};
use freshet_client::failover::{Replicas, ask_any};
use freshet_types::{BackendId, Result, TabletId, Tso, WriteId, bail, error};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::transfer::{self, Delivery, PackedShares};
use crate::storage::Storage;
use crate::tablet::{Manifest, Need, Shares, Tablet};
use crate::wal::StagedWrite;

const PARALLEL_FETCHES_MAX: usize = 16;
/// A small tablet's copy is mostly round trips and syncs, which many can share.
const PARALLEL_SMALL_COPIES_MAX: usize = 32;
const SMALL_COPY_BYTES_MAX: u64 = 4 << 20;
const PARALLEL_LARGE_COPIES_MAX: usize = 4;
/// How long a write that is still coming from its writer is waited for.
const ARRIVAL_WAIT: Duration = Duration::from_secs(3);
const ARRIVAL_POLL: Duration = Duration::from_millis(2);
const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(50);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);

/// Gives the way to a peer.
pub type Connect<'a> = &'a (dyn Fn(BackendId, &BackendAddress) -> Result<Arc<dyn Backend>> + Sync);

pub struct Recovery<'a> {
    backend: BackendId,
    storage: &'a Arc<Storage>,
    frontend: &'a dyn Frontend,
    connect: Connect<'a>,
    fetches: Semaphore,
    small_copies: Semaphore,
    large_copies: Semaphore,
}

/// The other backends of a tablet, and its version.
struct Peers(Replicas, Tso);

impl<'a> Recovery<'a> {
    pub fn new(
        backend: BackendId,
        storage: &'a Arc<Storage>,
        frontend: &'a dyn Frontend,
        connect: Connect<'a>,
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
            never = self.carry_prepared() => never,
        }
    }

    /// The leader asks again in each round of repairs, which is the only retry.
    async fn carry_prepared(&self) -> Infallible {
        let mut wanted = self.storage.wanted_shares.subscribe();
        loop {
            wanted
                .changed()
                .await
                .expect("the storage holds the sender");
            let shares = wanted.borrow_and_update().clone();
            let carry = |share: PreparedShare| async move {
                if let Err(cause) = self.carry(share).await {
                    tracing::debug!("prepared write {} was not fetched: {cause}", share.write);
                }
            };
            stream::iter(shares)
                .for_each_concurrent(PARALLEL_LARGE_COPIES_MAX, carry)
                .await;
        }
    }

    async fn carry(&self, share: PreparedShare) -> Result<()> {
        let PreparedShare {
            write,
            tablet,
            deadline,
        } = share;
        let Storage {
            staging, segments, ..
        } = &**self.storage;
        if staging.is_arriving(write) || staging.undecided(write, tablet).is_ok() {
            return Ok(());
        }
        segments.disk.check_room()?;
        let Some(Peers(peers, _)) = self.locate(tablet, self.storage.position()).await? else {
            return Ok(());
        };
        let delivery = order::<PackedShares>(tablet, peers, Lack::Writes(vec![write])).await?;
        let shares = delivery.into_shares(tablet, segments).await?;
        let adopt = move |storage: &Arc<Storage>| {
            storage.segments.sync()?;
            shares
                .into_values()
                .map(Arc::unwrap_or_clone)
                .try_for_each(|write| storage.staging.adopt(StagedWrite { deadline, ..write }))
        };
        self.storage.spawn(adopt).await
    }

    async fn recover_stalled(&self) -> Infallible {
        let mut stalls = self.storage.stalls.lock().await;
        let mut recoveries = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some((tablet, need)) = stalls.recv() => recoveries.push(self.recover(tablet, need)),
                Some(()) = recoveries.next() => {}
            }
        }
    }

    /// Tries until the need is met or the tablet is dropped, then starts its worker again.
    async fn recover(&self, tablet: Arc<Tablet>, need: Need) {
        let (mut pause, mut reported) = (RETRY_PAUSE_MIN, None);
        while let Err(cause) = self.meet(&tablet, &need).await {
            if pause == RETRY_PAUSE_MAX && reported.as_ref() != Some(&cause) {
                tracing::warn!("tablet {} cannot catch up yet: {cause}", tablet.id());
                reported = Some(cause);
            }
            sleep(pause).await;
            pause = RETRY_PAUSE_MAX.min(pause * 2);
        }
        self.storage.work(vec![tablet]);
    }

    async fn meet(&self, tablet: &Arc<Tablet>, need: &Need) -> Result<()> {
        match need {
            Need::Writes(ids, version) => match self.fetch(tablet, ids).await? {
                true => Ok(()),
                false => self.copy(tablet, Some(*version)).await,
            },
            Need::Version(version) => self.copy(tablet, Some(*version)).await,
            Need::Replacement if tablet.can_work() => Ok(()),
            Need::Replacement => self.copy(tablet, None).await,
            Need::Room => {
                sleep(RETRY_PAUSE_MAX).await;
                // The drop that would make room may be queued behind the commit that needs it.
                self.peers(tablet).await.map(drop)
            }
        }
    }

    /// False if no peer has the first of the writes.
    async fn fetch(&self, tablet: &Arc<Tablet>, ids: &[WriteId]) -> Result<bool> {
        let (id, staging) = (tablet.id(), &self.storage.staging);
        let deadline = Instant::now() + ARRIVAL_WAIT;
        while staging.is_arriving(ids[0]) && Instant::now() < deadline {
            sleep(ARRIVAL_POLL).await;
        }
        let _permit = self.fetches.acquire().await;
        let (storage, wanted) = (Arc::clone(self.storage), ids.to_vec());
        let late = spawn_blocking(move || transfer::gather(&storage, id, &wanted)).await??;
        let missing = ids.iter().filter(|write| !late.contains_key(write));
        let (missing, is_enough) = (missing.copied().collect(), late.contains_key(&ids[0]));
        self.supply(tablet, late).await?;
        if is_enough {
            return Ok(true);
        }
        let Some(Peers(peers, _)) = self.peers(tablet).await? else {
            return Ok(true);
        };
        let Ok(delivery) = order::<PackedShares>(id, peers, Lack::Writes(missing)).await else {
            return Ok(false);
        };
        let shares = delivery.into_shares(id, &self.storage.segments).await;
        // The peer's file may be damaged, and would be offered again.
        let Ok(shares) = shares else {
            return Ok(false);
        };
        self.supply(tablet, shares).await.map(|()| true)
    }

    async fn supply(&self, tablet: &Arc<Tablet>, shares: Shares) -> Result<()> {
        if shares.is_empty() {
            return Ok(());
        }
        let tablet = Arc::clone(tablet);
        Ok(spawn_blocking(move || tablet.supply(&shares)).await?)
    }

    /// With no version given, the tablet's latest is copied.
    async fn copy(&self, tablet: &Arc<Tablet>, version: Option<Tso>) -> Result<()> {
        let mut permit = self.small_copies.acquire().await;
        let mut delivery = self.order_copy(tablet, version).await?;
        if (delivery.as_ref()).is_some_and(|it| it.bytes_left() > SMALL_COPY_BYTES_MAX) {
            permit = match self.large_copies.try_acquire() {
                Ok(large) => Ok(large),
                // A stream that waited unread would hold up the others on its connection.
                Err(_) => {
                    drop((permit, delivery));
                    let large = self.large_copies.acquire().await;
                    delivery = self.order_copy(tablet, version).await?;
                    large
                }
            };
        }
        let Some(delivery) = delivery else {
            return Ok(());
        };
        let copy = delivery.into_state(&self.storage.segments).await?;
        let (id, version, bytes) = (tablet.id(), copy.version, copy.bytes());
        self.storage.install(Arc::clone(tablet), copy).await?;
        drop(permit);
        tracing::info!("copied tablet {id} from a peer: {bytes} bytes at version {version}");
        Ok(())
    }

    /// `None` if the tablet is no longer wanted here.
    async fn order_copy(
        &self,
        tablet: &Arc<Tablet>,
        version: Option<Tso>,
    ) -> Result<Option<Delivery<Manifest<usize>>>> {
        let Some(Peers(peers, latest)) = self.peers(tablet).await? else {
            return Ok(None);
        };
        if peers.is_empty() {
            bail!(Unavailable, "it has no other replica");
        }
        self.storage.segments.disk.check_room()?;
        let lack = Lack::Version(version.unwrap_or(latest).max(tablet.state().version));
        order(tablet.id(), peers, lack).await.map(Some)
    }

    /// `None` if this backend no longer has a replica of the tablet, which is then erased.
    async fn peers(&self, tablet: &Arc<Tablet>) -> Result<Option<Peers>> {
        let seen = self.storage.position().max(tablet.state().claimed);
        let peers = self.locate(tablet.id(), seen).await?;
        if peers.is_none() {
            let tablet = Arc::clone(tablet);
            spawn_blocking(move || tablet.abandon(seen)).await?;
        }
        Ok(peers)
    }

    /// `None` if this backend has no replica of the tablet, at or after the TSO `seen`.
    async fn locate(&self, tablet: TabletId, seen: Tso) -> Result<Option<Peers>> {
        let location = timeout(LOCATE_TIMEOUT, self.frontend.locate(tablet, seen)).await;
        let location = location.map_err(|_| error!(Unavailable, "no frontend answers"))??;
        let is_own = |(id, _): &(BackendId, _)| *id == self.backend;
        let Some(location) = location.filter(|location| location.backends.iter().any(is_own))
        else {
            return Ok(None);
        };
        let others = location.backends.into_iter().filter(|home| !is_own(home));
        let others = others.filter_map(|(id, address)| (self.connect)(id, &address).ok());
        Ok(Some(Peers(others.collect(), location.version)))
    }
}

async fn order<T: DeserializeOwned + Send + 'static>(
    tablet: TabletId,
    peers: Replicas,
    lack: Lack,
) -> Result<Delivery<T>> {
    let ask = |peer: Arc<dyn Backend>| {
        let lack = lack.clone();
        async move { Delivery::open(peer.fetch(tablet, lack).await?).await }
    };
    ask_any(tablet, peers, ask).await
}
