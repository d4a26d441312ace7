//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use freshet_types::Result;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use serde::{Deserialize, Serialize};

use crate::state::{CommandOutcome, MetaState, Proposal, ProposalId};

openraft::declare_raft_types!(
    /// An entry's response has the outcome of each of its proposals.
    pub(crate) MetaRaftTypes: D = LoggedProposal, R = Vec<ProposalOutcome>, NodeId = NodeId
);

/// It is `None` if the proposal had expired.
pub(crate) type ProposalOutcome = Option<Result<CommandOutcome>>;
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
    /// Further proposals, which are applied after it and each on its own. Needs cluster version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub combined: Vec<(Option<ProposalId>, Proposal)>,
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
