//! The commit feeds: for each backend, the ordered list of the commits that touch its tablets.
//!
//! The feed is how a backend learns that a write has committed, and how it gets inline rows. It also
//! learns there that a tablet was dropped, must be copied, or had its binlog purged. Commands
//! append to it, and a frontend serves it to the backend with [`MetaState::feed_after`].
//!
//! An entry is kept until its backend has made it durable, so a feed grows with what the backend
//! holds in memory and not with history. The feed of a backend that stays away is *condensed*: each
//! series of commits whose writes it does not have becomes one order to copy the tablet. A commit
//! whose write it does have is never left out, since that may turn out to be the last copy. Inline
//! rows are likewise kept for the replicas that were ready for them, which are a majority.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use freshet_api::frontend::{FeedBatch, FeedEntry, TabletCommit, WritePresence};
use freshet_types::schema::IndexColumns;
use freshet_types::{BackendId, Result, TabletId, Tso, bail};

use super::MetaState;

const BATCH_ENTRIES_MAX: usize = 1024;
/// A batch takes no more entries once it holds this many tablet commits.
const BATCH_COMMITS_MAX: usize = 16_384;
/// It also takes no more once its inline rows are this large.
const BATCH_BYTES_MAX: usize = 4 << 20;

impl MetaState {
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
        let (mut entries, mut commits, mut through) = (Vec::new(), 0, self.last_tso());
        let mut bytes = 0;
        for entry in self.feed_between(backend, after, Tso::MAX) {
            entries.push(entry.clone());
            commits += entry.commits.len();
            bytes += entry
                .commits
                .iter()
                .map(TabletCommit::inline_bytes)
                .sum::<usize>();
            if entries.len() == BATCH_ENTRIES_MAX
                || commits >= BATCH_COMMITS_MAX
                || bytes >= BATCH_BYTES_MAX
            {
                through = entry.tso;
                break;
            }
        }
        Ok(FeedBatch { entries, through })
    }

    /// Whether [`super::MetaCommand::ForgetFeed`] would drop any entry.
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

    /// Counts the missed commits and the drops that condensing would remove. It stops counting once
    /// it has reached `limit`.
    pub(super) fn missed_in_feed(&self, backend: BackendId, through: Tso, limit: usize) -> usize {
        let mut count = 0;
        for entry in self.feed_between(backend, Tso::ZERO, through) {
            count += missed_commits(entry)
                .map(TabletCommit::weight)
                .sum::<usize>();
            count += entry.dropped.len();
            if count >= limit {
                break;
            }
        }
        count
    }

    /// The size of the inline rows that condensing the whole feed would remove.
    pub(super) fn missed_inline_bytes(&self, backend: BackendId) -> usize {
        let entries = self.feed_between(backend, Tso::ZERO, Tso::MAX);
        entries
            .flat_map(missed_commits)
            .map(TabletCommit::inline_bytes)
            .sum()
    }

    /// Condenses a backend's feed up to `through`.
    ///
    /// The backend may already have been sent some of these entries. So the order to copy a tablet
    /// goes in the entry of the last commit that it replaces, where the backend cannot skip it.
    pub(super) fn condense_feed(&mut self, backend: BackendId, through: Tso) {
        let kept: BTreeSet<_> = self.tablets_on(backend).collect();
        let old = self.feed_between(backend, Tso::ZERO, through);
        let old: Vec<_> = old.cloned().collect();
        // The entries are visited newest first. `copied` holds the tablets whose next step is a
        // copy, which also covers the earlier commits that they missed.
        let mut copied = BTreeSet::<TabletId>::new();
        let mut purged = BTreeSet::<TabletId>::new();
        let mut indexed = BTreeSet::<TabletId>::new();
        for entry in old.into_iter().rev() {
            let mut new = FeedEntry {
                tso: entry.tso,
                ..FeedEntry::default()
            };
            let mut missed = entry.catch_up_to;
            for commit in entry.commits {
                if commit.presence == WritePresence::Elsewhere {
                    missed.push((commit.tablet, entry.tso));
                } else if kept.contains(&commit.tablet) {
                    copied.remove(&commit.tablet);
                    new.commits.push(commit);
                }
            }
            missed.retain(|(id, _)| kept.contains(id) && copied.insert(*id));
            if !new.commits.is_empty() {
                new.schemas = entry.schemas;
            }
            new.catch_up_to = missed;
            new.purged = entry.purged;
            (new.purged).retain(|(id, _)| kept.contains(id) && purged.insert(*id));
            new.indexes = entry.indexes;
            new.indexes.retain_mut(|(_, tablets)| {
                tablets.retain(|id| kept.contains(id) && indexed.insert(*id));
                !tablets.is_empty()
            });
            let key = (backend, entry.tso);
            if new.commits.is_empty()
                && new.indexes.is_empty()
                && new.catch_up_to.is_empty()
                && new.purged.is_empty()
            {
                self.feed.remove(&key);
            } else {
                self.feed.insert(key, Arc::new(new));
            }
        }
        self.feed_entry(backend).kept = Some(kept.into_iter().collect());
    }

    /// Tells a backend which indexes some of its tablets have from now on.
    pub(super) fn send_indexes(
        &mut self,
        backend: BackendId,
        tablets: BTreeSet<TabletId>,
        indexes: Arc<[IndexColumns]>,
    ) {
        let lists = &mut self.feed_entry(backend).indexes;
        // One statement may change the indexes several times, and only its last list counts.
        lists.retain_mut(|(_, earlier)| {
            earlier.retain(|id| !tablets.contains(id));
            !earlier.is_empty()
        });
        lists.push((indexes, tablets.into_iter().collect()));
    }

    /// The feed entry that the command being applied sends to a backend. It is created if need be.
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

fn missed_commits(entry: &FeedEntry) -> impl Iterator<Item = &TabletCommit> {
    let commits = entry.commits.iter();
    commits.filter(|commit| commit.presence == WritePresence::Elsewhere)
}
