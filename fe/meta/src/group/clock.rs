//! The cluster's time, as this frontend can best tell it from its own clock and its peers'.

use chrono::{DateTime, Utc};
use freshet_types::Tso;

use super::MetaGroup;
use crate::coordination::near_a_majority;
use crate::raft::NodeId;

impl MetaGroup {
    /// The current time by this machine's clock, or by another frontend's if only that one is
    /// trusted.
    pub fn wall_clock(&self) -> DateTime<Utc> {
        if self.is_alone() {
            return Utc::now();
        }
        let trusted = self.trusted_clocks();
        let is_right = trusted.iter().any(|(id, _)| *id == self.id);
        let better = trusted.first().filter(|_| !is_right);
        let better = better.and_then(|(_, clock)| DateTime::from_timestamp_millis(clock.unix_ms()));
        better.unwrap_or_else(Utc::now)
    }

    /// [`Self::wall_clock`] as a TSO.
    pub fn now(&self) -> Tso {
        Tso::first_of(self.wall_clock().timestamp_millis())
    }

    /// The clock reading to put in a proposal, or `None` if this machine's clock is not trusted.
    pub(super) fn proposal_clock(&self) -> Option<Tso> {
        if self.is_alone() {
            return Some(Tso::from_clock());
        }
        let mut trusted = self.trusted_clocks().into_iter();
        trusted.find_map(|(id, clock)| (id == self.id).then_some(clock))
    }

    pub(super) fn trusted_clocks(&self) -> Vec<(NodeId, Tso)> {
        let read = |id| match id == self.id {
            true => (id, Some(Tso::from_clock())),
            false => (id, self.peers.clock(id)),
        };
        near_a_majority(&Vec::from_iter(self.membership().voter_ids().map(read)))
    }
}
