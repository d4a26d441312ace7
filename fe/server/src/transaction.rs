//! Work that has not committed, and the way that it commits.
//!
//! Rows are staged on backends as each statement runs. The commit is one Raft entry that names
//! them, along with the stream offsets to move and the catalog changes. Dropping a transaction rolls
//! it back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use freshet_api::backend::{Check, Condition};
use freshet_client::failover;
use freshet_client::write::Staged;
use freshet_env::execution::Execution;
use freshet_meta::{
    Change, Commit, Consumption, Label, OffsetMove, Outcome, Replica, StagedWrite, State, Ticket,
};
use freshet_types::{
    Error, ErrorKind, PartitionId, ReplicaId, Result, StreamId, TableId, TabletId, Tso, WriteId,
    bail, error,
};
use futures::future::try_join_all;

use crate::node::{Node, Snapshot, Turn};

#[derive(Default)]
pub struct Transaction {
    pub changes: Vec<Change>,
    pub writes: Vec<PendingWrite>,
    /// Tablets that this statement's changes drop, along with what earlier ones wrote to them.
    pub overwritten: BTreeSet<TabletId>,
    pub labels: Vec<Label>,
    pub pins: BTreeMap<StreamId, Pin>,
    /// Each of these streams is pinned.
    pub consumed: BTreeMap<StreamId, Consumed>,
    /// For each `SELECT ... FOR UPDATE`, whether all of its rows have been sent to the client.
    pub deliveries: Vec<Arc<AtomicBool>>,
    /// The run of a job that this is, with the rows that it wrote.
    pub run: Option<(Ticket, u64)>,
    /// The LSN of the last row staged.
    pub last_lsn: i64,
    /// A statement that consumes a stream has failed, so one target would miss the batch.
    pub missed_batch: bool,
    /// It was opened by BEGIN or with autocommit off, so later statements may use its pins.
    pub spans_statements: bool,
}

/// Fixes a stream's batch, from its first read on.
#[derive(Clone)]
pub struct Pin {
    /// It has the offsets and the heads.
    pub snapshot: Snapshot,
    /// The last commit of a batch that ends before the heads.
    pub end: Option<Tso>,
    /// The first reference that consumes the stream sets this.
    pub redelivery: Redelivery,
}

/// What a batch makes of the one that a client was sent before, and did not acknowledge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Redelivery {
    /// There is none, or the reader consumes nothing or skips the backlog.
    None,
    /// It is that batch.
    Only,
    /// Its first reference was to other partitions. A later one gets that batch where there is one.
    Also,
}

impl Pin {
    pub fn whole(snapshot: Snapshot) -> Self {
        Self {
            snapshot,
            end: None,
            redelivery: Redelivery::None,
        }
    }
}

pub struct Consumed {
    pub moves: BTreeMap<PartitionId, OffsetMove>,
    /// It was read through `@reset()`.
    pub resets: bool,
    /// That read named no partitions.
    pub resets_all: bool,
    /// As in [`Consumption`].
    pub named: Option<BTreeSet<String>>,
}

pub struct PendingWrite {
    pub staged: Staged,
    pub deadline: Tso,
    pub last_lsn: i64,
    pub table: TableId,
    /// Each tablet written, with the replicas that were sent its share.
    pub shares: BTreeMap<TabletId, Vec<Replica>>,
    /// The write knows nothing of moves that began after this, so they wait until it is released.
    pub _began: Snapshot,
    /// The snapshot whose rows the write was computed from. `None` for one that never conflicts.
    pub based_on: Option<Snapshot>,
}

/// How a commit ended, unless it ended in an error that running again would not cure.
pub enum Verdict {
    Committed,
    /// Nothing was written, because rows or partitions changed after they were read.
    Outdated(Error),
}

impl Transaction {
    /// An empty transaction for the next statement's work, to be passed to [`Self::absorb`].
    pub fn next_statement(&self) -> Self {
        Self {
            last_lsn: self.last_lsn,
            ..Self::default()
        }
    }

    pub fn absorb(&mut self, statement: Self) {
        for write in &mut self.writes {
            write
                .shares
                .retain(|tablet, _| !statement.overwritten.contains(tablet));
        }
        self.changes.extend(statement.changes);
        self.writes.extend(statement.writes);
        self.labels.extend(statement.labels);
        self.pins.extend(statement.pins);
        for (stream, more) in statement.consumed {
            self.add_consumed(stream, more);
        }
        self.deliveries.extend(statement.deliveries);
        self.last_lsn = statement.last_lsn;
    }

    pub fn add_consumed(&mut self, stream: StreamId, more: Consumed) {
        let Some(consumed) = self.consumed.get_mut(&stream) else {
            self.consumed.insert(stream, more);
            return;
        };
        consumed.moves.extend(more.moves);
        consumed.resets |= more.resets;
        consumed.resets_all |= more.resets_all;
        let both = consumed.named.take().zip(more.named);
        consumed.named = both.map(|(some, others)| &some | &others);
    }

    /// The writes that a read of `tablet` must lay on top of it.
    pub fn staged_in(&self, tablet: TabletId) -> Vec<WriteId> {
        let writes = self
            .writes
            .iter()
            .filter(|write| write.shares.contains_key(&tablet));
        writes.map(|write| write.staged.id()).collect()
    }

    /// Commits, or fails with the reason.
    pub async fn commit(self, node: &Node, execution: &Execution) -> Result<()> {
        match self.try_commit(node, &mut None, execution).await? {
            Verdict::Committed => Ok(()),
            Verdict::Outdated(error) => Err(error),
        }
    }

    /// Commits within `turn`, if there is one. After [`Verdict::Outdated`] there may be, and a
    /// statement that runs again while holding it cannot be overtaken.
    pub async fn try_commit(
        mut self,
        node: &Node,
        turn: &mut Option<Turn>,
        execution: &Execution,
    ) -> Result<Verdict> {
        if self.missed_batch || !self.deliveries.iter().all(|it| it.load(Ordering::Acquire)) {
            bail!(
                Invalid,
                "The transaction was rolled back, because a statement that consumes a stream failed \
                 and its target would miss the batch"
            );
        }
        self.writes.retain(|write| !write.shares.is_empty());
        let is_empty = self.changes.is_empty() && self.writes.is_empty();
        if is_empty && self.labels.is_empty() && self.consumed.is_empty() && self.run.is_none() {
            return Ok(Verdict::Committed);
        }
        let tables: BTreeSet<_> = self.writes.iter().map(|write| write.table).collect();
        turn.take_if(|turn| turn.tables != tables);
        let none = BTreeSet::new();
        let yields_on = if turn.is_some() { &none } else { &tables };
        let read = self.required_versions(|based_on| based_on);
        let mut outcome = self.propose(node, read, yields_on, execution).await?;
        let mut turns = 0..TURNS_MAX;
        while outcome == Outcome::Overtaken {
            turns.next().ok_or_else(turns_kept_lapsing)?;
            // A turn in which the commit was overtaken has lapsed.
            *turn = None;
            *turn = Some(
                execution
                    .wait_for(node.meta.take_turn(tables.clone()))
                    .await??,
            );
            let present = node.snapshot().await?;
            if let Some(table) = self.first_conflict(node, &present.state).await? {
                let table = &present.state.table(table)?.name;
                return Ok(Verdict::Outdated(error!(
                    Conflict,
                    "Another transaction changed the same rows of table '{table}' first, so this one \
                     was rolled back; try restarting transaction"
                )));
            }
            outcome = self
                .propose(
                    node,
                    self.required_versions(|_| &present.state),
                    &none,
                    execution,
                )
                .await?;
        }
        Ok(match outcome {
            Outcome::PartitionDropped => Verdict::Outdated(error!(
                Conflict,
                "A table or partition that the transaction used was dropped, truncated or \
                 overwritten, so it was rolled back; try restarting transaction"
            )),
            Outcome::ReplicasMoved => Verdict::Outdated(error!(
                Conflict,
                "Replicas that held the transaction's rows were replaced, so it was rolled back; try \
                 restarting transaction"
            )),
            _ => Verdict::Committed,
        })
    }

    /// Each tablet written by a write that can conflict, with the state that the write read.
    fn conditional_shares(&self) -> impl Iterator<Item = (&PendingWrite, TabletId, &State)> {
        self.writes.iter().flat_map(|write| {
            let shares = move |based_on| write.shares.keys().map(move |id| (write, *id, based_on));
            write
                .based_on
                .iter()
                .map(|snapshot| &*snapshot.state)
                .flat_map(shares)
        })
    }

    /// `checked` maps the state that a write read to the latest in which its rows are unchanged.
    fn required_versions<'a>(
        &'a self,
        checked: impl Fn(&'a State) -> &'a State,
    ) -> Vec<(TabletId, Tso)> {
        let shares = self.conditional_shares();
        shares
            .map(|(_, id, based_on)| (id, version_in(checked(based_on), id)))
            .collect()
    }

    /// A table in which another commit has changed a row that this transaction changes.
    async fn first_conflict(&self, node: &Node, present: &State) -> Result<Option<TableId>> {
        // Racing consumers often change the same rows too, but the race is the cause to report.
        for consumption in self.consumptions() {
            present.check_unconsumed(&consumption)?;
        }
        let mut checks = Vec::new();
        for (write, id, based_on) in self.conditional_shares() {
            let read = version_in(based_on, id);
            if present
                .tablet(id)
                .is_some_and(|tablet| tablet.version != read)
            {
                let holds = write.check(node, present, id, Condition::UnchangedSince(read));
                checks.push(async move { Ok::<_, Error>((!holds.await?).then_some(write.table)) });
            }
        }
        Ok(try_join_all(checks).await?.into_iter().flatten().next())
    }

    async fn propose(
        &mut self,
        node: &Node,
        required_versions: Vec<(TabletId, Tso)>,
        yields_on: &BTreeSet<TableId>,
        execution: &Execution,
    ) -> Result<Outcome> {
        let writes = self.writes.iter().map(|write| StagedWrite {
            id: write.staged.id(),
            deadline: write.deadline,
            shares: write.holders(),
        });
        let commit = Commit {
            required_versions,
            labels: self.labels.clone(),
            consumptions: self.consumptions().collect(),
            changes: self.changes.clone(),
            writes: writes.collect(),
            load: None,
            run: self.run.clone(),
        };
        self.set_may_be_committed(true);
        let outcome = node.commit(commit, yields_on, execution).await;
        self.set_may_be_committed(match &outcome {
            Ok(outcome) => matches!(outcome, Outcome::Applied(_)),
            Err(error) => error.kind == ErrorKind::OutcomeUnknown,
        });
        outcome
    }

    pub fn consumptions(&self) -> impl Iterator<Item = Consumption> {
        self.consumed.iter().map(|(stream, consumed)| {
            let pinned = self.pins[stream].snapshot.state.stream(*stream);
            Consumption {
                stream: *stream,
                generation: pinned.expect("it was read there").generation,
                moves: consumed.moves.values().copied().collect(),
                resets: consumed.resets,
                resets_all: consumed.resets_all,
                named: consumed.named.clone(),
            }
        })
    }

    fn set_may_be_committed(&mut self, may_be_committed: bool) {
        for write in &mut self.writes {
            write.staged.set_may_be_committed(may_be_committed);
        }
    }
}

impl PendingWrite {
    fn holders(&self) -> Vec<(TabletId, Vec<ReplicaId>)> {
        let holders = |sent: &[Replica]| {
            let holders = sent.iter().filter(|r| self.staged.is_held_by(r.backend));
            holders.map(|replica| replica.id).collect()
        };
        let shares = self.shares.iter();
        shares.map(|(id, sent)| (*id, holders(sent))).collect()
    }

    /// Asks a replica whether a condition holds for this write's share of a tablet in `state`.
    pub async fn check(
        &self,
        node: &Node,
        state: &State,
        id: TabletId,
        condition: Condition,
    ) -> Result<bool> {
        let tablet = state
            .tablet(id)
            .ok_or_else(|| error!(Internal, "tablet {id} is unknown"))?;
        let check = Check {
            tablet: id,
            version: tablet.version,
            schema: state.table(self.table)?.schema().clone(),
            write: self.staged.id(),
            condition,
        };
        let replicas = node.backends.replicas(state, tablet)?;
        Box::pin(failover::check(replicas, check)).await
    }
}

/// A tablet that a state does not have yet is empty in it.
fn version_in(state: &State, tablet: TabletId) -> Tso {
    state
        .tablet(tablet)
        .map_or(Tso::ZERO, |tablet| tablet.version)
}

/// A commit cannot be overtaken within its turn, so it needs another only if the leader has changed.
pub const TURNS_MAX: usize = 20;

pub fn turns_kept_lapsing() -> Error {
    error!(
        Unavailable,
        "Nothing was committed, because this frontend kept losing touch with the leader"
    )
}
