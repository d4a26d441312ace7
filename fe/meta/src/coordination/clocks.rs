//! Decides which frontends' clocks can be trusted.
//!
//! A TSO never goes back, so one proposal from a clock that is a year ahead would spoil every later
//! TSO. A clock is therefore trusted only while it is near the clocks of a majority of the voters.

use std::time::{Duration, Instant};

use freshet_types::Tso;

use crate::raft::NodeId;

const SKEW_MAX: Duration = Duration::from_secs(1);
const READING_AGE_MAX: Duration = Duration::from_secs(10);

/// A reading of a peer's clock, which is advanced by this machine's monotonic clock. So a jump of
/// this machine's wall clock shows up at once as a difference from the peer.
#[derive(Clone, Copy)]
pub(crate) struct ClockReading {
    clock: Tso,
    taken: Instant,
}

impl ClockReading {
    /// Makes a reading from a reply that has just arrived, to a call that was sent at `sent`.
    /// Returns `None` if the round trip was too slow to tell when the clock was read.
    pub fn new(clock: Tso, sent: Instant) -> Option<Self> {
        let round_trip = sent.elapsed();
        let taken = sent + round_trip / 2;
        (round_trip <= SKEW_MAX).then_some(Self { clock, taken })
    }

    /// What the peer's clock reads now, or `None` if the reading is too old.
    pub fn now(self) -> Option<Tso> {
        let age = self.taken.elapsed();
        (age < READING_AGE_MAX).then(|| self.clock.plus(age))
    }
}

/// The voters whose clocks are within [`SKEW_MAX`] of a majority's, counting their own.
pub(crate) fn near_a_majority(voters: &[(NodeId, Option<Tso>)]) -> Vec<(NodeId, Tso)> {
    let known = || {
        voters
            .iter()
            .filter_map(|(id, clock)| Some((*id, (*clock)?)))
    };
    let is_trusted = |(_, clock): &(NodeId, Tso)| {
        let is_near =
            |(_, other): &(NodeId, Tso)| clock.max(other) <= &clock.min(other).plus(SKEW_MAX);
        known().filter(is_near).count() * 2 > voters.len()
    };
    known().filter(is_trusted).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trusted(clocks_ms: &[Option<i64>]) -> Vec<NodeId> {
        let voters = (0..).zip(clocks_ms.iter().map(|ms| ms.map(Tso::first_of)));
        let trusted = near_a_majority(&Vec::from_iter(voters));
        trusted.into_iter().map(|(id, _)| id).collect()
    }

    #[test]
    fn a_clock_is_trusted_only_near_a_majority() {
        assert_eq!(trusted(&[Some(5)]), [0]);
        assert_eq!(trusted(&[Some(0), Some(1_000), None]), [0, 1]);
        assert_eq!(trusted(&[Some(9_000), Some(100), Some(0)]), [1, 2]);
        assert_eq!(trusted(&[Some(0), Some(9_000), Some(9_100)]), [1, 2]);
        assert!(trusted(&[Some(0), Some(1_001), None]).is_empty());
        assert!(trusted(&[Some(0), None, None]).is_empty());
        assert!(trusted(&[Some(0), Some(0), Some(9_000), Some(9_000)]).is_empty());
    }
}
