//! Turns at committing to a table, which the leader hands out.
//!
//! Commits normally pass together. One that was overtaken takes a turn alone, so that the table
//! holds still while it checks its rows or runs again. A turn lapses without notice if the leader
//! changes or cannot reach the holder. Turns only ensure progress: the versions that a commit
//! requires are what make it safe.

use std::collections::BTreeSet;
use std::sync::Arc;

use dashmap::DashMap;
use freshet_env::execution::Execution;
use freshet_proto::TurnRequest;
use freshet_types::{Result, TableId};
use tokio::sync::RwLock;
use tokio::time::sleep;

use super::Meta;
use super::errands::RETRY_PAUSE;
use super::types::NodeId;
use crate::{Command, Commit, Outcome};

/// Locks are fair, and are always taken in order of table, so no wait is endless.
#[derive(Default)]
pub(super) struct Turns(DashMap<TableId, Arc<RwLock<()>>>);

/// While it lives and has not lapsed, nobody else commits to its tables.
pub struct Turn {
    pub tables: BTreeSet<TableId>,
    _held: Held,
}

/// Guards of locks, or the open call for which the leader keeps them.
pub(super) type Held = Vec<Box<dyn Send + Sync>>;

impl Meta {
    /// Proposes a commit, as [`Self::propose`] does, once nobody has a turn at one of `yields_on`.
    /// Stopping the execution ends that wait, and nothing else.
    pub async fn commit(
        &self,
        commit: Commit,
        yields_on: &BTreeSet<TableId>,
        execution: &Execution,
    ) -> Result<Outcome> {
        // A follower asks for passage only if it has to, which saves a round trip.
        if !self.is_leader() && !self.is_overtaken(&commit) {
            let command = Command::Commit(commit.clone());
            if let Some(outcome) = self.try_propose(command, yields_on.clone()).await? {
                return Ok(outcome);
            }
        }
        let _passage = match self.is_overtaken(&commit) {
            true => Held::new(),
            false => {
                execution
                    .wait_for(self.wait_for_turn(yields_on, false))
                    .await??
            }
        };
        // A proposal that is sure to fail is not worth a sync.
        if self.is_overtaken(&commit) {
            return Ok(Outcome::Overtaken);
        }
        self.propose(Command::Commit(commit)).await
    }

    /// Waits for as long as others' turns last, provided that the group has a leader.
    pub async fn take_turn(&self, tables: BTreeSet<TableId>) -> Result<Turn> {
        let _held = self.wait_for_turn(&tables, true).await?;
        Ok(Turn { tables, _held })
    }

    fn is_overtaken(&self, commit: &Commit) -> bool {
        let latest = self.latest();
        let mut required = commit.required_versions.iter();
        required.any(|(id, version)| latest.tablet(*id).is_some_and(|now| now.version > *version))
    }

    async fn wait_for_turn(&self, tables: &BTreeSet<TableId>, alone: bool) -> Result<Held> {
        let ask = |leader| self.ask_for_turn(leader, tables, alone);
        Ok(self.get_from_leader(ask).await?.1)
    }

    /// Asks whoever leads until one answers, provided that the group has a leader.
    pub(super) async fn get_from_leader<T, F>(
        &self,
        ask: impl Fn(NodeId) -> F,
    ) -> Result<(NodeId, T)>
    where
        F: Future<Output = Option<T>>,
    {
        loop {
            if let Some(leader) = self.leader() {
                tokio::select! {
                    biased;
                    answer = ask(leader) => match answer {
                        Some(answer) => return Ok((leader, answer)),
                        None => sleep(RETRY_PAUSE).await,
                    },
                    () = self.leader_changes_from(leader) => {}
                    () = self.majority_is_lost() => {}
                }
            }
            self.linearize().await?;
        }
    }

    async fn ask_for_turn(
        &self,
        leader: NodeId,
        tables: &BTreeSet<TableId>,
        alone: bool,
    ) -> Option<Held> {
        if leader == self.id {
            return Some(self.turns.lock(tables, alone).await);
        }
        let request = TurnRequest {
            holder: self.id,
            tables: tables.iter().map(|table| table.0).collect(),
            alone,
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

impl Turns {
    pub async fn lock(&self, tables: &BTreeSet<TableId>, alone: bool) -> Held {
        let mut held = Held::new();
        for table in tables {
            match alone {
                true => held.push(Box::new(self.lock_of(*table).write_owned().await)),
                false => held.push(Box::new(self.lock_of(*table).read_owned().await)),
            }
        }
        held
    }

    /// `None` if somebody has a turn at one of the tables, or is waiting for one.
    pub fn try_pass(&self, tables: &BTreeSet<TableId>) -> Option<Held> {
        let pass =
            |table: &TableId| Some(Box::new(self.lock_of(*table).try_read_owned().ok()?) as _);
        tables.iter().map(pass).collect()
    }

    pub fn forget_idle(&self) {
        self.0.retain(|_, lock| Arc::strong_count(lock) > 1);
    }

    fn lock_of(&self, table: TableId) -> Arc<RwLock<()>> {
        self.0.entry(table).or_default().clone()
    }
}
