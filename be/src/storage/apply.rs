//! Applies commits: hands each entry of the commit feed to its tablets, and runs their workers.
//!
//! The `service` calls [`Storage::dispatch`] with each batch of the feed. By then a frontend has
//! decided the commit and answered the client, so a backend cannot refuse it.
//!
//! Suppose that an entry says "at TSO 20, tablet 7 takes write W, and its previous version was 10":
//!
//! 1. W is marked as committed in the staging area, which hands over its rows.
//! 2. An op with those rows joins tablet 7's queue, and the feed position advances to 20.
//!    Dispatching never waits for a tablet, so a slow tablet holds up no other.
//! 3. A worker thread merges the rows into the tablet and publishes version 20. That wakes the
//!    scans that wait in [`Storage::state_at`].
//!
//! If the entry carries inline rows instead, there is nothing to look up in step 1, and the worker
//! starts a moment later, so that it can apply several such commits together (`inline`).
//!
//! If W is not here, or the tablet is not at version 10, the tablet *stalls*. The op stays queued,
//! and `replication` fetches what is missing and then starts the worker again.
//!
//! Each tablet applies its commits in TSO order, but tablets do not wait for each other. A reader
//! still sees whole commits, because each of its scans waits for the version in its snapshot.
//!
//! Nothing here is durable. After a crash the staged writes are still in the log and the frontend
//! sends the feed again from the last checkpoint. A tablet skips the commits that its manifest
//! already has.
//!
//! Queues have no bound of their own. Instead, [`Storage::admit`] makes new writes wait while their
//! tablets are far behind.

use std::collections::{HashMap, HashSet, VecDeque};
use std::num::NonZero;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;

use freshet_api::backend::ReplicaHealth;
use freshet_api::frontend::{FeedBatch, FeedEntry, TabletCommit, WritePresence};
use freshet_types::{Error, Result, Tso, bail};
use parking_lot::Mutex;

use super::{Storage, is_unhealthy};
use crate::tablet::{Tablet, TabletOp, TabletOpKind, WorkerStatus};
use crate::wal::StagedRows;

/// The most threads that apply one feed entry. Each entry gets its own threads, so that a large
/// commit does not hold up the commits of other tables.
static THREADS_PER_ENTRY: LazyLock<usize> =
    LazyLock::new(|| 2 * available_parallelism().map_or(1, NonZero::get));
/// A write's tablets share this limit equally. The write waits for each tablet that has more than
/// its share of bytes to apply.
const UNAPPLIED_BYTES_MAX: u64 = 8 << 20;

impl Storage {
    /// Queues a batch of feed entries on their tablets and starts the workers, without waiting for
    /// them. Entries that were dispatched before are skipped.
    pub fn dispatch(self: &Arc<Self>, batch: FeedBatch) {
        let position = self.feed_position();
        let new = batch.entries.into_iter().filter(|new| new.tso > position);
        let (mut idle, mut gathering) = (Vec::new(), Vec::new());
        for entry in new {
            let bytes = entry.commits.iter().map(TabletCommit::inline_bytes).sum();
            self.inline
                .unsaved_bytes
                .fetch_add(bytes, Ordering::Relaxed);
            let mut writes = entry.commits.iter().flat_map(|commit| &commit.writes);
            match bytes > 0 && writes.all(|write| write.inline().is_some()) {
                true => gathering.extend(self.dispatch_entry(entry)),
                false => idle.push(self.dispatch_entry(entry)),
            }
        }
        self.gather(gathering);
        // Any other op may have been queued behind commits that are gathering.
        if !idle.is_empty() {
            self.end_gathering();
        }
        idle.into_iter()
            .for_each(|tablets| self.start_workers(tablets));
        self.advance_to(batch.through.max(position));
    }

    /// Queues one entry's ops. Returns the tablets that had no worker and now need one.
    fn dispatch_entry(&self, mut entry: FeedEntry) -> Vec<Arc<Tablet>> {
        let (tso, mut idle) = (entry.tso, Vec::new());
        let peer_may_lack = entry
            .commits
            .iter()
            .any(|c| c.presence != WritePresence::All);
        let mut committed = HashMap::new();
        for commit in entry.take_commits() {
            let find = |id| {
                let commit = || self.staging.commit(id, tso, peer_may_lack);
                committed.entry(id).or_insert_with(commit).clone()
            };
            idle.extend(self.enqueue(commit.tablet, TabletOp::commit(tso, commit, find)));
        }
        let mut enqueue = |id, kind| idle.extend(self.enqueue(id, TabletOp { tso, kind }));
        for (id, version) in entry.catch_up_to {
            enqueue(id, TabletOpKind::CatchUpTo(version));
        }
        let is_here = |id| self.tablet(id).is_some();
        for (id, through) in entry.purged.into_iter().filter(|(id, _)| is_here(*id)) {
            enqueue(id, TabletOpKind::PurgeBinlog(through));
        }
        for (columns, tablets) in entry.indexes {
            for id in tablets.into_iter().filter(|id| is_here(*id)) {
                enqueue(id, TabletOpKind::SetIndexes(Arc::clone(&columns)));
            }
        }
        let mut dropped = entry.dropped;
        if let Some(kept) = entry.kept.map(HashSet::<_>::from_iter) {
            let known = self.all_tablets().into_iter().map(|tablet| tablet.id());
            dropped.extend(known.filter(|id| !kept.contains(id)));
        }
        for id in dropped.into_iter().filter(|id| is_here(*id)) {
            enqueue(id, TabletOpKind::Drop);
        }
        idle
    }

    /// Runs the workers of these tablets on a few threads, round robin, until each tablet is idle
    /// or has stalled. A stalled tablet is passed on to replica recovery.
    pub fn start_workers(self: &Arc<Self>, tablets: Vec<Arc<Tablet>>) {
        let threads = tablets.len().min(*THREADS_PER_ENTRY);
        let ready = Arc::new(Mutex::new(VecDeque::from(tablets)));
        for ready in std::iter::repeat_n(ready, threads) {
            drop(self.run_critical(move |storage| {
                let next = || ready.lock().pop_front();
                while !storage.stopping.is_cancelled()
                    && let Some(tablet) = next()
                {
                    match tablet.work(storage.context()) {
                        WorkerStatus::Continue => ready.lock().push_back(tablet),
                        WorkerStatus::Idle => {}
                        WorkerStatus::Stalled(stall) => {
                            storage.stalled_count.fetch_add(1, Ordering::Relaxed);
                            let stalled = storage.stall_sender.send((tablet, stall));
                            stalled.map_err(Error::internal)?;
                        }
                    }
                }
                Ok(())
            }));
        }
    }

    /// Waits until a write's tablets have applied enough of their backlog to take it. It waits only
    /// for the commits that are already queued, so the wait always ends.
    ///
    /// It fails if a tablet is damaged, since rows that nobody could read must not be acknowledged.
    pub async fn admit(&self, write: &StagedRows) -> Result<()> {
        let unapplied_max = UNAPPLIED_BYTES_MAX / write.fragments.len().max(1) as u64;
        for tablet in write.fragments.keys().filter_map(|id| self.tablet(*id)) {
            if tablet.unapplied_bytes() > unapplied_max {
                tablet.caught_up(Tso::MAX, is_unhealthy).await;
            }
            match tablet.health() {
                ReplicaHealth::Damaged(cause) => return Err(cause),
                ReplicaHealth::Stalled if self.staging.is_full_of_stalled_writes() => bail!(
                    Unavailable,
                    "the replica of tablet {} is too far behind its commits",
                    tablet.id()
                ),
                ReplicaHealth::Stalled | ReplicaHealth::Healthy => {}
            }
        }
        Ok(())
    }
}
