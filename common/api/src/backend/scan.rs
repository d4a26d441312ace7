//! Reads of one tablet.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result, TabletId, Tso, Window, WriteId, error};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use super::Filter;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A read of one tablet.
#[derive(Clone, Debug, PartialEq)]
pub struct Scan {
    pub tablet: TabletId,
    /// The tablet's version in the reader's snapshot. Later commits are invisible. At
    /// [`Tso::ZERO`] the tablet is empty, and the backend may never have heard of it.
    pub version: Tso,
    /// The table's present columns, whatever the stored rows were written with.
    pub schema: Arc<TableSchema>,
    pub source: Source,
    /// May be empty; the batches then only count rows.
    pub columns: Vec<ScanColumn>,
    /// At most one for each column.
    pub filters: Vec<Filter>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// The live rows, with the reader's own staged writes laid on top in order.
    Rows { staged: Vec<WriteId> },
    /// The table as it was after all commits at or before this TSO.
    RowsAt(Tso),
    /// Binlog records, one row each. Their op is a [`RecordOp`].
    Records(Window),
    /// Change rows. Their op is a [`ChangeOp`]. On a Duplicate Key table, `min_delta` gives only
    /// the appends: the delete that cancels one may be in another tablet.
    Changes(Window, ChangeMode),
    /// Those of the change rows that are deletes.
    Deletes(Window),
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
    /// A record's before-image. Only for [`Source::Records`].
    Before(ColumnId),
    /// Not for [`Source::Rows`] and [`Source::RowsAt`].
    Op,
    /// With the LSN, a live row's identity. A row that [`Source::RowsAt`] takes from a
    /// before-image has those of its record.
    Tso,
    Lsn,
}

impl Scan {
    /// The layout of this scan's batches.
    pub fn batch_schema(&self) -> Result<SchemaRef> {
        ScanColumn::layout(&self.columns, &self.schema)
    }
}

impl ScanColumn {
    pub fn layout(columns: &[Self], schema: &TableSchema) -> Result<SchemaRef> {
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
