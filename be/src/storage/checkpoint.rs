//! Moving everything that has been dispatched into manifests, so that the log and the frontends can
//! forget it.
//!
//! A crash at any step leaves manifests that are ahead of the durable position, and the replay
//! skips what they already hold. A stalled tablet holds nothing up: its jobs go into the log with
//! the position.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, thread};

use freshet_api::backend::Health;
use freshet_types::{Result, Tso};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Storage;
use crate::resources::catch_panic;
use crate::tablet::{Job, State, Tablet, save_all};
use crate::wal::Checkpoint;

const PARALLEL_SAVES_MAX: usize = 4;
/// The tablets that share one sync of their segments and one of their manifests' directory.
const TABLETS_PER_SAVE_MAX: usize = 256;
/// A checkpoint spills undecided writes above this fraction of the largest write that is logged.
const SPILLED_WRITE_DIVISOR: usize = 16;

impl Storage {
    /// Whether memory or the log calls for a checkpoint before its time.
    pub fn needs_checkpoint(&self) -> bool {
        self.staging.needs_checkpoint() || self.memtables.bytes() > self.quotas.memtables() / 2
    }

    /// One that fails loses nothing, and can be tried again.
    pub fn checkpoint(&self) -> Result<()> {
        catch_panic(|| self.try_checkpoint()).inspect_err(|cause| {
            self.failures.checkpoints.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("a checkpoint failed: {cause}");
        })
    }

    fn try_checkpoint(&self) -> Result<()> {
        let _checkpointing = self.checkpointing.lock();
        let purge_below = self.staging.begin_checkpoint();
        let through = self.position();
        self.staging.expire(through);
        let checkpoint = self.save_tablets(through)?;
        let jobs = checkpoint.stalled.iter().flat_map(|(_, jobs)| jobs);
        let unapplied = jobs.flat_map(Job::write_ids).copied().collect();
        let spill_bytes = self.settings.logged_write_bytes_max / SPILLED_WRITE_DIVISOR;
        self.staging.finish_checkpoint(
            purge_below,
            &checkpoint,
            &unapplied,
            &self.segments,
            spill_bytes,
        )?;
        self.remove_gone_tablets(through)?;
        self.segments.sweep();
        Ok(())
    }

    pub fn save_tablets(&self, through: Tso) -> Result<Checkpoint<Job>> {
        let tablets = self.all_tablets();
        let unsound = tablets.iter().filter(|t| t.health() != Health::Sound);
        let stalled_max = self.settings.feed_commits_max / unsound.count().max(1);
        let group_size = tablets.len().div_ceil(PARALLEL_SAVES_MAX);
        let groups = Mutex::new(tablets.chunks(group_size.clamp(1, TABLETS_PER_SAVE_MAX)));
        let save = |group| save_all(group, &self.manifests, through, stalled_max, self.context());
        let save_rest = || Vec::from_iter(std::iter::from_fn(|| groups.lock().next()).map(save));
        let outcomes = thread::scope(|scope| {
            let threads = [(); PARALLEL_SAVES_MAX].map(|()| scope.spawn(save_rest));
            threads.map(|thread| thread.join().expect("saving a tablet panicked"))
        });
        let stalled = outcomes.into_iter().flatten().flatten_ok().try_collect()?;
        Ok(Checkpoint { through, stalled })
    }

    /// Durably puts a copy in place of a tablet's state. Copies that end during a save share the next.
    pub async fn install(self: &Arc<Self>, tablet: Arc<Tablet>, copy: State) -> Result<()> {
        let install = move |storage: &Self| {
            tablet.install(copy);
            storage.installed.lock().push(Arc::clone(&tablet));
            let saving = storage.saving_installed.lock();
            let waiting = mem::take(&mut *storage.installed.lock());
            // Whoever saved this tablet may have failed. Saving it again tells, and is free if not.
            let _ = storage.save(&waiting);
            drop(saving);
            storage.save(&[tablet])
        };
        self.attempt(install).await
    }

    /// Saves some tablets, between checkpoints.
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
