//! Where a frontend's commit enters this crate, and where it takes its table locks.

use std::collections::BTreeSet;

use freshet_env::execution::Execution;
use freshet_proto::TableLockRequest;
use freshet_types::{Result, TableId};

use super::MetaGroup;
use crate::coordination::{LockGuards, TableLock};
use crate::raft::NodeId;
use crate::state::{CommandOutcome, CommitRequest, MetaCommand};

impl MetaGroup {
    /// Proposes a commit, as [`Self::propose`] does, while holding shared locks on
    /// `tables_to_lock`. A caller that already holds their exclusive lock passes no tables.
    ///
    /// Stopping the execution ends the wait for the locks, but never abandons a proposal.
    pub async fn commit(
        &self,
        commit: CommitRequest,
        tables_to_lock: &BTreeSet<TableId>,
        execution: &Execution,
    ) -> Result<CommandOutcome> {
        // A follower first lets the leader try the locks along with the proposal, which saves a
        // round trip. It asks for them separately only if it has to wait.
        if !self.is_leader() && !self.has_version_conflict(&commit) {
            let command = MetaCommand::Commit(commit.clone());
            if let Some(outcome) = self.try_propose(command, tables_to_lock.clone()).await? {
                return Ok(outcome);
            }
        }
        let _shared_locks = match self.has_version_conflict(&commit) {
            true => LockGuards::new(),
            false => {
                execution
                    .wait_for(self.wait_for_locks(tables_to_lock, false))
                    .await??
            }
        };
        // A proposal that is sure to fail is not worth a sync.
        if self.has_version_conflict(&commit) {
            return Ok(CommandOutcome::Outdated);
        }
        self.propose(MetaCommand::Commit(commit)).await
    }

    /// Takes the exclusive lock on some tables. It waits for as long as others hold them, and fails
    /// only if the group has no leader.
    pub async fn lock_tables(&self, tables: BTreeSet<TableId>) -> Result<TableLock> {
        let guards = self.wait_for_locks(&tables, true).await?;
        Ok(TableLock::new(tables, guards))
    }

    /// Whether the latest state already shows that the state machine would refuse this commit. This
    /// is only a shortcut, and the state machine makes the check that counts.
    fn has_version_conflict(&self, commit: &CommitRequest) -> bool {
        let latest = self.latest();
        let mut required = commit.required_versions.iter();
        required.any(|(id, version)| latest.tablet(*id).is_some_and(|now| now.version > *version))
    }

    async fn wait_for_locks(
        &self,
        tables: &BTreeSet<TableId>,
        exclusive: bool,
    ) -> Result<LockGuards> {
        let ask = |leader| self.ask_for_locks(leader, tables, exclusive);
        Ok(self.get_from_leader(ask).await?.1)
    }

    /// Asks one leader for the locks. Returns `None` if it cannot be reached.
    async fn ask_for_locks(
        &self,
        leader: NodeId,
        tables: &BTreeSet<TableId>,
        exclusive: bool,
    ) -> Option<LockGuards> {
        if leader == self.id {
            return Some(self.table_locks.lock(tables, exclusive).await);
        }
        let request = TableLockRequest {
            holder: self.id,
            tables: tables.iter().map(|table| table.0).collect(),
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
