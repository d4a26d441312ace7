//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use freshet_common::Result;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, VoteOf};

use crate::{Outcome, Proposal, State};

openraft::declare_raft_types!(
    /// Raft's own entries have no outcome.
    pub(super) Types: D = Proposal, R = Option<Result<Outcome>>, NodeId = NodeId
);

pub(super) type NodeId = u64;
pub(super) type Entry = EntryOf<Types>;
pub(super) type LogId = LogIdOf<Types>;
pub(super) type Vote = VoteOf<Types>;

/// The last entry that a state includes, and the group's membership as of that entry.
pub(super) type Progress = SnapshotMetaOf<Types>;

/// What a prefix of the log adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Applied {
    pub progress: Progress,
    pub state: Arc<State>,
}

impl Applied {
    pub fn last(&self) -> Option<LogId> {
        self.progress.last_log_id
    }
}

/// For openraft's logs.
impl fmt::Display for Proposal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "proposal at {}", self.clock)
    }
}
