//! Counting binlog records by commit, which sizes a stream's next batch and its backlog.

use std::collections::BTreeMap;
use std::time::Duration;

use freshet_types::{TabletId, Tso};

/// Asks about a tablet's records with `after < TSO <= version`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tablet: TabletId,
    pub version: Tso,
    pub after: Tso,
    /// Commits are listed until they hold more records than this.
    pub listed_max: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Of all the commits, listed or not.
    pub records: u64,
    /// The records of each of the first commits. None has zero.
    pub first: BTreeMap<Tso, u64>,
}

impl Census {
    pub fn of_commit(tso: Tso, records: u64) -> Self {
        Self {
            records,
            first: (records > 0)
                .then_some((tso, records))
                .into_iter()
                .collect(),
        }
    }

    pub fn oldest(&self) -> Option<Tso> {
        self.first.keys().next().copied()
    }

    /// Of the oldest record, or zero.
    pub fn age(&self, now_ms: i64) -> Duration {
        let age_ms = self.oldest().map_or(0, |tso| now_ms - tso.unix_ms());
        Duration::from_millis(age_ms.max(0) as u64)
    }

    /// Of those that are listed.
    pub fn newest(&self) -> Option<Tso> {
        self.first.keys().next_back().copied()
    }

    /// The first commit that takes the count above `records_max`.
    fn first_past(&self, records_max: u64) -> Option<Tso> {
        if self.records <= records_max {
            return None;
        }
        let mut sum = 0;
        self.first.iter().find_map(|(tso, records)| {
            sum += records;
            (sum > records_max).then_some(*tso)
        })
    }

    /// Adds other records. Both lists were cut at `listed_max`, and so is the result: beyond that,
    /// one of them may lack a commit.
    pub fn add(&mut self, other: Self, listed_max: u64) {
        self.records += other.records;
        for (tso, records) in other.first {
            *self.first.entry(tso).or_default() += records;
        }
        if let Some(last) = self.first_past(listed_max) {
            self.first.split_off(&last.next());
        }
    }

    /// The last commit of a batch of at most `records_max` records, or of one commit. `None` if
    /// that is all of them. The list must not have been cut below `records_max`.
    pub fn batch_end(&self, records_max: u64) -> Option<Tso> {
        let past = self.first_past(records_max)?;
        match self.first.range(..past).next_back() {
            Some((end, _)) => Some(*end),
            None => (self.first[&past] < self.records).then_some(past),
        }
    }
}
