//! What a frontend asks of a backend: to stage rows, to scan tablets and to check for conflicts.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use async_trait::async_trait;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::count::{Census, Count};
use crate::filter::Filter;
use crate::link::Link;
use crate::replica::{Audit, Digest, Lack, Parcel, PreparedShare, Report};
use crate::schema::TableSchema;
use crate::upkeep::{Compaction, Weighing, Weight};
use crate::{ColumnId, Result, TabletId, Tso, WriteId, error};

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A backend, in this process or behind gRPC.
#[async_trait]
pub trait Backend: Send + Sync {
    fn link(&self) -> &Link;

    /// Takes this backend's shares of a write, and returns once they are durable. If `parts` ends
    /// without a seal, or the future is dropped before it, nothing is kept.
    async fn stage(&self, write: Write, parts: BoxStream<'static, StagePart>) -> Result<()>;

    /// Discards writes that will never commit. Unknown ids are ignored.
    async fn abort(&self, writes: Vec<WriteId>) -> Result<()>;

    /// Waits until the tablet has reached the scan's version, then reads it as of that version.
    async fn scan(&self, scan: Scan) -> Result<Batches>;

    /// About how many rows each scan would read. It waits only briefly for their versions.
    async fn estimate(&self, scans: Vec<Scan>) -> Result<Vec<u64>>;

    /// Waits as `scan` does, then tells whether the condition holds for each row of the write.
    async fn check(&self, check: Check) -> Result<bool>;

    /// Waits as `scan` does, then counts binlog records without reading their values.
    async fn count(&self, count: Count) -> Result<Census>;

    /// Moves everything applied so far from memory and the log into segment files.
    async fn flush(&self) -> Result<()>;

    /// Sends a peer what its replica of a tablet lacks.
    async fn fetch(&self, tablet: TabletId, lack: Lack) -> Result<Parcel>;

    /// Durably makes a tablet of the parcel that was fetched for a cut. The backend keeps it unless
    /// a feed entry after `since` drops it.
    async fn install(&self, tablet: TabletId, since: Tso, parcel: Parcel) -> Result<()>;

    /// Returns those of the shares that it holds durably, and starts to fetch the rest from peers.
    async fn carry(&self, shares: Vec<PreparedShare>) -> Result<Vec<PreparedShare>>;

    /// Tells how its replicas of these tablets stand, without waiting for any.
    async fn report(&self, tablets: Vec<TabletId>) -> Result<Report>;

    /// Waits as `scan` does, then reads all of a replica's files again.
    async fn audit(&self, audit: Audit) -> Result<Digest>;

    /// Waits as `scan` does, then sums up a window of the binlog.
    async fn weigh(&self, weighing: Weighing) -> Result<Weight>;

    /// Returns once the new files are in the manifests, and the unused old ones are deleted.
    async fn compact(&self, compaction: Compaction) -> Result<()>;
}

/// One attempt at one statement's changes to one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub id: WriteId,
    /// The write cannot commit after this, so a backend whose feed has passed it drops the write.
    pub deadline: Tso,
    /// The table as the writer saw it. It may have been altered by the time of the commit.
    pub schema: Arc<TableSchema>,
    pub kind: WriteKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteKind {
    /// Whole rows.
    Rows,
    /// A live key keeps its stored values in every column that is not `given`. The rows hold
    /// defaults in those columns, for keys that are not live.
    Partial { given: Vec<ColumnId> },
    /// Removes rows of a Duplicate Key table, each named by its key, TSO and LSN. [`Tso::MAX`]
    /// names a row of an earlier write in the same transaction.
    Removal,
}

pub const ACTION_FIELD: &str = "action";
pub const LSN_FIELD: &str = "lsn";
pub const REMOVED_TSO_FIELD: &str = "removed_tso";
pub const REMOVED_LSN_FIELD: &str = "removed_lsn";

impl Write {
    /// The layout of this write's batches. The last column is the LSN, which is positive and
    /// rises from row to row of a share and from write to write of a transaction.
    pub fn batch_schema(&self) -> SchemaRef {
        let number = |name| Field::new(name, DataType::Int64, false);
        let (columns, others) = match self.kind {
            WriteKind::Rows | WriteKind::Partial { .. } => (
                &self.schema.columns[..],
                vec![Field::new(ACTION_FIELD, DataType::Int8, false)],
            ),
            WriteKind::Removal => (
                self.schema.keys(),
                vec![number(REMOVED_TSO_FIELD), number(REMOVED_LSN_FIELD)],
            ),
        };
        let fields = columns.iter().map(|column| column.stored_field());
        let fields: Vec<_> = fields.chain(others).chain([number(LSN_FIELD)]).collect();
        Arc::new(Schema::new(fields))
    }
}

/// What a staged row does to its key. A Duplicate Key table only takes `Put`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Action {
    Put = 0,
    /// Deletes the key unless it loses on the sequence column. Its sequence value goes on
    /// rejecting lower writes, even if the key was absent.
    DeleteSign = 1,
    /// Always deletes the key, and clears its sequence value.
    Delete = 2,
}

#[derive(Clone, Debug)]
pub enum StagePart {
    /// More rows for one tablet, unsorted, laid out as [`Write::batch_schema`].
    Rows {
        tablet: TabletId,
        batch: RecordBatch,
    },
    /// The last part: what the writer sent to each tablet.
    Seal(Vec<(TabletId, Tally)>),
}

/// A count and a checksum of a share's rows. Both ends keep one, so that a batch which is lost,
/// doubled or out of order fails the write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub rows: u64,
    pub checksum: u32,
}

impl Tally {
    pub fn add(&mut self, batch: &RecordBatch) {
        let lsns = batch.column(batch.num_columns() - 1);
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(lsns.as_primitive::<Int64Type>().values().inner());
        self.checksum = hasher.finalize();
        self.rows += batch.num_rows() as u64;
    }
}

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

/// The commits with `after < TSO <= through`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub after: Tso,
    pub through: Tso,
}

impl Window {
    pub const ALL: Self = Self {
        after: Tso::ZERO,
        through: Tso::MAX,
    };

    pub fn contains(self, tso: Tso) -> bool {
        self.after < tso && tso <= self.through
    }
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

/// A question about one tablet's share of a staged write.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub tablet: TabletId,
    /// As in [`Scan`].
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    pub write: WriteId,
    pub condition: Condition,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Each key has the same row, by TSO and LSN, as at this earlier version, or is absent at
    /// both. For a removal: each committed row that it names is still live.
    UnchangedSince(Tso),
    /// Each key that the write puts is live, once the `earlier` staged writes are laid on top.
    KeysLive { earlier: Vec<WriteId> },
}
