//! The refreshes that a statement has made for its own reads. They are never committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_meta::{MetaState, Table};
use freshet_types::TableId;

use super::Transaction;

#[derive(Default)]
pub struct ViewOverlay {
    pub work: Transaction,
    /// The statement's snapshot with the partitions that the refreshes added.
    pub state: Option<Arc<MetaState>>,
    /// For each view that was tried, whether its rows are now current.
    pub is_caught_up: BTreeMap<TableId, bool>,
}

impl ViewOverlay {
    /// The catalog in which the table has the overlay's partitions, if the overlay covers it.
    pub fn state_for(&self, table: TableId) -> Option<&Arc<MetaState>> {
        self.state
            .as_ref()
            .filter(|_| self.is_caught_up.contains_key(&table))
    }

    pub fn table<'a>(&'a self, table: &'a Arc<Table>) -> &'a Arc<Table> {
        let own = self
            .state_for(table.id)
            .and_then(|it| it.table(table.id).ok());
        own.unwrap_or(table)
    }
}
