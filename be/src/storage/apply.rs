//! Handing the feed's entries to their tablets, running the tablets' workers, and keeping writers
//! from getting far ahead of them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;

use freshet_api::backend::Health;
use freshet_api::frontend::{FeedBatch, FeedEntry, Holding};
use freshet_types::{Error, Result, Tso, bail};
use parking_lot::Mutex;

use super::{Storage, is_unsound};
use crate::tablet::{Job, Progress, Tablet, Task};
use crate::wal::StagedWrite;

/// The threads that apply one entry. Each entry has its own, so a large commit holds up no other
/// table's.
static THREADS_PER_ENTRY: LazyLock<usize> =
    LazyLock::new(|| 2 * available_parallelism().map_or(1, NonZero::get));
/// A write waits while its tablets have more than this to apply between them.
const UNAPPLIED_BYTES_MAX: u64 = 8 << 20;

impl Storage {
    /// Queues a batch on its tablets, which apply it in parallel. It never waits for them.
    pub fn dispatch(self: &Arc<Self>, batch: FeedBatch) {
        let position = self.position();
        let new = batch.entries.into_iter().filter(|new| new.tso > position);
        let idle: Vec<_> = new.map(|entry| self.dispatch_entry(entry)).collect();
        idle.into_iter().for_each(|tablets| self.work(tablets));
        self.advance_to(batch.through.max(position));
    }

    /// Returns the tablets that need a worker.
    fn dispatch_entry(&self, mut entry: FeedEntry) -> Vec<Arc<Tablet>> {
        let (tso, mut idle) = (entry.tso, Vec::new());
        let is_wanted = entry.commits.iter().any(|c| c.holding != Holding::All);
        let mut committed = HashMap::new();
        for commit in entry.take_commits() {
            let find = |id| {
                let commit = || self.staging.commit(id, tso, is_wanted);
                committed.entry(id).or_insert_with(commit).clone()
            };
            idle.extend(self.enqueue(commit.tablet, Job::commit(tso, commit, find)));
        }
        let mut enqueue = |id, task| idle.extend(self.enqueue(id, Job { tso, task }));
        for (id, version) in entry.required {
            enqueue(id, Task::Reach(version));
        }
        let is_here = |id| self.tablet(id).is_some();
        for (id, through) in entry.cleaned.into_iter().filter(|(id, _)| is_here(*id)) {
            enqueue(id, Task::Clean(through));
        }
        let mut dropped = entry.dropped;
        if let Some(kept) = entry.kept.map(HashSet::<_>::from_iter) {
            let known = self.all_tablets().into_iter().map(|tablet| tablet.id());
            dropped.extend(known.filter(|id| !kept.contains(id)));
        }
        for id in dropped.into_iter().filter(|id| is_here(*id)) {
            enqueue(id, Task::Drop);
        }
        idle
    }

    /// Runs the workers of these tablets, which take turns. Readers wait for their states.
    pub fn work(self: &Arc<Self>, tablets: Vec<Arc<Tablet>>) {
        let threads = tablets.len().min(*THREADS_PER_ENTRY);
        let ready = Arc::new(Mutex::new(VecDeque::from(tablets)));
        for ready in std::iter::repeat_n(ready, threads) {
            drop(self.spawn(move |storage| {
                let next = || ready.lock().pop_front();
                while !storage.stopping.is_cancelled()
                    && let Some(tablet) = next()
                {
                    match tablet.work(storage.context()) {
                        Progress::Continue => ready.lock().push_back(tablet),
                        Progress::Stop => {}
                        Progress::Stalled(need) => {
                            let stalled = storage.stall_sender.send((tablet, need));
                            stalled.map_err(Error::internal)?;
                        }
                    }
                }
                Ok(())
            }));
        }
    }

    /// Waits until a write's tablets are near enough to their commits to take it. Only the commits
    /// that are queued by now are waited for, so the wait has an end.
    ///
    /// It fails if a tablet is damaged, since rows that nobody could read must not be acknowledged.
    pub async fn admit(&self, write: &StagedWrite) -> Result<()> {
        let unapplied_max = UNAPPLIED_BYTES_MAX / write.shares.len().max(1) as u64;
        for tablet in write.shares.keys().filter_map(|id| self.tablet(*id)) {
            if tablet.unapplied_bytes() > unapplied_max {
                tablet.caught_up(Tso::MAX, is_unsound).await;
            }
            match tablet.health() {
                Health::Damaged(cause) => return Err(cause),
                Health::Behind if self.staging.is_full_of_stalled_writes() => bail!(
                    Unavailable,
                    "the replica of tablet {} is too far behind its commits",
                    tablet.id()
                ),
                Health::Behind | Health::Sound => {}
            }
        }
        Ok(())
    }
}
