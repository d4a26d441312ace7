//! The catalog, stream offsets, commit feed and TSO, as a pure state machine.
//!
//! Applying a proposal reads no clock and does no I/O, so every frontend reaches the same state and
//! the same outcome. A proposal that is refused changes nothing. Cloning a [`State`] is cheap, and
//! a clone is the snapshot that a statement reads.

mod accounts;
mod backup;
mod catalog;
mod change;
mod command;
mod commit;
mod consume;
mod feed;
#[cfg(test)]
mod job_tests;
mod jobs;
#[cfg(test)]
mod load_tests;
mod loads;
mod lookup;
mod moves;
mod outcomes;
mod ownership;
mod progress;
mod recycle_bin;
mod repair;
#[cfg(test)]
mod repair_tests;
mod replication;
mod restore;
#[cfg(test)]
mod restore_tests;
mod retention;
mod retired;
mod seek;
mod stream;
mod survey;
#[cfg(test)]
pub(crate) mod tests;
mod upgrade;

use std::sync::Arc;

use freshet_api::frontend::{BackendAddress, FeedEntry};
use freshet_types::access::AccountName;
use freshet_types::{
    BackendId, ClusterId, ClusterVersion, DatabaseId, PartitionId, Result, StreamId, TableId,
    TabletId, Tso, WriteId,
};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

pub use accounts::*;
pub use backup::Item;
pub use catalog::*;
pub use command::*;
pub use jobs::*;
pub use loads::*;
pub use moves::*;
pub(crate) use outcomes::ProposalId;
pub use ownership::Claim;
pub use progress::PartitionProgress;
pub use recycle_bin::{Recycled, RecycledObject};
pub use restore::RestoreStep;
pub use retention::Cleaning;
pub use retired::RetiredPartition;
pub use seek::*;
pub use stream::*;
pub use survey::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub(crate) counters: Counters,
    pub(crate) backends: OrdMap<BackendId, Arc<BackendEntry>>,
    pub(crate) databases: OrdMap<String, DatabaseId>,
    /// The properties that a database's new tables start with.
    pub(crate) database_properties: OrdMap<(DatabaseId, String), String>,
    /// Tables, views and streams share one namespace.
    pub(crate) names: OrdMap<(DatabaseId, String), Object>,
    pub(crate) tables: OrdMap<TableId, Arc<Table>>,
    pub(crate) tablets: OrdMap<TabletId, Tablet>,
    pub(crate) retired: OrdMap<(TableId, PartitionId), Arc<RetiredPartition>>,
    /// By the id of the database, table or partition.
    pub(crate) recycle_bin: OrdMap<u64, Arc<Recycled>>,
    pub(crate) streams: OrdMap<StreamId, Arc<Stream>>,
    pub(crate) offsets: OrdMap<(StreamId, PartitionId), Offset>,
    pub(crate) labels: OrdMap<(DatabaseId, String), LabelUse>,
    pub(crate) prepared_loads: OrdMap<WriteId, Arc<Load>>,
    pub(crate) decided_loads: OrdMap<WriteId, DecidedLoad>,
    pub(crate) accounts: OrdMap<AccountName, Arc<Account>>,
    pub(crate) jobs: OrdMap<String, Arc<Job>>,
    /// Apart from the jobs, since it changes with every run.
    pub(crate) job_progress: OrdMap<String, Progress>,
    /// The latest runs of each job, by number.
    pub(crate) job_runs: OrdMap<(String, u64), Arc<Run>>,
    /// The entries that each backend has not yet called durable.
    pub(crate) feed: OrdMap<(BackendId, Tso), Arc<FeedEntry>>,
    /// What the restore that is under way will put in the catalog, by when it was staged.
    pub(crate) restored_items: OrdMap<Tso, Arc<[Item]>>,
    /// What came of the proposals that may still be sent again.
    pub(crate) outcomes: OrdMap<ProposalId, Result<Outcome>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    cluster: Option<ClusterId>,
    last_tso: Tso,
    last_id: u64,
    /// When the restore that is under way began, which also names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restoring: Option<Tso>,
    /// That restore adds one database or table to a cluster that is in use.
    #[serde(default)]
    is_restore_partial: bool,
    #[serde(default)]
    version: ClusterVersion,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendEntry {
    pub address: BackendAddress,
    /// The TSO of the newest feed entry that was forgotten.
    pub forgotten_through: Tso,
    /// When it was decommissioned. It is removed once its replicas have moved.
    pub draining: Option<Tso>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelUse {
    write: WriteId,
    expires: Tso,
}

impl State {
    /// Applies the next entry of the log. Each one that is accepted takes a TSO, so log order is
    /// TSO order.
    pub fn apply(&mut self, proposal: &Proposal) -> Result<Outcome> {
        let tso = proposal.clock.max(self.last_tso().next());
        let mut next = self.clone();
        next.counters.last_tso = tso;
        let outcome = next.execute(&proposal.command)?;
        if matches!(outcome, Outcome::Applied(_) | Outcome::Reserved(_)) {
            *self = next;
        }
        Ok(outcome)
    }

    /// This state as a transaction sees it that has made these changes and not yet committed.
    pub fn with_changes(&self, changes: &[Change]) -> Result<Self> {
        let mut state = self.clone();
        changes.iter().try_for_each(|change| state.change(change))?;
        Ok(state)
    }

    fn execute(&mut self, command: &Command) -> Result<Outcome> {
        let tso = self.last_tso();
        match command {
            Command::Commit(commit) => return self.commit(commit),
            Command::RecordDelivery(batches) => batches
                .iter()
                .try_for_each(|batch| self.record_delivery(batch))?,
            Command::ReserveIds { count } => {
                let first = self.counters.last_id + 1;
                self.counters.last_id += count;
                return Ok(Outcome::Reserved(first..first + count));
            }
            Command::Found {
                cluster,
                root_password,
            } => {
                if self.counters.cluster.is_none() {
                    self.counters.cluster = Some(*cluster);
                    self.create_root(root_password)?;
                }
            }
            Command::RaiseVersion(version) => self.raise_version(*version),
            Command::RegisterBackend { id, address } => {
                let known = self.backends.get(id);
                let entry = BackendEntry {
                    address: address.clone(),
                    forgotten_through: known.map_or(Tso::ZERO, |known| known.forgotten_through),
                    draining: known.and_then(|known| known.draining),
                };
                self.backends.insert(*id, Arc::new(entry));
            }
            Command::ForgetFeed { backend, through } => self.forget_feed(*backend, *through),
            Command::Decommission { address } => self.decommission(address)?,
            Command::Repair(steps) => steps.iter().for_each(|step| self.take_step(*step)),
            Command::PrepareLoad(load) => return self.prepare_load(load),
            Command::AbortLoad(load) => self.abort_load(load)?,
            Command::FailRun(ticket, failure) => self.end_run(ticket, Err(failure))?,
            Command::Clean(cleaning) => return self.clean(cleaning),
            Command::BeginRestore { after, is_partial } => {
                return self.begin_restore(*after, *is_partial);
            }
            Command::Restore(since, step) => self.go_on_restoring(*since, step)?,
            Command::ForgetLabels => self.forget_expired_loads(),
            Command::Tick => {}
        }
        Ok(Outcome::Applied(tso))
    }

    fn forget_labels(&mut self, forget: impl Fn(DatabaseId, &LabelUse) -> bool) {
        for (key, used) in &self.labels.clone() {
            if forget(key.0, used) {
                self.labels.remove(key);
            }
        }
    }
}
