//! Where a frontend's commit enters this crate, and where it takes its write locks.

use std::sync::Arc;

use freshet_env::execution::Execution;
use freshet_proto::WriteLockRequest;
use freshet_types::Result;

use super::MetaGroup;
use crate::coordination::{LockGuards, LockScope, WriteLock};
use crate::peers::encode;
use crate::raft::NodeId;
use crate::state::{CommandOutcome, CommitRequest, MetaCommand};

impl MetaGroup {
    /// Proposes a commit, as [`Self::propose`] does, while holding a shared lock on `to_lock`. A
    /// caller that already holds an exclusive lock on what it writes passes `None`.
    ///
    /// Stopping the execution ends the wait for the lock, but never abandons a proposal.
    pub async fn commit(
        &self,
        commit: CommitRequest,
        to_lock: Option<LockScope>,
        execution: &Execution,
    ) -> Result<CommandOutcome> {
        // A proposal that is sure to fail is not worth a sync.
        if self.is_outdated(&commit) {
            return Ok(CommandOutcome::Outdated);
        }
        let Some(scope) = to_lock.map(Arc::new) else {
            return self.propose(MetaCommand::Commit(commit)).await;
        };
        if !self.is_leader() {
            // A follower first lets the leader try the lock along with the proposal, which saves a
            // round trip. It asks for it separately only if it has to wait.
            let command = MetaCommand::Commit(commit.clone());
            if let Some(outcome) = self.try_propose(command, LockScope::clone(&scope)).await? {
                return Ok(outcome);
            }
        } else if let Some(_shared_lock) = self.write_locks.try_lock_shared(&scope) {
            return self.propose(MetaCommand::Commit(commit)).await;
        }
        let waiting = Box::pin(self.wait_for_lock(&scope, false));
        let _shared_lock = execution.wait_for(waiting).await??;
        match self.is_outdated(&commit) {
            true => Ok(CommandOutcome::Outdated),
            false => self.propose(MetaCommand::Commit(commit)).await,
        }
    }

    /// Takes an exclusive lock. It waits for as long as others hold what it covers, and fails only
    /// if the group has no leader.
    pub async fn lock(&self, scope: LockScope) -> Result<WriteLock> {
        let guards = self.wait_for_lock(&Arc::new(scope), true).await?;
        Ok(WriteLock::new(guards))
    }

    /// Whether the latest state already shows that the state machine would refuse this commit. This
    /// is only a shortcut, and the state machine makes the check that counts.
    fn is_outdated(&self, commit: &CommitRequest) -> bool {
        let (versions, keys) = (&commit.required_versions, &commit.required_keys);
        self.latest().check_conflicts(versions, keys) == Some(CommandOutcome::Outdated)
    }

    async fn wait_for_lock(&self, scope: &Arc<LockScope>, exclusive: bool) -> Result<LockGuards> {
        let ask = |leader| self.ask_for_lock(leader, scope, exclusive);
        Ok(self.get_from_leader(ask).await?.1)
    }

    /// Asks one leader for the lock. Returns `None` if it cannot be reached.
    async fn ask_for_lock(
        &self,
        leader: NodeId,
        scope: &Arc<LockScope>,
        exclusive: bool,
    ) -> Option<LockGuards> {
        if leader == self.id {
            return Some(self.write_locks.lock(scope, exclusive).await);
        }
        let request = WriteLockRequest {
            holder: self.id,
            tables: scope.tables.iter().map(|table| table.0).collect(),
            keys: (!scope.keys.is_empty()).then(|| encode(&scope.keys)),
            exclusive,
        };
        let mut client = self.peers.link(leader)?.client;
        let mut call = tokio::select! {
            call = client.take_turn(request) => call.ok()?.into_inner(),
            () = self.peers.goes_down(leader) => return None,
        };
        tokio::select! {
            granted = call.message() => granted.ok()??,
            () = self.peers.goes_down(leader) => return None,
        };
        Some(vec![Box::new(parking_lot::Mutex::new(call))])
    }
}
