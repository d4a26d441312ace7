//! Moving everything that has been dispatched into manifests, so that the log and the frontends can
//! forget it.
//!
//! A crash at any step leaves manifests that are ahead of the durable position, and the replay
//! skips what they already hold. A stalled tablet holds nothing up: its jobs go into the log with
//! the position.

use std::thread;

use freshet_common::replica::Health;
use freshet_common::{Error, Result, Tso};
use parking_lot::Mutex;

use crate::stage::Checkpoint;
use crate::storage::Storage;

const PARALLEL_SAVES_MAX: usize = 4;
/// A checkpoint spills undecided writes above this fraction of the largest write that is logged.
const SPILLED_WRITE_DIVISOR: usize = 16;

impl Storage {
    pub fn checkpoint(&self) -> Result<()> {
        let _checkpointing = self.checkpointing.lock();
        let purge_below = self.staging.begin_checkpoint();
        let through = self.position();
        self.staging.expire(through);
        let checkpoint = self.save_tablets(through)?;
        let spill_bytes = self.settings.logged_write_bytes_max / SPILLED_WRITE_DIVISOR;
        self.staging
            .finish_checkpoint(purge_below, &checkpoint, &self.segments, spill_bytes)?;
        self.remove_gone_tablets(through)?;
        self.segments.sweep();
        Ok(())
    }

    pub fn save_tablets(&self, through: Tso) -> Result<Checkpoint> {
        let tablets = self.all_tablets();
        let unsound = tablets.iter().filter(|t| t.health() != Health::Sound);
        let stalled_max = self.settings.feed_commits_max / unsound.count().max(1);
        let unsaved = Mutex::new(tablets);
        let next = || unsaved.lock().pop();
        let stalled = Mutex::new(Vec::new());
        let save = || {
            while let Some(tablet) = next() {
                let jobs = tablet.save(through, stalled_max, self.context())?;
                if !jobs.is_empty() {
                    stalled.lock().push((tablet.id(), jobs));
                }
            }
            Ok::<_, Error>(())
        };
        thread::scope(|scope| {
            let threads = [(); PARALLEL_SAVES_MAX].map(|()| scope.spawn(save));
            let mut threads = threads.into_iter();
            threads.try_for_each(|thread| thread.join().expect("saving a tablet panicked"))
        })?;
        let stalled = stalled.into_inner();
        Ok(Checkpoint { through, stalled })
    }
}
