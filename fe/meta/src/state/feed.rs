//! Each backend's ordered feed of the commits that touch its tablets.
//!
//! An entry is kept until its backend has made it durable, so the feed grows with what backends
//! hold in memory and not with history.

use std::ops::Bound;
use std::sync::Arc;

use freshet_common::frontend::{FeedBatch, FeedEntry};
use freshet_common::{BackendId, Result, Tso, bail};

use super::State;

const BATCH_ENTRIES_MAX: usize = 1024;

impl State {
    /// The next entries for a backend that has seen everything through `after`.
    pub fn feed_after(&self, backend: BackendId, after: Tso) -> Result<FeedBatch> {
        let Some(entry) = self.backend(backend) else {
            bail!(AccessDenied, "backend {backend} is not in this cluster");
        };
        if after < entry.forgotten_through {
            bail!(
                Damaged,
                "backend {backend} has lost commits after TSO {after} that it had called durable"
            );
        }
        let unseen = self.feed_between(backend, after, Tso::MAX);
        let entries: Vec<_> = unseen.take(BATCH_ENTRIES_MAX).cloned().collect();
        let through = match entries.last() {
            Some(last) if entries.len() == BATCH_ENTRIES_MAX => last.tso,
            _ => self.last_tso(),
        };
        Ok(FeedBatch { entries, through })
    }

    /// Whether [`super::Command::ForgetFeed`] would forget anything.
    pub fn has_feed_through(&self, backend: BackendId, through: Tso) -> bool {
        self.feed_between(backend, Tso::ZERO, through)
            .next()
            .is_some()
    }

    pub(super) fn forget_feed(&mut self, backend: BackendId, through: Tso) {
        let durable = self.feed_between(backend, Tso::ZERO, through);
        let durable: Vec<_> = durable.map(|entry| entry.tso).collect();
        for tso in &durable {
            self.feed.remove(&(backend, *tso));
        }
        if let (Some(newest), Some(entry)) = (durable.last(), self.backends.get_mut(&backend)) {
            Arc::make_mut(entry).forgotten_through = *newest;
        }
    }

    /// The entry that the command being applied sends to a backend.
    pub(super) fn feed_entry(&mut self, backend: BackendId) -> &mut FeedEntry {
        let tso = self.last_tso();
        let entry = Arc::make_mut(self.feed.entry((backend, tso)).or_default());
        entry.tso = tso;
        entry
    }

    fn feed_between(
        &self,
        backend: BackendId,
        after: Tso,
        through: Tso,
    ) -> impl Iterator<Item = &FeedEntry> {
        let keys = (
            Bound::Excluded((backend, after)),
            Bound::Included((backend, through)),
        );
        self.feed.range(keys).map(|(_, entry)| &**entry)
    }
}
