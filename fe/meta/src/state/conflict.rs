//! Detects write conflicts, by tablet or by key.
//!
//! Concurrency control is optimistic. A tablet's version is the TSO of the last commit that wrote
//! to it. `UPDATE`, `DELETE` and `MERGE` commit on the condition that what they write has not
//! changed since the version that they read. A tablet that a statement only reads is not checked.
//! An `INSERT` or a load never conflicts, unless it is a partial update that may not add keys.
//!
//! The state machine knows no key of a staged write, so such a write requires the tablet to be at
//! the very version that it read. An inline write names its keys by their hashes. The commits since
//! its version are usually still in the feeds, with the hashes of their own inline rows, so the
//! check compares the two and needs no state of its own.
//!
//! Either check may refuse a commit that changed other keys, but never accepts a conflict. After a
//! refusal the frontend takes a write lock and has the backends compare the rows themselves.

use freshet_api::frontend::TabletCommit;
use freshet_types::schema::ColumnType;
use freshet_types::{TabletId, Tso};
use serde::{Deserialize, Serialize};

use super::MetaState;
use super::catalog::TabletEntry;
use super::outcome::CommandOutcome;

/// The most work that checking one commit's keys may take, in keys compared. Every frontend must
/// reach the same outcome, so this and the next constant cannot change within a cluster version.
const COMPARISONS_MAX: usize = 1 << 16;
/// Finding a commit in a feed counts as this many comparisons.
const COMPARISONS_PER_COMMIT: usize = 16;

/// Keys of one tablet that no commit may have written since they were read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequiredKeys {
    pub tablet: TabletId,
    /// The types that the key columns had when the keys were hashed.
    pub types: Vec<ColumnType>,
    /// Each key's hash, with the version of the tablet at which it was read. The hashes ascend.
    pub keys: Vec<(u64, Tso)>,
}

impl MetaState {
    /// Returns the outcome to refuse a commit with, if a tablet that it writes conditionally has
    /// been dropped, or if what it requires may have changed.
    pub(crate) fn check_conflicts(
        &self,
        versions: &[(TabletId, Tso)],
        keys: &[RequiredKeys],
    ) -> Option<CommandOutcome> {
        for (id, version) in versions {
            match self.writable_tablet(*id) {
                None => return Some(CommandOutcome::PartitionDropped),
                Some(tablet) if tablet.version != *version => {
                    return Some(CommandOutcome::Outdated);
                }
                Some(_) => {}
            }
        }
        let mut comparisons_left = COMPARISONS_MAX;
        for required in keys {
            let Some(tablet) = self.writable_tablet(required.tablet) else {
                return Some(CommandOutcome::PartitionDropped);
            };
            if self
                .prove_unchanged(tablet, required, &mut comparisons_left)
                .is_none()
            {
                return Some(CommandOutcome::Outdated);
            }
        }
        None
    }

    /// Walks back through a tablet's commits. Returns `None` if one of them wrote a required key
    /// after it was read, or may have: it was staged, has left the feeds or is too far back.
    fn prove_unchanged(
        &self,
        tablet: &TabletEntry,
        required: &RequiredKeys,
        comparisons_left: &mut usize,
    ) -> Option<()> {
        let RequiredKeys { types, keys, .. } = required;
        let oldest_read = keys.iter().map(|(_, read)| *read).min();
        let mut version = tablet.version;
        while oldest_read.is_some_and(|read| read < version) {
            let commit = self.commit_in_feeds(required.tablet, tablet, version)?;
            let was_read_before = |hash: &u64| {
                let found = keys.binary_search_by_key(hash, |(hash, _)| *hash);
                found.is_ok_and(|at| keys[at].1 < version)
            };
            for write in &commit.writes {
                let rows = write.inline()?;
                let comparisons = COMPARISONS_PER_COMMIT + rows.key_hashes().len();
                *comparisons_left = comparisons_left.checked_sub(comparisons)?;
                if !rows.key_types().eq(types.iter().copied())
                    || rows.key_hashes().iter().any(was_read_before)
                {
                    return None;
                }
            }
            version = commit.previous;
        }
        Some(())
    }

    fn commit_in_feeds(
        &self,
        id: TabletId,
        tablet: &TabletEntry,
        tso: Tso,
    ) -> Option<&TabletCommit> {
        tablet.replicas.iter().find_map(|replica| {
            let entry = self.feed.get(&(replica.backend, tso))?;
            entry.commits.iter().find(|commit| commit.tablet == id)
        })
    }
}
