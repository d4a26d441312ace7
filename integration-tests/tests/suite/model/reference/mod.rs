//! What the documentation says a database holds, written for plainness and not for speed.
//!
//! Every commit keeps a whole copy of each partition that it writes, and every read of the past compares
//! or returns those copies. Commits are numbered from 1; the reference knows nothing of TSOs or tablets.

mod partition;
mod stream;
mod table;
mod transaction;

use std::collections::BTreeMap;

pub use partition::{Change, Event, Kind, Mode, Partition};
pub use stream::{Form, Position, Progress, Stream};
pub use table::{AMOUNT, Binlog, Column, ID, Layout, PART, REV, Row, TAG, Table, Value};
pub use transaction::{Fate, Transaction};

/// Tables, partitions, columns, streams and rows draw from one sequence.
pub type Id = u64;
pub type Commit = u64;

#[derive(Default)]
pub struct Reference {
    pub tables: BTreeMap<Id, Table>,
    pub streams: BTreeMap<Id, Stream>,
    pub last_commit: Commit,
    ids_taken: Id,
}

impl Reference {
    pub fn new_id(&mut self) -> Id {
        self.ids_taken += 1;
        // Past the columns that every table has.
        REV + self.ids_taken
    }

    pub fn table_mut(&mut self, table: Id) -> &mut Table {
        self.tables.get_mut(&table).expect("the table exists")
    }

    /// Replaces a partition with a new, empty one of the same name.
    pub fn truncate(&mut self, table: Id, index: usize) {
        let id = self.new_id();
        let old = &mut self.table_mut(table).partitions[index];
        *old = Partition::new(id, old.name.clone(), old.slot);
    }
}
