//! Table locks, which the leader hands out so that a commit that met a conflict can finish.
//!
//! A commit normally holds a shared lock on the tables that it writes, so commits do not wait for
//! each other. After a version conflict, a transaction takes the exclusive lock, so that its tables
//! do not change while it checks its rows or runs again.
//!
//! A lock lapses without notice if the leader changes or cannot reach the holder. That is safe,
//! because locks only ensure progress. The state machine still checks the tablet versions that each
//! commit requires.

use std::collections::BTreeSet;
use std::sync::Arc;

use dashmap::DashMap;
use freshet_types::TableId;
use tokio::sync::RwLock;

use super::LockGuards;

/// The leader's lock for each table. The locks are fair, and are always taken in order of table id,
/// so there is no starvation and no deadlock.
#[derive(Default)]
pub(crate) struct TableLocks(DashMap<TableId, Arc<RwLock<()>>>);

/// An exclusive lock on some tables. Until it is dropped or lapses, no other commit writes rows to
/// them. It does not block DDL.
pub struct TableLock {
    pub tables: BTreeSet<TableId>,
    _guards: LockGuards,
}

impl TableLock {
    pub(crate) fn new(tables: BTreeSet<TableId>, _guards: LockGuards) -> Self {
        Self { tables, _guards }
    }
}

impl TableLocks {
    pub async fn lock(&self, tables: &BTreeSet<TableId>, exclusive: bool) -> LockGuards {
        let mut held = LockGuards::new();
        for table in tables {
            match exclusive {
                true => held.push(Box::new(self.lock_of(*table).write_owned().await)),
                false => held.push(Box::new(self.lock_of(*table).read_owned().await)),
            }
        }
        held
    }

    /// Takes shared locks without waiting. Returns `None` if somebody holds the exclusive lock on
    /// one of the tables, or is waiting for it.
    pub fn try_lock_shared(&self, tables: &BTreeSet<TableId>) -> Option<LockGuards> {
        let lock_shared =
            |table: &TableId| Some(Box::new(self.lock_of(*table).try_read_owned().ok()?) as _);
        tables.iter().map(lock_shared).collect()
    }

    /// Frees the locks that nobody holds or waits for.
    pub fn forget_idle(&self) {
        self.0.retain(|_, lock| Arc::strong_count(lock) > 1);
    }

    fn lock_of(&self, table: TableId) -> Arc<RwLock<()>> {
        self.0.entry(table).or_default().clone()
    }
}
