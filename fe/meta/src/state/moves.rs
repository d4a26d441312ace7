//! How replicas join and leave a tablet, and backends leave the cluster.
//!
//! A tablet has one [`Move`] at a time, which adds a replica, removes one, or does both. While it is
//! under way, the new replica is *joining*: it copies a peer and is sent writes and commits, but is
//! neither read nor counted. Writers also seek a majority of the set that will be, so the switch
//! fails none of them. The old replica is then *leaving*: it is sent nothing more, but may be one of
//! the only two holders of a recent write, so it is erased only once a majority of the others have
//! saved all that it had.

use std::sync::Arc;

use freshet_types::{BackendId, ReplicaId, Result, TableId, TabletId, Tso, WriteId, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Replica, State, Tablet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub adds: Option<Replica>,
    pub removes: Option<Replica>,
    /// When it began, which also names it.
    pub since: Tso,
    /// The tablet's version at `since`.
    pub version: Tso,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaving {
    pub replica: Replica,
    pub since: Tso,
    /// The tablet's version at `since`.
    pub version: Tso,
}

/// One decision of the repair loop. It does nothing if the state has moved on since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Starts a move.
    Begin {
        tablet: TabletId,
        to: Option<BackendId>,
        removes: Option<Replica>,
    },
    /// Gives up the move that began at this TSO.
    Cancel(TabletId, Tso),
    /// Ends the move that began at this TSO: one replica is counted in, and the other leaves.
    Switch(TabletId, Tso),
    /// Drops a leaving replica.
    Erase(TabletId, Replica),
    /// Counts a replica among the holders of its share of a prepared write.
    Hold(TabletId, ReplicaId, WriteId),
    CondenseFeed {
        backend: BackendId,
        through: Tso,
    },
    /// Forgets a backend that has no replica.
    Remove(BackendId),
    /// Changes the number of replicas of a table whose number follows the backends.
    SetReplicas(TableId, usize),
}

impl Tablet {
    pub fn joining(&self) -> Option<Replica> {
        self.moving.as_ref()?.adds
    }

    /// The replicas that are sent writes and commits.
    pub fn fed(&self) -> impl Iterator<Item = Replica> {
        self.replicas.iter().copied().chain(self.joining())
    }

    pub fn all_replicas(&self) -> impl Iterator<Item = Replica> {
        let leaving = self.leaving.iter().map(|leaving| leaving.replica);
        self.fed().chain(leaving)
    }

    /// The replicas as they will be after the move.
    pub fn next_replicas(&self) -> impl Iterator<Item = Replica> {
        let removed = self.moving.as_ref().and_then(|moving| moving.removes);
        self.fed().filter(move |replica| Some(*replica) != removed)
    }

    pub fn is_on(&self, backend: BackendId) -> bool {
        self.all_replicas().any(|r| r.backend == backend)
    }
}

impl State {
    pub(super) fn decommission(&mut self, address: &str) -> Result<()> {
        let named: Vec<_> = self.backends_at(address).collect();
        if named.is_empty() {
            bail!(Invalid, "No backend has the address '{address}'");
        }
        let tso = self.last_tso();
        for id in named {
            let entry = Arc::make_mut(&mut self.backends[&id]);
            entry.draining.get_or_insert(tso);
        }
        let staying = self.staying_addresses();
        if staying == 0 {
            bail!(
                Invalid,
                "Backend {address} cannot be decommissioned: too few backends would remain, since \
                 it is the last"
            );
        }
        self.lower_replication();
        let mut tables = self.tables();
        if let Some(table) = tables.find(|table| table.definition.replicas > staying) {
            bail!(
                Invalid,
                "Backend {address} cannot be decommissioned: too few backends would remain. Table \
                 '{}.{}' has replication_num {}, and there would be {staying}",
                self.database_name(table.database)?,
                table.name,
                table.definition.replicas
            );
        }
        Ok(())
    }

    pub(super) fn take_step(&mut self, step: Step) {
        let id = match step {
            Step::CondenseFeed { backend, through } => {
                // It drops the tablets that the catalog lacks, as it does those of a restore.
                if self.backends.contains_key(&backend) && self.restoring().is_none() {
                    self.condense_feed(backend, through);
                }
                return;
            }
            Step::Hold(tablet, replica, write) => return self.add_holder(write, tablet, replica),
            Step::SetReplicas(table, replicas) => return self.set_replicas(table, replicas),
            Step::Remove(backend) => {
                if !self.tablets.values().any(|tablet| tablet.is_on(backend)) {
                    self.forget_feed(backend, Tso::MAX);
                    self.backends.remove(&backend);
                }
                return;
            }
            Step::Begin { tablet, .. }
            | Step::Cancel(tablet, _)
            | Step::Switch(tablet, _)
            | Step::Erase(tablet, _) => tablet,
        };
        if let Some(mut tablet) = self.tablets.get(&id).cloned() {
            self.change_replicas(id, &mut tablet, step);
            self.tablets.insert(id, tablet);
        }
    }

    fn change_replicas(&mut self, id: TabletId, tablet: &mut Tablet, step: Step) {
        match (step, tablet.moving.as_deref().copied()) {
            (Step::Begin { to, removes, .. }, None) => self.begin_move(id, tablet, to, removes),
            (Step::Cancel(_, since), Some(moving)) if moving.since == since => {
                tablet.moving = None;
                if let Some(joining) = moving.adds {
                    self.drop_replica(id, tablet, joining);
                }
            }
            (Step::Switch(_, since), Some(moving))
                if moving.since == since && self.may_switch(id, tablet) =>
            {
                tablet.replicas = tablet.next_replicas().collect();
                tablet.moving = None;
                tablet.leaving.extend(moving.removes.map(|replica| Leaving {
                    replica,
                    since: self.last_tso(),
                    version: tablet.version,
                }));
            }
            (Step::Erase(_, replica), _) if tablet.leaving.iter().any(|l| l.replica == replica) => {
                tablet.leaving.retain(|leaving| leaving.replica != replica);
                self.drop_replica(id, tablet, replica);
            }
            _ => {}
        }
    }

    pub(super) fn may_switch(&self, id: TabletId, tablet: &Tablet) -> bool {
        self.carries_prepared(id, &tablet.next_replicas().collect_vec())
    }

    fn begin_move(
        &mut self,
        id: TabletId,
        tablet: &mut Tablet,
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
                self.feed_entry(backend).required.push((id, tablet.version));
            }
            self.counters.last_id += 1;
            let id = ReplicaId(self.counters.last_id);
            Replica { id, backend }
        });
        tablet.moving = Some(Arc::new(Move {
            adds,
            removes,
            since: self.last_tso(),
            version: tablet.version,
        }));
    }

    /// Backends have not heard of a tablet that was never written.
    pub(super) fn drop_replica(&mut self, id: TabletId, tablet: &Tablet, replica: Replica) {
        if tablet.version != Tso::ZERO {
            self.feed_entry(replica.backend).dropped.push(id);
        }
    }
}
