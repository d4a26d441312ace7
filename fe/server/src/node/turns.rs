//! Turns at committing to a table.
//!
//! Commits normally pass together. One that was overtaken takes a turn alone, so that the table
//! holds still while it checks its rows or runs again. Turns only ensure progress: the versions
//! that a commit requires are what make it safe.

use std::collections::BTreeSet;
use std::sync::Arc;

use dashmap::DashMap;
use freshet_common::TableId;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

/// Locks are fair, and are always taken in order of table, so no wait is endless.
#[derive(Default)]
pub struct Turns(DashMap<TableId, Arc<RwLock<()>>>);

/// While it lives, nobody else commits to its tables.
pub struct Turn {
    pub tables: BTreeSet<TableId>,
    _guards: Vec<OwnedRwLockWriteGuard<()>>,
}

impl Turns {
    pub async fn together(&self, tables: &BTreeSet<TableId>) -> Vec<OwnedRwLockReadGuard<()>> {
        let mut guards = Vec::new();
        for table in tables {
            guards.push(self.lock(*table).read_owned().await);
        }
        guards
    }

    pub async fn alone(&self, tables: BTreeSet<TableId>) -> Turn {
        let mut guards = Vec::new();
        for table in &tables {
            guards.push(self.lock(*table).write_owned().await);
        }
        Turn {
            tables,
            _guards: guards,
        }
    }

    pub fn forget_idle(&self) {
        self.0.retain(|_, lock| Arc::strong_count(lock) > 1);
    }

    fn lock(&self, table: TableId) -> Arc<RwLock<()>> {
        self.0.entry(table).or_default().clone()
    }
}
