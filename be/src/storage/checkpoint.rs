//! Checkpoints, which save every tablet so that the log and the frontends can forget old commits.
//!
//! The `service` takes one at intervals, and sooner if memory or the log fills up. The steps are:
//!
//! 1. Note the feed position.
//! 2. Have each tablet apply its queue, write its memtable to files and replace its manifest.
//! 3. Record the position in the log, and purge the writes that it covers.
//! 4. Delete the files that nothing refers to any more.
//!
//! A crash between steps leaves manifests that are ahead of the recorded position. That is
//! harmless, because a tablet skips the replayed commits that it already has. A stalled tablet does
//! not hold a checkpoint back: its unapplied ops are stored in the log with the position.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, thread};

use freshet_api::backend::ReplicaHealth;
use freshet_types::{Result, Tso};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Storage;
use crate::resources::catch_panic;
use crate::tablet::{Tablet, TabletOp, TabletState, save_all};
use crate::wal::WalCheckpoint;

const PARALLEL_SAVES_MAX: usize = 4;
/// The most tablets that share one sync of their segments and one of the manifests' directory.
const TABLETS_PER_SAVE_MAX: usize = 256;
/// A checkpoint moves an undecided write into files if its fragments average more than
/// `logged_write_bytes_max` divided by this.
const SPILLED_WRITE_DIVISOR: usize = 16;

impl Storage {
    /// Whether the memtables, the log or the feed have grown enough to need an early checkpoint.
    pub fn needs_checkpoint(&self) -> bool {
        self.staging.needs_checkpoint()
            || self.inline.unsaved_bytes.load(Ordering::Relaxed)
                >= self.inline_bytes_per_checkpoint()
            || self.memtables.bytes() > self.quotas.memtables() / 2
    }

    /// Takes a checkpoint. It blocks. A failed checkpoint loses nothing, and can be tried again.
    pub fn checkpoint(&self) -> Result<()> {
        catch_panic(|| self.try_checkpoint()).inspect_err(|cause| {
            self.failures.checkpoints.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("a checkpoint failed: {cause}");
        })
    }

    fn try_checkpoint(&self) -> Result<()> {
        let _checkpointing = self.checkpointing.lock();
        let purge_below = self.staging.begin_checkpoint();
        let inline_bytes = self.inline.unsaved_bytes.load(Ordering::Relaxed);
        let through = self.feed_position();
        self.staging.expire(through);
        let checkpoint = self.save_tablets(through)?;
        let ops = checkpoint.stalled.iter().flat_map(|(_, ops)| ops);
        let unapplied = ops.flat_map(TabletOp::write_ids).collect();
        let spill_bytes = self.settings.logged_write_bytes_max / SPILLED_WRITE_DIVISOR;
        self.staging.finish_checkpoint(
            purge_below,
            &checkpoint,
            &unapplied,
            &self.segments,
            spill_bytes,
        )?;
        self.inline
            .unsaved_bytes
            .fetch_sub(inline_bytes, Ordering::Relaxed);
        self.remove_erased_tablets(through)?;
        self.segments.sweep();
        Ok(())
    }

    /// Saves every tablet, and returns the checkpoint that the log must then record.
    pub fn save_tablets(&self, through: Tso) -> Result<WalCheckpoint<TabletOp>> {
        let tablets = self.all_tablets();
        let unhealthy = tablets
            .iter()
            .filter(|t| t.health() != ReplicaHealth::Healthy);
        let stalled_max = self.settings.feed_commits_max / unhealthy.count().max(1);
        let group_size = tablets.len().div_ceil(PARALLEL_SAVES_MAX);
        let groups = Mutex::new(tablets.chunks(group_size.clamp(1, TABLETS_PER_SAVE_MAX)));
        let save = |group| save_all(group, &self.manifests, through, stalled_max, self.context());
        let save_rest = || Vec::from_iter(std::iter::from_fn(|| groups.lock().next()).map(save));
        let outcomes = thread::scope(|scope| {
            let threads = [(); PARALLEL_SAVES_MAX].map(|()| scope.spawn(save_rest));
            threads.map(|thread| thread.join().expect("saving a tablet panicked"))
        });
        let stalled = outcomes.into_iter().flatten().flatten_ok().try_collect()?;
        Ok(WalCheckpoint { through, stalled })
    }

    /// Durably replaces a tablet's state with a copy. Copies that arrive while a save is running
    /// are saved together by the next one.
    pub async fn install(self: &Arc<Self>, tablet: Arc<Tablet>, copy: TabletState) -> Result<()> {
        let install = move |storage: &Self| {
            tablet.install(copy);
            storage.installed.lock().push(Arc::clone(&tablet));
            let saving = storage.saving_installed.lock();
            let waiting = mem::take(&mut *storage.installed.lock());
            // The error may belong to another tablet, and another caller's save of this tablet may
            // have failed. So save this one again, which costs nothing if it is durable.
            let _ = storage.save(&waiting);
            drop(saving);
            storage.save(&[tablet])
        };
        self.run_blocking(install).await
    }

    /// Saves the manifests of some tablets, without taking a checkpoint.
    pub fn save(&self, tablets: &[Arc<Tablet>]) -> Result<()> {
        save_all(
            tablets,
            &self.manifests,
            Tso::ZERO,
            usize::MAX,
            self.context(),
        )
        .map(drop)
    }
}
