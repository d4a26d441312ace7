//! Reads a table's rows, or its changes, from the tablets that hold them. This is the middle of the
//! read path: the frontend decides what to read, this module fetches it, and the backends' storage
//! produces it.
//!
//! The frontend describes a table reference as a [`ScanProvider`]. The query's conditions prune it
//! to a [`ScanSelection`], from which the optimizer gets its [`estimate()`]s, and which a join may
//! prune further by its keys. What is left is listed as one [`TabletRead`] for each tablet. That
//! names the tablet, the version to read, the [`ScanSource`] of the rows, and the replicas to try.
//! The versions come from the statement's snapshot, so the scan gives the same rows whichever
//! replica serves it and whichever node runs it. A scan then goes like this:
//!
//! 1. [`ScanExec`] divides the reads among its output streams, which run in parallel.
//! 2. [`ScanReader::open`] works out which stored columns the query's [`ScanOutput`]s need.
//! 3. [`TabletRead::stored_rows`] asks a replica for those columns, and fails over to another if
//!    that one cannot serve them. The scan's filters go along, so that the backend can skip rows.
//! 4. The columns that are not stored, such as a change's type, are derived from each batch.
//!
//! That is all that a plain query needs. Reading changes has two more cases, because dropping or
//! replacing a partition writes no binlog records for its rows:
//!
//! - `removal` presents the rows of a removed partition as deletes.
//! - `pairing` matches those deletes with the appends in the partition that replaced it.
//!
//! A scan promises no order of rows, and changes nothing. Dropping its stream ends its reads.

mod estimate;
mod exec;
mod filters;
mod join_keys;
mod lookup;
mod pairing;
mod partitions;
mod provider;
mod removal;
mod selection;

use std::fmt;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Int8Array, Int64Array, RecordBatch, RecordBatchOptions, StringArray,
};
use arrow::compute::{binary, take};
use arrow::datatypes::{Int8Type, Int64Type, SchemaRef};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use freshet_api::backend::{Backend, ChangeOp, ColumnFilter, ScanColumn, ScanRequest, ScanSource};
use freshet_client::failover;
use freshet_functions::external;
use freshet_types::schema::{KeyModel, TableSchema};
use freshet_types::{BackendId, Result, TabletId, Tso};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub(crate) use self::estimate::ESTIMATE_TIMEOUT;
pub use self::estimate::{ScanSize, estimate};
pub use self::exec::ScanExec;
pub use self::pairing::{Pairing, PairingGroup};
pub use self::provider::{ScanProvider, ScanTarget, TabletSource};
pub use self::removal::PartitionRemoval;
pub use self::selection::ScanSelection;
use self::selection::TabletList;
use crate::runtime::pool::FAILOVER_CONSUMER;
use crate::stream::RowStream;

/// The names of the change types, indexed by [`ChangeOp`].
const CHANGE_TYPES: [&str; 4] = ["APPEND", "DELETE", "UPDATE_BEFORE", "UPDATE_AFTER"];

/// How many tablets one stream searches at a time.
const TABLETS_AT_ONCE: usize = 16;

/// What a scan reads of one partition.
#[derive(Clone, Debug)]
pub struct PartitionRead {
    pub name: String,
    /// Describes the read for EXPLAIN.
    pub description: String,
    /// The reads of the partition's tablets, except those that are known to give no rows.
    pub tablets: Vec<Arc<TabletRead>>,
}

/// What a scan reads of one tablet.
pub struct TabletRead {
    pub tablet: TabletId,
    pub version: Tso,
    pub source: ScanSource,
    /// Set if the rows are a stream's initial rows, which all have the partition's head as TSO.
    pub initial_rows_at: Option<Tso>,
    /// Set if the rows are to be given as the deletes of a removed partition.
    pub removal: Option<PartitionRemoval>,
    /// Set if its changes must be paired with those of other reads.
    pub group: Option<PairingGroup>,
    /// The tablet's replicas, in the order in which to try them.
    pub replicas: Vec<Arc<dyn Backend>>,
}

/// Where a column of a scan comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScanOutput {
    Stored(ScanColumn),
    /// The name of a change's op, such as `UPDATE_BEFORE`.
    ChangeType,
    /// A change's sequence number. It is derived from the LSN so that it differs for the two rows
    /// of an update, which share one record.
    ChangeLsn,
    TabletId,
    /// Always 0, since deleted rows are never read.
    DeleteSign,
}

/// What all the reads of one scan share.
#[derive(Clone)]
pub(crate) struct ScanReader {
    pub table: Arc<TableSchema>,
    pub filters: Arc<[ColumnFilter]>,
    pub context: Arc<TaskContext>,
}

impl ScanReader {
    /// Reads units of `list` in order. It asks for the first rows of `at_once` of them at a time.
    fn read(
        self,
        list: &TabletList,
        units: Vec<Vec<Arc<TabletRead>>>,
        outputs: Arc<[ScanOutput]>,
        schema: SchemaRef,
        at_once: usize,
    ) -> RowStream {
        let filters = units
            .iter()
            .map(|it| list.filters_of(&it[0], &self.filters).clone());
        let (filters, count) = (filters.collect_vec(), units.len());
        let starts = units.into_iter().zip(filters).map(move |(reads, filters)| {
            let reader = Self {
                filters,
                ..self.clone()
            };
            let opened = reader.open(reads, outputs.clone(), schema.clone());
            async move {
                let mut rows = opened.await?;
                Ok::<_, datafusion::error::DataFusionError>(match rows.try_next().await? {
                    Some(first) => stream::iter([Ok(first)]).chain(rows).left_stream(),
                    None => stream::empty().right_stream(),
                })
            }
        });
        match at_once.min(count) {
            0 | 1 => stream::iter(starts)
                .then(|start| start)
                .try_flatten()
                .boxed(),
            _ => stream::iter(starts).buffered(at_once).try_flatten().boxed(),
        }
    }

    /// Reads one tablet, or the tablets of one pairing group, and produces `outputs` from the rows.
    pub async fn open(
        self,
        reads: Vec<Arc<TabletRead>>,
        outputs: Arc<[ScanOutput]>,
        schema: SchemaRef,
    ) -> datafusion::error::Result<RowStream> {
        let first = reads[0].clone();
        let columns = outputs.iter().flat_map(|output| first.inputs(*output));
        let columns: Vec<_> = columns.unique().collect();
        let rows = match first.group {
            Some(group) => group.pairing.read(&self, &reads, &columns).await?,
            None => self.rows(&first, &columns).await?,
        };
        let batches = rows.map(move |batch| {
            let batch = batch?;
            let arrays = outputs
                .iter()
                .map(|output| first.derive(*output, &columns, &batch));
            let arrays = arrays.collect::<Result<_>>().map_err(external)?;
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            Ok(RecordBatch::try_new_with_options(
                schema.clone(),
                arrays,
                &options,
            )?)
        });
        Ok(batches.boxed())
    }

    pub async fn rows(
        &self,
        read: &TabletRead,
        columns: &[ScanColumn],
    ) -> datafusion::error::Result<RowStream> {
        match (read.removal, read.group) {
            (Some(removal), _) => removal.read(self, read, columns).await,
            (None, Some(_)) => {
                read.stored_rows(self, columns, &self.filters_on_identity())
                    .await
            }
            (None, None) => read.stored_rows(self, columns, &self.filters).await,
        }
    }

    /// Returns the filters that are safe to apply before pairing. A filter on a column outside the
    /// identity could remove one side of an update, and so change what the other side means.
    pub fn filters_on_identity(&self) -> Vec<ColumnFilter> {
        let is_key =
            |filter: &&ColumnFilter| self.table.keys().iter().any(|key| key.id == filter.column);
        let filters = self.filters.iter();
        let safe = filters.filter(|it| self.table.model == KeyModel::Duplicate || is_key(it));
        safe.cloned().collect()
    }

    pub fn batch_schema(&self, columns: &[ScanColumn]) -> datafusion::error::Result<SchemaRef> {
        ScanColumn::batch_schema(columns, &self.table).map_err(external)
    }
}

pub(crate) fn position(columns: &[ScanColumn], column: ScanColumn) -> usize {
    let position = columns.iter().position(|other| *other == column);
    position.expect("every input was asked for")
}

impl TabletRead {
    pub(crate) fn replica_ids(&self) -> impl Iterator<Item = BackendId> {
        self.replicas.iter().map(|replica| replica.link().id())
    }

    /// Builds the request to a backend, with no columns yet.
    pub(crate) fn scan(&self, table: &Arc<TableSchema>, filters: &[ColumnFilter]) -> ScanRequest {
        ScanRequest {
            tablet: self.tablet,
            version: self.version,
            schema: Arc::clone(table),
            source: self.source.clone(),
            columns: Vec::new(),
            filters: filters.to_vec(),
        }
    }

    /// Fetches the rows from a replica, as the backend gives them.
    pub(crate) async fn stored_rows(
        &self,
        reader: &ScanReader,
        columns: &[ScanColumn],
        filters: &[ColumnFilter],
    ) -> datafusion::error::Result<RowStream> {
        let scan = ScanRequest {
            columns: columns.to_vec(),
            ..self.scan(&reader.table, filters)
        };
        let memory = MemoryConsumer::new(FAILOVER_CONSUMER).register(reader.context.memory_pool());
        let reserve = move |bytes| memory.try_resize(bytes).is_ok();
        let batches = failover::scan(self.replicas.clone(), scan, reserve).await;
        Ok(batches.map_err(external)?.map_err(external).boxed())
    }

    fn inputs(&self, output: ScanOutput) -> Vec<ScanColumn> {
        match (output, self.initial_rows_at) {
            (
                ScanOutput::Stored(ScanColumn::Tso)
                | ScanOutput::ChangeType
                | ScanOutput::ChangeLsn,
                Some(_),
            )
            | (ScanOutput::TabletId | ScanOutput::DeleteSign, _) => Vec::new(),
            (ScanOutput::Stored(column), _) => vec![column],
            (ScanOutput::ChangeType, None) => vec![ScanColumn::Op],
            (ScanOutput::ChangeLsn, None) => vec![ScanColumn::Op, ScanColumn::Lsn],
        }
    }

    fn derive(
        &self,
        output: ScanOutput,
        columns: &[ScanColumn],
        batch: &RecordBatch,
    ) -> Result<ArrayRef> {
        let rows = batch.num_rows();
        let constant = |value| Arc::new(Int64Array::from_value(value, rows));
        let stored = |column| batch.column(position(columns, column));
        Ok(match (output, self.initial_rows_at) {
            (ScanOutput::TabletId, _) => constant(self.tablet.0 as i64),
            (ScanOutput::DeleteSign, _) => Arc::new(Int8Array::from_value(0, rows)),
            (ScanOutput::Stored(ScanColumn::Tso), Some(head)) => constant(head.0),
            (ScanOutput::Stored(column), _) => stored(column).clone(),
            (ScanOutput::ChangeType, Some(_)) => Arc::new(StringArray::new_repeated(
                CHANGE_TYPES[ChangeOp::Append as usize],
                rows,
            )),
            (ScanOutput::ChangeType, None) => take(
                &StringArray::from_iter_values(CHANGE_TYPES),
                stored(ScanColumn::Op),
                None,
            )?,
            (ScanOutput::ChangeLsn, Some(_)) => constant(0),
            (ScanOutput::ChangeLsn, None) => {
                let ops = stored(ScanColumn::Op).as_primitive::<Int8Type>();
                let lsns = stored(ScanColumn::Lsn).as_primitive::<Int64Type>();
                let number = |op, lsn| 2 * lsn - i64::from(op == ChangeOp::UpdateBefore as i8);
                Arc::new(binary::<_, _, _, Int64Type>(ops, lsns, number)?)
            }
        })
    }
}

impl fmt::Debug for TabletRead {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "tablet {} at {}: {:?}",
            self.tablet, self.version, self.source
        )
    }
}
