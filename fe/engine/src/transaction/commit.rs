//! Commits a transaction as one Raft entry, and drives the checks for write conflicts. The parent
//! module describes the whole path.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use freshet_api::backend::CheckCondition;
use freshet_cluster::ClusterManager;
use freshet_env::execution::Execution;
use freshet_meta::{CommandOutcome, CommitRequest, MetaState, StagedWrite, TableLock};
use freshet_types::{Error, ErrorKind, Result, TableId, TabletId, Tso, bail, error};
use futures::future::try_join_all;

use super::Transaction;
use super::pending_write::PendingWrite;

/// How a commit ended. A failure that a retry would not cure is an error instead.
pub enum TransactionResult {
    Committed,
    /// Nothing was written, because rows or partitions changed after they were read.
    Outdated(Error),
    /// Nothing was written, because other DDL made the transaction's catalog changes invalid.
    CatalogChanged(Error),
}

impl Transaction {
    /// Commits, or fails with the reason.
    pub async fn commit(self, cluster: &ClusterManager, execution: &Execution) -> Result<()> {
        match self.try_commit(cluster, &mut None, execution).await? {
            TransactionResult::Committed => Ok(()),
            TransactionResult::Outdated(error) | TransactionResult::CatalogChanged(error) => {
                Err(error)
            }
        }
    }

    /// Commits under `lock`, if the caller holds a table lock. After
    /// [`TransactionResult::Outdated`], `lock` may hold one, and no other commit can write rows to
    /// its tables while a statement runs again under it. The lock does not block DDL.
    pub async fn try_commit(
        self,
        cluster: &ClusterManager,
        lock: &mut Option<TableLock>,
        execution: &Execution,
    ) -> Result<TransactionResult> {
        let is_ddl = !self.changes.is_empty() && self.streams.consumed.is_empty();
        match self.propose_until_decided(cluster, lock, execution).await {
            // The changes were valid in the snapshot, so other DDL got in between. Raft reports a
            // refused change by its error kind.
            Err(error) if is_ddl && is_catalog_refusal(error.kind) => {
                Ok(TransactionResult::CatalogChanged(error))
            }
            outcome => outcome,
        }
    }

    /// Proposes the commit. If a tablet has changed since it was read, this locks the tables,
    /// checks the rows themselves, and proposes again.
    async fn propose_until_decided(
        mut self,
        cluster: &ClusterManager,
        lock: &mut Option<TableLock>,
        execution: &Execution,
    ) -> Result<TransactionResult> {
        if self.missed_batch || !self.deliveries.iter().all(|it| it.load(Ordering::Acquire)) {
            bail!(
                Invalid,
                "The transaction was rolled back, because a statement that consumes a stream failed \
                 and its target would miss the batch"
            );
        }
        self.writes.retain(|write| !write.fragments.is_empty());
        let is_empty = self.changes.is_empty() && self.writes.is_empty();
        if is_empty
            && self.labels.is_empty()
            && self.streams.consumed.is_empty()
            && self.run.is_none()
        {
            return Ok(TransactionResult::Committed);
        }
        let tables: BTreeSet<_> = self.writes.iter().map(|write| write.table).collect();
        lock.take_if(|lock| lock.tables != tables);
        let none = BTreeSet::new();
        let tables_to_lock = if lock.is_some() { &none } else { &tables };
        let read = self.versions_as_read();
        let mut outcome = self
            .propose(cluster, read, tables_to_lock, execution)
            .await?;
        let mut lock_attempts = 0..LOCK_ATTEMPTS_MAX;
        while outcome == CommandOutcome::Outdated {
            lock_attempts.next().ok_or_else(lock_attempts_error)?;
            // A version conflict under a lock means that the lock was lost, so take a new one.
            *lock = None;
            *lock = Some(
                execution
                    .wait_for(cluster.meta.lock_tables(tables.clone()))
                    .await??,
            );
            let present = cluster.snapshot().await?;
            if let Some(table) = self.first_conflict(cluster, &present.state).await? {
                let table = &present.state.table(table)?.name;
                return Ok(TransactionResult::Outdated(error!(
                    Conflict,
                    "Another transaction changed the same rows of table '{table}' first, so this one \
                     was rolled back; try restarting transaction"
                )));
            }
            outcome = self
                .propose(cluster, self.versions_in(&present.state), &none, execution)
                .await?;
        }
        Ok(match outcome {
            CommandOutcome::PartitionDropped => TransactionResult::Outdated(error!(
                Conflict,
                "A table or partition that the transaction used was dropped, truncated or \
                 overwritten, so it was rolled back; try restarting transaction"
            )),
            CommandOutcome::ReplicasMoved => TransactionResult::Outdated(error!(
                Conflict,
                "Replicas that held the transaction's rows were replaced, so it was rolled back; try \
                 restarting transaction"
            )),
            _ => TransactionResult::Committed,
        })
    }

    /// Each tablet of each write that can conflict, with the metadata that the write was computed
    /// from.
    fn conditional_fragments(&self) -> impl Iterator<Item = (&PendingWrite, TabletId, &MetaState)> {
        self.writes.iter().flat_map(|write| {
            let fragments =
                move |based_on| write.fragments.keys().map(move |id| (write, *id, based_on));
            write
                .based_on
                .iter()
                .map(|snapshot| &*snapshot.state)
                .flat_map(fragments)
        })
    }

    /// The versions that the first proposal requires. Each tablet that a conditional write changes
    /// must be at its version in that write's snapshot.
    fn versions_as_read(&self) -> Vec<(TabletId, Tso)> {
        self.conditional_fragments()
            .map(|(_, id, based_on)| (id, version_in(based_on, id)))
            .collect()
    }

    /// The versions of the same tablets in `present`. A later proposal requires these, once the
    /// rows are known to be unchanged in that state.
    fn versions_in(&self, present: &MetaState) -> Vec<(TabletId, Tso)> {
        self.conditional_fragments()
            .map(|(_, id, _)| (id, version_in(present, id)))
            .collect()
    }

    /// Returns a table in which another commit has changed a row that this transaction changes.
    async fn first_conflict(
        &self,
        cluster: &ClusterManager,
        present: &MetaState,
    ) -> Result<Option<TableId>> {
        // Racing consumers often change the same rows too, but the race is the cause to report.
        for consumption in self.streams.consumptions() {
            present.check_unconsumed(&consumption)?;
        }
        let mut checks = Vec::new();
        for (write, id, based_on) in self.conditional_fragments() {
            let read = version_in(based_on, id);
            if present
                .tablet(id)
                .is_some_and(|tablet| tablet.version != read)
            {
                let holds = write.check(cluster, present, id, CheckCondition::UnchangedSince(read));
                checks.push(async move { Ok::<_, Error>((!holds.await?).then_some(write.table)) });
            }
        }
        Ok(try_join_all(checks).await?.into_iter().flatten().next())
    }

    async fn propose(
        &mut self,
        cluster: &ClusterManager,
        required_versions: Vec<(TabletId, Tso)>,
        tables_to_lock: &BTreeSet<TableId>,
        execution: &Execution,
    ) -> Result<CommandOutcome> {
        let writes = self.writes.iter().map(|write| StagedWrite {
            id: write.staged.id(),
            deadline: write.deadline,
            fragments: write.replicas_with_rows(),
        });
        let commit = CommitRequest {
            required_versions,
            labels: self.labels.clone(),
            consumptions: self.streams.consumptions().collect(),
            changes: self.changes.clone(),
            writes: writes.collect(),
            load: None,
            run: self.run.clone(),
        };
        self.set_may_be_committed(true);
        let outcome = cluster.commit(commit, tables_to_lock, execution).await;
        self.set_may_be_committed(match &outcome {
            Ok(outcome) => matches!(outcome, CommandOutcome::Applied(_)),
            Err(error) => error.kind == ErrorKind::OutcomeUnknown,
        });
        outcome
    }

    fn set_may_be_committed(&mut self, may_be_committed: bool) {
        for write in &mut self.writes {
            write.staged.set_may_be_committed(may_be_committed);
        }
    }
}

/// A tablet's version in `state`. A tablet that does not exist there yet counts as empty.
fn version_in(state: &MetaState, tablet: TabletId) -> Tso {
    state
        .tablet(tablet)
        .map_or(Tso::ZERO, |tablet| tablet.version)
}

/// How many times a commit may take its table lock. No other commit can get ahead of it under the
/// lock, so it needs another attempt only after the leader has changed.
pub const LOCK_ATTEMPTS_MAX: usize = 20;

pub fn lock_attempts_error() -> Error {
    error!(
        Unavailable,
        "Nothing was committed, because this frontend kept losing touch with the leader"
    )
}

/// Whether the metadata state machine uses this error kind to refuse a catalog change.
fn is_catalog_refusal(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        Conflict
            | DatabaseExists
            | TableExists
            | DuplicatePartition
            | UnknownDatabase
            | UnknownTable
            | UnknownPartition
    )
}
