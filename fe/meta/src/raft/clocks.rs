//! The cluster's time. A TSO never goes back, so one stamp from a clock that is a year ahead would
//! spoil every later one. A clock is therefore believed only while it is near a majority's.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use freshet_types::Tso;

use super::Meta;
use super::types::NodeId;

const SKEW_MAX: Duration = Duration::from_secs(1);
const READING_AGE_MAX: Duration = Duration::from_secs(10);

/// A peer's clock, carried forward by this machine's monotonic one. So a jump of this machine's
/// wall clock shows at once.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    clock: Tso,
    taken: Instant,
}

impl Reading {
    /// From a reply that has just arrived, to a call sent at `sent`. A slow one tells too little.
    pub fn new(clock: Tso, sent: Instant) -> Option<Self> {
        let round_trip = sent.elapsed();
        let taken = sent + round_trip / 2;
        (round_trip <= SKEW_MAX).then_some(Self { clock, taken })
    }

    pub fn now(self) -> Option<Tso> {
        let age = self.taken.elapsed();
        (age < READING_AGE_MAX).then(|| self.clock.plus(age))
    }
}

impl Meta {
    /// This machine's clock, unless it is wrong and another frontend's is right.
    pub fn wall_clock(&self) -> DateTime<Utc> {
        if self.is_alone() {
            return Utc::now();
        }
        let believed = self.believed_clocks();
        let is_right = believed.iter().any(|(id, _)| *id == self.id);
        let better = believed.first().filter(|_| !is_right);
        let better = better.and_then(|(_, clock)| DateTime::from_timestamp_millis(clock.unix_ms()));
        better.unwrap_or_else(Utc::now)
    }

    /// [`Self::wall_clock`] as a TSO.
    pub fn now(&self) -> Tso {
        Tso::first_of(self.wall_clock().timestamp_millis())
    }

    /// This machine's clock, if a commit may be stamped with it.
    pub(super) fn stamp(&self) -> Option<Tso> {
        if self.is_alone() {
            return Some(Tso::from_clock());
        }
        let mut believed = self.believed_clocks().into_iter();
        believed.find_map(|(id, clock)| (id == self.id).then_some(clock))
    }

    pub(super) fn believed_clocks(&self) -> Vec<(NodeId, Tso)> {
        let read = |id| match id == self.id {
            true => (id, Some(Tso::from_clock())),
            false => (id, self.peers.clock(id)),
        };
        near_a_majority(&Vec::from_iter(self.membership().voter_ids().map(read)))
    }
}

fn near_a_majority(voters: &[(NodeId, Option<Tso>)]) -> Vec<(NodeId, Tso)> {
    let known = || {
        voters
            .iter()
            .filter_map(|(id, clock)| Some((*id, (*clock)?)))
    };
    let is_believed = |(_, clock): &(NodeId, Tso)| {
        let is_near =
            |(_, other): &(NodeId, Tso)| clock.max(other) <= &clock.min(other).plus(SKEW_MAX);
        known().filter(is_near).count() * 2 > voters.len()
    };
    known().filter(is_believed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn believed(clocks_ms: &[Option<i64>]) -> Vec<NodeId> {
        let voters = (0..).zip(clocks_ms.iter().map(|ms| ms.map(Tso::first_of)));
        let believed = near_a_majority(&Vec::from_iter(voters));
        believed.into_iter().map(|(id, _)| id).collect()
    }

    #[test]
    fn a_clock_is_believed_only_near_a_majority() {
        assert_eq!(believed(&[Some(5)]), [0]);
        assert_eq!(believed(&[Some(0), Some(1_000), None]), [0, 1]);
        assert_eq!(believed(&[Some(9_000), Some(100), Some(0)]), [1, 2]);
        assert_eq!(believed(&[Some(0), Some(9_000), Some(9_100)]), [1, 2]);
        assert!(believed(&[Some(0), Some(1_001), None]).is_empty());
        assert!(believed(&[Some(0), None, None]).is_empty());
        assert!(believed(&[Some(0), Some(0), Some(9_000), Some(9_000)]).is_empty());
    }
}
