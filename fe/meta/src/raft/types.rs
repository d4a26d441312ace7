//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use freshet_types::Result;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use serde::{Deserialize, Serialize};

use crate::{Outcome, Proposal, ProposalId, State};

openraft::declare_raft_types!(
    /// Raft's own entries have no outcome, and nor has a proposal that expired.
    pub(super) Types: D = Submission, R = Option<Result<Outcome>>, NodeId = NodeId
);

pub(super) type NodeId = u64;
pub(super) type Entry = EntryOf<Types>;
pub(super) type LogId = LogIdOf<Types>;
pub(super) type Vote = VoteOf<Types>;
pub(super) type Members = StoredMembershipOf<Types>;

/// A proposal as the log holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Submission {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<ProposalId>,
    pub proposal: Proposal,
}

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

    pub fn index(&self) -> u64 {
        self.last().map_or(0, |id| id.index)
    }
}

/// For openraft's logs.
impl fmt::Display for Submission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "proposal at {}", self.proposal.clock)
    }
}
