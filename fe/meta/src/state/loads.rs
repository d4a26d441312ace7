//! Loads: their labels, and the two phases in which one may commit.
//!
//! A load is decided once, under the id of its write, and the decision is remembered until the
//! write can no longer commit. So a load may be sent for its commit again, through any frontend.
//!
//! A *prepared* load has its label and waits for its decision until its write's deadline. Its holders
//! are always a majority of each tablet's replicas: the other replicas are told to fetch their
//! shares, and a move does not switch until enough of them have.

use std::sync::Arc;

use freshet_api::backend::PreparedShare;
use freshet_types::{DatabaseId, Error, ReplicaId, Result, TableId, TabletId, Tso, WriteId, error};
use serde::{Deserialize, Serialize};

use super::{Label, LabelUse, Outcome, Replica, StagedWrite, State};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub table: TableId,
    pub label: Label,
    pub write: StagedWrite,
    /// Why it cannot add a key, if it is a partial update that cannot.
    pub new_key_error: Option<Error>,
}

/// The load that a commit makes visible.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoadCommit {
    Staged(Arc<Load>),
    Prepared(WriteId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DecidedLoad {
    pub(super) database: DatabaseId,
    pub(super) table: TableId,
    is_committed: bool,
    kept_until: Tso,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadStatus<'a> {
    Prepared(&'a Arc<Load>),
    Committed,
    Aborted,
}

impl LoadStatus<'_> {
    /// Why a load with this status cannot be prepared or decided. Connectors parse it.
    pub fn refusal(status: Option<Self>, load: impl std::fmt::Display) -> Error {
        let cause = match status {
            Some(Self::Prepared(_)) => "is already pre-committed",
            Some(Self::Committed) => "is already visible, not pre-committed.",
            Some(Self::Aborted) => "is already aborted",
            None => "not found",
        };
        error!(
            Invalid,
            "errCode = 2, detailMessage = transaction [{load}] {cause}"
        )
    }
}

/// Connectors parse it.
pub fn label_used(name: &str, user: WriteId) -> Error {
    error!(
        LabelUsed,
        "errCode = 2, detailMessage = Label [{name}] has already been used, relate to txn [{user}]"
    )
}

impl State {
    pub fn load_status(&self, id: WriteId) -> Option<LoadStatus<'_>> {
        Some(match self.prepared_loads.get(&id) {
            Some(load) if load.write.deadline >= self.last_tso() => LoadStatus::Prepared(load),
            Some(_) => LoadStatus::Aborted,
            None if self.decided_loads.get(&id)?.is_committed => LoadStatus::Committed,
            None => LoadStatus::Aborted,
        })
    }

    pub fn load_target(&self, id: WriteId) -> Option<(DatabaseId, TableId)> {
        match self.prepared_loads.get(&id) {
            Some(load) => Some((load.label.database, load.table)),
            None => (self.decided_loads.get(&id)).map(|load| (load.database, load.table)),
        }
    }

    /// The last write that had a label, and the TSO after which the label is free.
    pub fn label_use(&self, database: DatabaseId, name: &str) -> Option<(WriteId, Tso)> {
        let used = self.labels.get(&(database, name.to_owned()))?;
        Some((used.write, used.expires))
    }

    /// Each label that a database remembers, in order, with its last write and the TSO after which
    /// it is free.
    pub fn labels_in(&self, database: DatabaseId) -> impl Iterator<Item = (&str, WriteId, Tso)> {
        let labels = self.labels.range((database, String::new())..);
        let labels = labels.take_while(move |((owner, _), _)| *owner == database);
        labels.map(|((_, name), used)| (name.as_str(), used.write, used.expires))
    }

    pub fn check_label(&self, database: DatabaseId, name: &str) -> Result<()> {
        match self.label_use(database, name) {
            Some((user, expires)) if expires >= self.last_tso() => Err(label_used(name, user)),
            _ => Ok(()),
        }
    }

    /// The shares of prepared writes that replicas lack.
    pub fn uncarried_shares(&self) -> impl Iterator<Item = (Replica, PreparedShare)> {
        self.prepared_shares().flat_map(|(share, holders)| {
            let replicas = self
                .tablet(share.tablet)
                .into_iter()
                .flat_map(|it| it.fed());
            let lacking = replicas.filter(|replica| !holders.contains(&replica.id));
            lacking.map(move |replica| (replica, share))
        })
    }

    /// Whether a majority of `replicas` holds each prepared write of a tablet.
    pub(super) fn carries_prepared(&self, tablet: TabletId, replicas: &[Replica]) -> bool {
        let mut shares = self
            .prepared_shares()
            .filter(|(share, _)| share.tablet == tablet);
        shares.all(|(_, holders)| is_majority(replicas, holders))
    }

    pub(super) fn add_holder(&mut self, write: WriteId, tablet: TabletId, replica: ReplicaId) {
        if let Some(load) = self.prepared_loads.get_mut(&write) {
            let mut shares = Arc::make_mut(load).write.shares.iter_mut();
            if let Some((_, holders)) = shares.find(|(id, _)| *id == tablet)
                && !holders.contains(&replica)
            {
                holders.push(replica);
            }
        }
    }

    pub(super) fn prepare_load(&mut self, load: &Arc<Load>) -> Result<Outcome> {
        self.check_is_new(load.write.id)?;
        self.take_label(&load.label, load.write.deadline)?;
        if let Some(refusal) = self.check_write(&load.write)? {
            return Ok(refusal);
        }
        self.prepared_loads.insert(load.write.id, load.clone());
        Ok(Outcome::Applied(self.last_tso()))
    }

    /// Gives the load whose write the commit must go on to apply.
    pub(super) fn commit_load(&mut self, commit: &LoadCommit) -> Result<Arc<Load>> {
        let load = match commit {
            LoadCommit::Staged(load) => self.check_is_new(load.write.id).map(|()| load.clone())?,
            LoadCommit::Prepared(id) => match self.load_status(*id) {
                Some(LoadStatus::Prepared(load)) => load.clone(),
                status => return Err(LoadStatus::refusal(status, id)),
            },
        };
        self.decide(&load, true);
        self.take_label(&load.label, self.last_tso().plus(load.label.keep))?;
        Ok(load)
    }

    /// After this, no copy of its commit that is still on its way can succeed.
    pub(super) fn abort_load(&mut self, load: &Load) -> Result<()> {
        match self.load_status(load.write.id) {
            None | Some(LoadStatus::Prepared(_)) => self.decide(load, false),
            status => return Err(LoadStatus::refusal(status, load.write.id)),
        }
        Ok(())
    }

    pub(super) fn take_label(&mut self, label: &Label, expires: Tso) -> Result<()> {
        self.check_label(label.database, &label.name)?;
        let write = label.write;
        (self.labels).insert(
            (label.database, label.name.clone()),
            LabelUse { write, expires },
        );
        Ok(())
    }

    /// A label that is free stays for as long as its load, which can be looked up by it.
    pub(super) fn forget_expired_loads(&mut self) {
        let (tso, before) = (self.last_tso(), self.clone());
        let prepared = before.prepared_loads.values();
        for load in prepared.filter(|load| load.write.deadline < tso) {
            self.decide(load, false);
        }
        for (id, load) in &before.decided_loads {
            if load.kept_until < tso {
                self.decided_loads.remove(id);
            }
        }
        let decided = self.decided_loads.clone();
        self.forget_labels(|_, used| used.expires < tso && !decided.contains_key(&used.write));
    }

    fn check_is_new(&self, id: WriteId) -> Result<()> {
        match self.load_status(id) {
            None => Ok(()),
            status => Err(LoadStatus::refusal(status, id)),
        }
    }

    /// It also frees the label, if the load has it.
    pub(super) fn decide(&mut self, load: &Load, is_committed: bool) {
        let Load { label, write, .. } = load;
        self.prepared_loads.remove(&write.id);
        if let Some(used) = self.labels.get_mut(&(label.database, label.name.clone()))
            && used.write == write.id
        {
            used.expires = Tso::ZERO;
        }
        let decided = DecidedLoad {
            database: label.database,
            table: load.table,
            is_committed,
            kept_until: write.deadline.max(self.last_tso().plus(label.keep)),
        };
        self.decided_loads.insert(write.id, decided);
    }

    fn prepared_shares(&self) -> impl Iterator<Item = (PreparedShare, &[ReplicaId])> {
        let writes = self.prepared_loads.values().map(|load| &load.write);
        let waiting = writes.filter(|write| write.deadline >= self.last_tso());
        waiting.flat_map(|write| {
            write.shares.iter().map(|(tablet, holders)| {
                let share = PreparedShare {
                    write: write.id,
                    tablet: *tablet,
                    deadline: write.deadline,
                };
                (share, &holders[..])
            })
        })
    }
}

pub(super) fn is_majority(replicas: &[Replica], holders: &[ReplicaId]) -> bool {
    let holding = replicas.iter().filter(|r| holders.contains(&r.id));
    holding.count() * 2 > replicas.len()
}
