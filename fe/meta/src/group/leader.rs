//! The leader's side of a leader request. A proposal gets its clock reading here, and is appended
//! to the Raft log.

use std::collections::BTreeSet;

use freshet_types::{Result, TableId};
use openraft::ReadPolicy;
use openraft::errors::{ClientWriteError, RaftError};

use super::MetaGroup;
use crate::peers::{AttemptFailure, LeaderReply, LeaderRequest};
use crate::raft::{LoggedProposal, MetaRaftTypes};
use crate::state::{MetaCommand, Proposal, ProposalId};

impl MetaGroup {
    /// Makes one attempt at a request, from this frontend or from another.
    pub(super) async fn serve_leader_request(
        &self,
        request: LeaderRequest,
    ) -> Result<LeaderReply, AttemptFailure> {
        if !self.is_leader() {
            return Err(AttemptFailure::Declined(
                "the leader has stepped down".into(),
            ));
        }
        let index = match request {
            LeaderRequest::Propose {
                id,
                command,
                tables_to_lock,
            } => return self.append(id, command, &tables_to_lock).await,
            LeaderRequest::ConfirmLeadership => self.confirm_leadership().await?,
            LeaderRequest::Admit(joiner) => Box::pin(self.admit(joiner)).await?,
            LeaderRequest::Remove(ids) => Box::pin(self.remove_members(ids)).await?,
            LeaderRequest::HandOver(successor) => Box::pin(self.hand_over_to(successor)).await?,
        };
        let outcome = None;
        Ok(LeaderReply { index, outcome })
    }

    /// Confirms with a majority that this frontend still leads. Returns an index that covers every
    /// acknowledged commit, and that this frontend has applied.
    pub(super) async fn confirm_leadership(&self) -> Result<u64, AttemptFailure> {
        match self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await {
            Ok(read) => Ok(read.index()),
            Err(_) => Err(no_majority()),
        }
    }

    /// Adds this leader's clock to a command, appends it to the log, and waits until it is applied.
    pub(super) async fn append(
        &self,
        id: Option<ProposalId>,
        command: MetaCommand,
        tables_to_lock: &BTreeSet<TableId>,
    ) -> Result<LeaderReply, AttemptFailure> {
        let Some(_shared_locks) = self.table_locks.try_lock_shared(tables_to_lock) else {
            let (index, outcome) = (0, None);
            return Ok(LeaderReply { index, outcome });
        };
        let wrong_clock = "the leader's clock is not known to be within a second of a majority's";
        let clock = self
            .proposal_clock()
            .ok_or_else(|| AttemptFailure::Declined(wrong_clock.into()))?;
        let proposal = Proposal { clock, command };
        let written = self
            .raft
            .client_write(LoggedProposal { id, proposal })
            .await?;
        let expired = || AttemptFailure::Declined("the proposal expired".into());
        Ok(LeaderReply {
            index: written.log_id.index,
            outcome: Some(written.data.ok_or_else(expired)?),
        })
    }
}

impl From<RaftError<MetaRaftTypes, ClientWriteError<MetaRaftTypes>>> for AttemptFailure {
    fn from(error: RaftError<MetaRaftTypes, ClientWriteError<MetaRaftTypes>>) -> Self {
        match error {
            // Raft gives this error only for an entry that it has not appended.
            RaftError::APIError(ClientWriteError::ForwardToLeader(_)) => no_majority(),
            error => Self::Lost(error.to_string()),
        }
    }
}

fn no_majority() -> AttemptFailure {
    AttemptFailure::Declined("the leader is not backed by a majority".into())
}
