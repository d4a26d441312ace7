//! Counts of binlog records by commit. A frontend uses them to size a stream's next batch and to
//! report its backlog.

use std::collections::BTreeMap;
use std::time::Duration;

use freshet_types::{TabletId, Tso};

/// Asks for the number of a tablet's binlog records with `after < TSO <= version`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordCountRequest {
    pub tablet: TabletId,
    pub version: Tso,
    pub after: Tso,
    /// The answer lists commits one by one until they hold more records than this.
    pub listed_max: u64,
}

/// The number of binlog records in a range of commits, for one tablet or summed over several.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordCounts {
    /// The number of records in all the commits, whether or not they are listed.
    pub records: u64,
    /// The number of records in each of the oldest commits. Commits with no record are left out.
    pub first_commits: BTreeMap<Tso, u64>,
}

impl RecordCounts {
    pub fn of_commit(tso: Tso, records: u64) -> Self {
        Self {
            records,
            first_commits: (records > 0)
                .then_some((tso, records))
                .into_iter()
                .collect(),
        }
    }

    pub fn oldest(&self) -> Option<Tso> {
        self.first_commits.keys().next().copied()
    }

    /// The age of the oldest record, or zero if there is none.
    pub fn age(&self, now_ms: i64) -> Duration {
        let age_ms = self.oldest().map_or(0, |tso| now_ms - tso.unix_ms());
        Duration::from_millis(age_ms.max(0) as u64)
    }

    /// The newest of the listed commits.
    pub fn newest(&self) -> Option<Tso> {
        self.first_commits.keys().next_back().copied()
    }

    /// The first commit that takes the count above `records_max`.
    fn first_past(&self, records_max: u64) -> Option<Tso> {
        if self.records <= records_max {
            return None;
        }
        let mut sum = 0;
        self.first_commits.iter().find_map(|(tso, records)| {
            sum += records;
            (sum > records_max).then_some(*tso)
        })
    }

    /// Adds the counts of other records, such as another tablet's. Both lists were truncated at
    /// `listed_max`, and so is the result, because past that point one list may be missing a
    /// commit.
    pub fn add(&mut self, other: Self, listed_max: u64) {
        self.records += other.records;
        for (tso, records) in other.first_commits {
            *self.first_commits.entry(tso).or_default() += records;
        }
        if let Some(last) = self.first_past(listed_max) {
            self.first_commits.split_off(&last.next());
        }
    }

    /// The last commit of the next batch. A batch holds whole commits with at most `records_max`
    /// records in all, but always at least one commit. Returns `None` if the batch would hold every
    /// commit. The list must not have been truncated below `records_max`.
    pub fn batch_end(&self, records_max: u64) -> Option<Tso> {
        let past = self.first_past(records_max)?;
        match self.first_commits.range(..past).next_back() {
            Some((end, _)) => Some(*end),
            None => (self.first_commits[&past] < self.records).then_some(past),
        }
    }
}
