//! The request to read one tablet: its rows, now or in the past, or its binlog.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result, TabletId, Tso, TsoRange, error};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use super::{ColumnFilter, WriteFragment};

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;

/// A read of one tablet.
#[derive(Clone, Debug, PartialEq)]
pub struct ScanRequest {
    pub tablet: TabletId,
    /// The tablet's version in the reader's snapshot. Later commits are invisible. At
    /// [`Tso::ZERO`] the tablet is empty, and the backend may never have heard of it.
    pub version: Tso,
    /// The table's current schema. Rows that were stored under an older one are converted to it.
    pub schema: Arc<TableSchema>,
    pub source: ScanSource,
    /// The columns to return. If there are none, the batches carry only their row counts.
    pub columns: Vec<ScanColumn>,
    /// There is at most one filter for each column.
    pub filters: Vec<ColumnFilter>,
}

/// How many rows a scan is expected to touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScanEstimate {
    /// The rows that it would give with no filters.
    pub stored: u64,
    /// The rows that it must visit, after searches of keys and indexes.
    pub read: u64,
    /// The rows that pass all of its filters.
    pub kept: u64,
    /// There is one for each of the scan's columns that leads the key or an index.
    pub values: Vec<ValueCounts>,
}

/// How often a column's values repeat within the tablet's largest segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueCounts {
    pub column: ColumnId,
    pub rows: u32,
    pub distinct: u32,
    /// The values that occur only once.
    pub singletons: u32,
}

/// Which rows a scan returns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScanSource {
    /// The live rows, with the reader's own uncommitted writes applied on top in order.
    Rows { staged: Vec<WriteFragment> },
    /// The table as it was after all commits at or before this TSO.
    RowsAt(Tso),
    /// Binlog records, one row each. Their op is a [`RecordOp`].
    Records(TsoRange),
    /// Change rows. Their op is a [`ChangeOp`]. On a Duplicate Key table, `min_delta` returns only
    /// the appends, because the delete that cancels an append may be in another tablet. The reader
    /// scans [`Self::Deletes`] too, and pairs them up.
    Changes(TsoRange, ChangeMode),
    /// Only those change rows that are deletes.
    Deletes(TsoRange),
}

/// A stream's type, or the `incrementType` of `@incr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeMode {
    AppendOnly,
    MinDelta,
    Detail,
}

impl ChangeMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::AppendOnly => "APPEND_ONLY",
            Self::MinDelta => "MIN_DELTA",
            Self::Detail => "DETAIL",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::AppendOnly, Self::MinDelta, Self::Detail]
            .into_iter()
            .find(|mode| mode.name().eq_ignore_ascii_case(name))
    }
}

/// The op codes of `binlog()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum RecordOp {
    Append = 0,
    Update = 1,
    Delete = 2,
}

/// The op codes of `@incr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ChangeOp {
    Append = 0,
    Delete = 1,
    UpdateBefore = 2,
    UpdateAfter = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ScanColumn {
    Value(ColumnId),
    /// A column of a record's before-image. Only [`ScanSource::Records`] has it.
    Before(ColumnId),
    /// The op code. [`ScanSource::Rows`] and [`ScanSource::RowsAt`] do not have it.
    Op,
    /// The TSO of the commit that wrote the row. With the LSN, it identifies a live row. A row that
    /// [`ScanSource::RowsAt`] takes from a before-image has the TSO and LSN of that binlog record.
    Tso,
    Lsn,
}

impl ScanRequest {
    /// The Arrow schema of this scan's batches.
    pub fn batch_schema(&self) -> Result<SchemaRef> {
        ScanColumn::batch_schema(&self.columns, &self.schema)
    }
}

impl ScanColumn {
    pub fn batch_schema(columns: &[Self], schema: &TableSchema) -> Result<SchemaRef> {
        let fields = columns.iter().enumerate().map(|(position, column)| {
            let data_type = match *column {
                ScanColumn::Value(id) | ScanColumn::Before(id) => {
                    let column = schema.column(id);
                    let column = column.ok_or_else(|| error!(Internal, "no column has id {id}"))?;
                    column.column_type.arrow()
                }
                ScanColumn::Op => DataType::Int8,
                ScanColumn::Tso | ScanColumn::Lsn => DataType::Int64,
            };
            Ok(Field::new(position.to_string(), data_type, true))
        });
        Ok(Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?)))
    }
}
