//! What the documentation says a database holds, written for plainness and not for speed.
//!
//! Every commit keeps a whole copy of each partition that it writes, and the records that lead to it.
//! Nothing is ever forgotten: a truncation is one more version of its partition, and a dropped partition
//! stays with its table. Commits are numbered from 1; the reference knows nothing of TSOs or tablets.

mod batch;
mod events;
mod partition;
mod pin;
mod stream;
mod table;
mod transaction;

use std::collections::BTreeMap;

pub use batch::{Batch, Position};
pub use events::{Event, Kind, Mode, Window, events};
pub use partition::{Change, Partition, Status};
pub use stream::{Form, OnTruncate, Progress, Read, Stream};
pub use table::{AMOUNT, Binlog, Column, ID, Layout, PART, PARTS, REV, Row, TAG, Table, Value};
pub use transaction::{Fate, Transaction};

/// Tables, partitions, columns, streams and rows draw from one sequence.
pub type Id = u64;
pub type Commit = u64;

#[derive(Default)]
pub struct Reference {
    pub tables: BTreeMap<Id, Table>,
    pub streams: BTreeMap<Id, Stream>,
    /// Oldest first.
    pub recycle_bin: Vec<DroppedTable>,
    pub last_commit: Commit,
    ids_taken: Id,
}

/// A table in the recycle bin, and the streams that wait for it.
pub struct DroppedTable {
    pub id: Id,
    pub table: Table,
    pub streams: BTreeMap<Id, Stream>,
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

    pub fn stream_mut(&mut self, stream: Id) -> &mut Stream {
        self.streams.get_mut(&stream).expect("the stream exists")
    }

    pub fn streams_on(&self, table: Id) -> Vec<Id> {
        let streams = self.streams.iter().filter(|(_, it)| it.table == table);
        streams.map(|(id, _)| *id).collect()
    }

    /// A stream and its table.
    pub fn stream(&self, id: Id) -> (&Stream, &Table) {
        let stream = &self.streams[&id];
        (stream, &self.tables[&stream.table])
    }
}
