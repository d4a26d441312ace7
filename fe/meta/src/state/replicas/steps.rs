//! Applying the steps of repair, by which replicas join and leave a tablet.
//!
//! A tablet has one [`ReplicaMove`] at a time, which adds a replica, removes one, or does both.
//!
//! 1. **Begin.** The new replica is *joining*. It copies a peer and is sent writes and commits, but
//!    it is not read and does not count towards a majority. Writers also seek a majority of the
//!    next replica set, so the switch fails none of them.
//! 2. **Switch.** The new replica enters the replica set, and the old one is *leaving*. That one is
//!    sent nothing more, but it may have one of the only two copies of a recent write.
//! 3. **Erase.** The leaving replica is dropped, once a majority of the replica set has saved
//!    everything that it had.

use std::sync::Arc;

use freshet_types::partition::Replica;
use freshet_types::{BackendId, ReplicaId, TableId, TabletId, Tso, WriteId};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::state::MetaState;
use crate::state::catalog::{LeavingReplica, ReplicaMove, TabletEntry};

/// One decision of the repair loop. A step does nothing if it no longer fits the state, so it is
/// safe to propose twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RepairStep {
    /// Starts a move.
    Begin {
        tablet: TabletId,
        to: Option<BackendId>,
        removes: Option<Replica>,
    },
    /// Gives up the move that began at this TSO.
    Cancel(TabletId, Tso),
    /// Ends the move that began at this TSO. The joining replica enters the replica set, and the
    /// removed one starts leaving.
    Switch(TabletId, Tso),
    /// Drops a leaving replica.
    Erase(TabletId, Replica),
    /// Records that a replica has fetched its fragment of a prepared write.
    #[serde(rename = "Hold")]
    RecordFragment(TabletId, ReplicaId, WriteId),
    /// Shortens the feed of a backend that has missed too many commits.
    CondenseFeed { backend: BackendId, through: Tso },
    /// Forgets a backend that has no replica.
    Remove(BackendId),
    /// Changes a table's number of replicas, where that number follows the number of backends.
    SetReplicas(TableId, usize),
}

impl MetaState {
    pub(crate) fn apply_repair_step(&mut self, step: RepairStep) {
        let id = match step {
            RepairStep::CondenseFeed { backend, through } => {
                // Condensing makes the backend drop the tablets that the catalog lacks. Those would
                // include the tablets of a running restore.
                if self.backends.contains_key(&backend) && self.running_restore().is_none() {
                    self.condense_feed(backend, through);
                }
                return;
            }
            RepairStep::RecordFragment(tablet, replica, write) => {
                return self.record_fragment(write, tablet, replica);
            }
            RepairStep::SetReplicas(table, replicas) => return self.set_replicas(table, replicas),
            RepairStep::Remove(backend) => {
                if !self.tablets.values().any(|tablet| tablet.is_on(backend)) {
                    self.forget_feed(backend, Tso::MAX);
                    self.backends.remove(&backend);
                }
                return;
            }
            RepairStep::Begin { tablet, .. }
            | RepairStep::Cancel(tablet, _)
            | RepairStep::Switch(tablet, _)
            | RepairStep::Erase(tablet, _) => tablet,
        };
        if let Some(mut tablet) = self.tablets.get(&id).cloned() {
            self.change_replicas(id, &mut tablet, step);
            self.tablets.insert(id, tablet);
        }
    }

    fn change_replicas(&mut self, id: TabletId, tablet: &mut TabletEntry, step: RepairStep) {
        match (step, tablet.moving.as_deref().copied()) {
            (RepairStep::Begin { to, removes, .. }, None) => {
                self.begin_move(id, tablet, to, removes)
            }
            (RepairStep::Cancel(_, since), Some(moving)) if moving.since == since => {
                tablet.moving = None;
                if let Some(joining) = moving.adds {
                    self.drop_replica(id, tablet, joining);
                }
            }
            (RepairStep::Switch(_, since), Some(moving))
                if moving.since == since && self.may_switch(id, tablet) =>
            {
                tablet.replicas = tablet.next_replicas().collect();
                tablet.moving = None;
                tablet
                    .leaving
                    .extend(moving.removes.map(|replica| LeavingReplica {
                        replica,
                        since: self.last_tso(),
                        version: tablet.version,
                    }));
            }
            (RepairStep::Erase(_, replica), _)
                if tablet.leaving.iter().any(|l| l.replica == replica) =>
            {
                tablet.leaving.retain(|leaving| leaving.replica != replica);
                self.drop_replica(id, tablet, replica);
            }
            _ => {}
        }
    }

    /// Whether every prepared load could still commit after the tablet's move has switched.
    pub(super) fn may_switch(&self, id: TabletId, tablet: &TabletEntry) -> bool {
        self.majority_has_prepared_writes(id, &tablet.next_replicas().collect_vec())
    }

    fn begin_move(
        &mut self,
        id: TabletId,
        tablet: &mut TabletEntry,
        to: Option<BackendId>,
        removes: Option<Replica>,
    ) {
        let (count, wanted) = (tablet.replicas.len(), self.replicas_wanted(tablet));
        let is_needed = match (to, removes) {
            (Some(_), Some(_)) => true,
            (Some(_), None) => count < wanted,
            (None, Some(_)) => count > wanted,
            (None, None) => false,
        };
        let is_open = |to| self.backend(to).is_some_and(|to| to.draining.is_none());
        let is_possible = to.is_none_or(|to| is_open(to) && !tablet.is_on(to))
            && removes.is_none_or(|replica| tablet.replicas.contains(&replica));
        if !(is_needed && is_possible) {
            return;
        }
        let adds = to.map(|backend| {
            if tablet.version != Tso::ZERO {
                self.feed_entry(backend)
                    .catch_up_to
                    .push((id, tablet.version));
                // The peer that it copies may not have heard of the newest index yet.
                let indexes = self.tables[&tablet.table].schema().index_columns();
                if !indexes.is_empty() {
                    self.send_indexes(backend, [id].into(), indexes);
                }
            }
            self.counters.last_id += 1;
            let id = ReplicaId(self.counters.last_id);
            Replica { id, backend }
        });
        tablet.moving = Some(Arc::new(ReplicaMove {
            adds,
            removes,
            since: self.last_tso(),
            version: tablet.version,
        }));
    }

    /// Tells a replica's backend to drop it. That is needless if the tablet was never written,
    /// since backends have not heard of it.
    pub(crate) fn drop_replica(&mut self, id: TabletId, tablet: &TabletEntry, replica: Replica) {
        if tablet.version != Tso::ZERO {
            self.feed_entry(replica.backend).dropped.push(id);
        }
    }
}
