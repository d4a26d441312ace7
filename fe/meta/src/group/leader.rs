//! The leader's side of a leader request. A proposal gets its clock reading here, and is appended
//! to the Raft log.

use std::sync::Arc;

use freshet_types::{ClusterVersion, Result};
use openraft::ReadPolicy;
use openraft::errors::{ClientWriteError, RaftError};

use super::MetaGroup;
use crate::coordination::{LockGuards, LockScope};
use crate::peers::{AttemptFailure, LeaderReply, LeaderRequest};
use crate::raft::MetaRaftTypes;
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
                tables_to_lock: tables,
                keys_to_lock: keys,
            } => return self.append(id, command, LockScope { tables, keys }).await,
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
        to_lock: LockScope,
    ) -> Result<LeaderReply, AttemptFailure> {
        let shared_lock = match to_lock.tables.is_empty() {
            true => Some(LockGuards::new()),
            false => self.write_locks.try_lock_shared(&Arc::new(to_lock)),
        };
        let Some(_shared_lock) = shared_lock else {
            let (index, outcome) = (0, None);
            return Ok(LeaderReply { index, outcome });
        };
        let wrong_clock = "the leader's clock is not known to be within a second of a majority's";
        let clock = self
            .proposal_clock()
            .ok_or_else(|| AttemptFailure::Declined(wrong_clock.into()))?;
        let proposal = Proposal { clock, command };
        let may_combine = self.latest().cluster_version() >= ClusterVersion::V2;
        let (index, outcome) = self.combiner.append(id, proposal, may_combine).await?;
        let expired = || AttemptFailure::Declined("the proposal expired".into());
        Ok(LeaderReply {
            index,
            outcome: Some(outcome.ok_or_else(expired)?),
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
