//! The messages that stage a write on a backend: a header, batches of rows, and a seal.
//!
//! A write is one attempt at one statement's changes to one table. Its rows for one tablet are that
//! tablet's fragment. A staged write is durable but invisible, until a commit names it.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Int8Type, Int64Type, Schema, SchemaRef};
use freshet_types::schema::{Column, KeyModel, TableSchema};
use freshet_types::{ColumnId, Result, TabletId, Tso, WriteId, bail};
use serde::{Deserialize, Serialize};

/// Describes a write. It is sent to each backend before any of the rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WriteHeader {
    pub id: WriteId,
    /// The write cannot commit after this TSO, so a backend drops the write once its commit feed
    /// has passed it.
    pub deadline: Tso,
    /// The table as the writer saw it. It may have been altered by the time of the commit.
    pub schema: Arc<TableSchema>,
    pub kind: WriteKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteKind {
    /// Whole rows.
    Rows,
    /// A partial update. A live key keeps its stored values in every column that is not `given`.
    /// The rows hold defaults in those columns, which are used for keys that are not live.
    Partial { given: Vec<ColumnId> },
    /// Removes rows of a Duplicate Key table, each identified by its key, TSO and LSN. A TSO of
    /// [`Tso::MAX`] refers to a row of an earlier write in the same transaction.
    Removal,
}

pub const ACTION_FIELD: &str = "action";
pub const LSN_FIELD: &str = "lsn";
pub const REMOVED_TSO_FIELD: &str = "removed_tso";
pub const REMOVED_LSN_FIELD: &str = "removed_lsn";

impl WriteHeader {
    /// The Arrow schema of this write's batches. The last column is the LSN, which is positive and
    /// rises from row to row of a fragment, and from write to write of a transaction.
    pub fn batch_schema(&self) -> SchemaRef {
        self.kind
            .batch_schema(self.columns().iter().map(Column::stored_field))
    }

    /// The columns of the table that this write's batches begin with.
    pub fn columns(&self) -> &[Column] {
        match self.kind {
            WriteKind::Rows | WriteKind::Partial { .. } => &self.schema.columns,
            WriteKind::Removal => self.schema.keys(),
        }
    }

    /// Fails if a batch with this write's schema has an action that the table does not take.
    pub fn check_actions(&self, batch: &RecordBatch) -> Result<()> {
        if let Some(actions) = batch.column_by_name(ACTION_FIELD) {
            let highest = match self.schema.model {
                KeyModel::Unique => RowAction::Delete,
                KeyModel::Duplicate => RowAction::Put,
            };
            let allowed = RowAction::Put as i8..=highest as i8;
            let actions = actions.as_primitive::<Int8Type>().values();
            if !actions.iter().all(|action| allowed.contains(action)) {
                bail!(Internal, "a written row has an action that its table lacks");
            }
        }
        Ok(())
    }
}

impl WriteKind {
    /// The table's columns, followed by those that a write of this kind adds.
    pub(super) fn batch_schema(&self, columns: impl Iterator<Item = Field>) -> SchemaRef {
        let number = |name| Field::new(name, DataType::Int64, false);
        let others = match self {
            Self::Rows | Self::Partial { .. } => {
                vec![Field::new(ACTION_FIELD, DataType::Int8, false)]
            }
            Self::Removal => vec![number(REMOVED_TSO_FIELD), number(REMOVED_LSN_FIELD)],
        };
        let fields: Vec<_> = columns.chain(others).chain([number(LSN_FIELD)]).collect();
        Arc::new(Schema::new(fields))
    }
}

/// What a staged row does to its key. A Duplicate Key table only takes `Put`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum RowAction {
    Put = 0,
    /// Deletes the key, unless the stored row has a higher value in the sequence column. The
    /// delete's own sequence value is kept in a tombstone, even if the key was absent, and rejects
    /// later writes with lower values.
    DeleteSign = 1,
    /// Always deletes the key, and clears its sequence value.
    Delete = 2,
}

/// One message of the stream that [`super::Backend::stage`] receives.
#[derive(Clone, Debug)]
pub enum StageMessage {
    /// More rows for one tablet, unsorted, laid out as [`WriteHeader::batch_schema`].
    Rows {
        tablet: TabletId,
        batch: RecordBatch,
    },
    /// The last message. It lists what the writer sent to each tablet, for the backend to verify.
    Seal(Vec<(TabletId, FragmentChecksum)>),
}

/// The number of a fragment's rows, and a checksum of their LSNs. The writer and the backend each
/// compute one, so that a batch which is lost, repeated or out of order fails the write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FragmentChecksum {
    pub rows: u64,
    pub checksum: u32,
}

impl FragmentChecksum {
    pub fn add(&mut self, batch: &RecordBatch) {
        let lsns = batch.column(batch.num_columns() - 1);
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(lsns.as_primitive::<Int64Type>().values().inner());
        self.checksum = hasher.finalize();
        self.rows += batch.num_rows() as u64;
    }
}
