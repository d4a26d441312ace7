//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use freshet_types::Result;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use serde::{Deserialize, Serialize};

use crate::state::{CommandOutcome, MetaState, Proposal, ProposalId};

openraft::declare_raft_types!(
    /// An entry's response is `None` if it is one of Raft's own, or a proposal that expired.
    pub(crate) MetaRaftTypes: D = LoggedProposal, R = Option<Result<CommandOutcome>>, NodeId = NodeId
);

pub(crate) type NodeId = u64;
pub(crate) type RaftEntry = EntryOf<MetaRaftTypes>;
pub(crate) type LogId = LogIdOf<MetaRaftTypes>;
pub(crate) type Vote = VoteOf<MetaRaftTypes>;
pub(crate) type GroupMembership = StoredMembershipOf<MetaRaftTypes>;

/// A proposal as the log holds it, with the id that identifies its copies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LoggedProposal {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<ProposalId>,
    pub proposal: Proposal,
}

/// The last entry that a state includes, and the group's membership as of that entry.
pub(crate) type AppliedPosition = SnapshotMetaOf<MetaRaftTypes>;

/// The result of applying the log up to some entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct AppliedState {
    pub position: AppliedPosition,
    pub state: Arc<MetaState>,
}

impl AppliedState {
    pub fn last(&self) -> Option<LogId> {
        self.position.last_log_id
    }

    pub fn index(&self) -> u64 {
        self.last().map_or(0, |id| id.index)
    }
}

/// openraft requires this for its log messages.
impl fmt::Display for LoggedProposal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "proposal at {}", self.proposal.clock)
    }
}
