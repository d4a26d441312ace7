//! Scans: reading a tablet's rows or changes as a lazy stream of batches.
//!
//! A query sends a [`ScanRequest`] for each tablet that it reads, naming the tablet's version in
//! its snapshot. The `service` waits until the tablet has reached that version, and calls
//! [`scan()`] with its state. The state may be newer, so the scan hides whatever later commits did.
//!
//! # What a scan can read
//!
//! Suppose that a commit at TSO 10 inserts `(1, a)`, one at 20 updates it to `(1, b)`, and one at
//! 30 updates it to `(1, c)`. At version 30:
//!
//! | Source | Result | How it is read |
//! |---|---|---|
//! | The rows | `c` | The data parts, without their deleted rows (`live_rows`) |
//! | The rows at TSO 10 | `a` | Unchanged rows, plus each changed key's first before-image |
//! | Detailed changes after 10 | `a` to `b`, `b` to `c` | Record by record (`changes`) |
//! | `min_delta` after 10 | `a` to `c` | Each key's first and last record (`net_changes`) |
//!
//! A transaction that reads its own staged writes has them merged into a private copy of the parts
//! first. Rows come in no promised order.
//!
//! # Filters
//!
//! `prune` searches each segment by key and by index, and skips zones. The rows of a data part that
//! are left are then tested against the other filters (`row_filter`). Binlog records are only
//! searched by key, since a filter on a value could remove one side of an update. Some rows that
//! fail the filters may remain, so the caller filters again.
//!
//! `estimate`, `record_counts` and `binlog_size` answer questions about sizes without returning
//! rows.
//!
//! # Invariants
//!
//! - A scan reads one immutable state, so commits and compactions neither wait for it nor change
//!   its result. It fails if the version or the records that it needs are no longer kept.
//! - Segments are loaded, and staged writes merged, on blocking threads. Batches are built by
//!   whoever polls the stream, each in a bounded time. So a scan that nobody polls uses no thread,
//!   and holds only its tablet's segments.
//! - A batch is a copy, and keeps no file mapped. It is returned only if its files were intact both
//!   before and after it was built.
//! - A scan changes nothing in the tablet. If merging staged writes made files, they are deleted
//!   once the scan is dropped, or after a crash.

mod binlog_size;
mod changes;
mod estimate;
mod listed;
mod live_rows;
mod mask;
mod net_changes;
mod overlay;
mod prune;
mod ranges;
mod record_counts;
mod row_filter;
mod slices;

use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use freshet_api::backend::{BatchStream, ChangeMode, ScanColumn, ScanRequest, ScanSource};
use freshet_env::memory;
use freshet_types::schema::{Column, KeyModel};
use freshet_types::{ColumnId, Result, Tso, TsoRange, bail};
use futures::{Stream, StreamExt, TryStreamExt, future, stream};

pub use binlog_size::binlog_size;
pub use estimate::estimate;
pub use record_counts::count_records;

use crate::resources::inline_or_blocking;
use crate::segment::{BatchBudget, Segment, SegmentRows, read_intact};
use crate::storage::Storage;
use crate::tablet::{BinlogReader, BinlogRun, DataPart, RowVisibility, TabletState};
use crate::wal::StagedRows;
use changes::RecordOutput;
use net_changes::NetOutput;
use prune::RowPruner;

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 1 << 20;
/// A batch may take this much for each column even beyond [`BATCH_BYTES`], since each array has a
/// fixed cost.
const COLUMN_BYTES: usize = 8 << 10;
/// Batches are this many times smaller while memory is tight.
const TIGHT_DIVISOR: usize = 4;
/// Opening more runs than this takes too long for an async task.
const QUICK_RUNS_MAX: usize = 64;
/// A scan yields to other tasks this often.
const YIELD_INTERVAL: Duration = Duration::from_millis(1);

/// Starts a scan. `state` must have reached its version, and `staged` are the writes that it names.
pub async fn scan(
    storage: &Arc<Storage>,
    state: Arc<TabletState>,
    scan: ScanRequest,
    staged: Vec<Arc<StagedRows>>,
) -> Result<BatchStream> {
    let request = Arc::new(ValidatedScan::new(scan)?);
    let scan = &request.scan;
    let (version, is_unique) = (scan.version, scan.schema.model == KeyModel::Unique);
    let visible = |tso_range: TsoRange| TsoRange {
        through: tso_range.through.min(version),
        ..tso_range
    };
    let live_rows = |parts: &[DataPart], version, inserted_through| {
        let visibility = RowVisibility {
            version,
            inserted_through,
        };
        live_rows::read(&request, parts, visibility)
    };
    let batches = match scan.source {
        ScanSource::Rows { .. } => match overlay::overlay(storage, &state, scan, staged).await? {
            Some(parts) => live_rows(&parts, Tso::MAX, Tso::MAX)?,
            None => {
                state.check_readable(version)?;
                live_rows(&state.parts, version, version)?
            }
        },
        ScanSource::RowsAt(tso) => {
            let tso = tso.min(version);
            state.check_readable(version)?;
            let unchanged = live_rows(&state.parts, version, tso)?;
            if tso < version {
                let since = TsoRange {
                    after: tso,
                    through: version,
                };
                let replaced = match is_unique {
                    true => read_net_changes(&request, &state, since, NetOutput::RowAtStart)?,
                    false => read_records(&request, &state, since, RecordOutput::RemovedRow(tso))?,
                };
                unchanged.chain(replaced).boxed()
            } else {
                unchanged
            }
        }
        ScanSource::Records(tso_range) => {
            read_records(&request, &state, visible(tso_range), RecordOutput::Raw)?
        }
        ScanSource::Changes(tso_range, ChangeMode::MinDelta) if is_unique => {
            read_net_changes(&request, &state, visible(tso_range), NetOutput::NetChange)?
        }
        ScanSource::Changes(tso_range, ChangeMode::Detail) => {
            read_records(&request, &state, visible(tso_range), RecordOutput::Detail)?
        }
        ScanSource::Deletes(tso_range) => {
            read_records(&request, &state, visible(tso_range), RecordOutput::Delete)?
        }
        ScanSource::Changes(tso_range, _) => {
            read_records(&request, &state, visible(tso_range), RecordOutput::Append)?
        }
    };
    Ok(yielding(batches).boxed())
}

/// Reads the records of a TSO range, one run at a time.
fn read_records(
    request: &Arc<ValidatedScan>,
    state: &TabletState,
    tso_range: TsoRange,
    output: RecordOutput,
) -> Result<BatchStream> {
    state.check_kept(tso_range)?;
    let request = Arc::clone(request);
    let mut runs = state.runs_in(tso_range);
    if let RecordOutput::Delete | RecordOutput::RemovedRow(_) = output {
        runs.retain(|run| !run.deleted.is_empty());
    }
    let runs = stream::iter(runs).then(move |run| {
        read(
            Arc::clone(&request),
            vec![run],
            tso_range,
            move |request, reader| Ok(changes::batches(request, reader, output)),
        )
    });
    Ok(runs.try_flatten().boxed())
}

/// Reads all the runs of a TSO range together, merged by key.
fn read_net_changes(
    request: &Arc<ValidatedScan>,
    state: &TabletState,
    tso_range: TsoRange,
    output: NetOutput,
) -> Result<BatchStream> {
    state.check_kept(tso_range)?;
    let (request, runs) = (Arc::clone(request), state.runs_in(tso_range));
    if runs
        .iter()
        .any(|run| run.span.is_within(tso_range) && run.lacks_before_images())
    {
        bail!(
            Invalid,
            "this read requires base table to enable binlog.need_historical_value=true"
        );
    }
    let batches = read(request, runs, tso_range, move |request, reader| {
        net_changes::batches(request, reader, output)
    });
    Ok(stream::once(batches).try_flatten().boxed())
}

/// Opens the runs, and returns the batches that `build` makes of their records.
async fn read<I: Iterator<Item = Result<RecordBatch>> + Send + 'static>(
    request: Arc<ValidatedScan>,
    runs: Vec<BinlogRun>,
    tso_range: TsoRange,
    build: impl FnOnce(Arc<ValidatedScan>, BinlogReader) -> Result<I> + Send + 'static,
) -> Result<BatchStream> {
    let is_quick = |run: &BinlogRun| {
        run.segments().all(Segment::is_loaded) && request.pruner.is_quick(run.rows.row_count(), &[])
    };
    let is_quick = runs.len() <= QUICK_RUNS_MAX && runs.iter().all(is_quick);
    let open = move || {
        let pruner = &request.pruner;
        let reader = BinlogReader::of_rows(&runs, tso_range, |rows| {
            pruner
                .searches_key()
                .then(|| pruner.search_key(rows))
                .transpose()
        })?;
        Ok(while_intact(
            reader.sources.clone(),
            build(request, reader)?,
        ))
    };
    inline_or_blocking(is_quick, open).await
}

/// Passes the batches on, but fails if the file of one of their sources is truncated.
fn while_intact(
    sources: Vec<Arc<SegmentRows>>,
    mut batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
) -> BatchStream {
    let next = move || read_intact(&sources, || batches.next().transpose()).transpose();
    stream::iter(iter::from_fn(next)).boxed()
}

/// Yields to the runtime at intervals, and drops empty batches. Readers produce those after a
/// stretch of work that found no rows, to give this a chance to yield.
fn yielding(batches: BatchStream) -> impl Stream<Item = Result<RecordBatch>> {
    let mut last_yield = Instant::now();
    let batches = batches.then(move |batch| {
        let should_yield = last_yield.elapsed() >= YIELD_INTERVAL;
        if should_yield {
            last_yield = Instant::now();
        }
        async move {
            if should_yield {
                tokio::task::yield_now().await;
            }
            batch
        }
    });
    batches.try_filter(|batch| future::ready(batch.num_rows() > 0))
}

/// A scan whose columns are known to exist and to suit its source.
struct ValidatedScan {
    scan: ScanRequest,
    batch_schema: SchemaRef,
    budget: BatchBudget,
    /// The text columns that the scan reads.
    text_columns: Vec<ColumnId>,
    pruner: RowPruner,
}

impl ValidatedScan {
    fn new(scan: ScanRequest) -> Result<Self> {
        for column in &scan.columns {
            let is_offered = match column {
                ScanColumn::Value(_) => true,
                ScanColumn::Before(_) => matches!(scan.source, ScanSource::Records(_)),
                ScanColumn::Op => {
                    !matches!(scan.source, ScanSource::Rows { .. } | ScanSource::RowsAt(_))
                }
                ScanColumn::Tso | ScanColumn::Lsn => true,
            };
            if !is_offered {
                bail!(Internal, "a scan of {:?} has no {column:?}", scan.source);
            }
        }
        let batch_schema = scan.batch_schema()?;
        let stored = scan.columns.iter().filter_map(|column| match column {
            ScanColumn::Value(id) | ScanColumn::Before(id) => scan.schema.column(*id),
            ScanColumn::Op | ScanColumn::Tso | ScanColumn::Lsn => None,
        });
        let read: Vec<_> = match scan.source {
            // `min_delta` compares every column, to leave out the keys that end as they started.
            ScanSource::Changes(_, ChangeMode::MinDelta) => scan.schema.columns.iter().collect(),
            _ => stored.collect(),
        };
        let text_columns = read
            .iter()
            .filter(|it| it.column_type.bytes_max().is_some());
        let bytes = BATCH_BYTES.max(read.len() * COLUMN_BYTES);
        Ok(Self {
            batch_schema,
            text_columns: text_columns.map(|column| column.id).collect(),
            budget: BatchBudget::for_columns(read, bytes),
            pruner: RowPruner::new(&scan)?,
            scan,
        })
    }

    /// Returns the budget for the next batch.
    fn budget(&self) -> BatchBudget {
        match memory::is_tight() {
            true => self.budget.divided_by(TIGHT_DIVISOR),
            false => self.budget,
        }
    }

    fn column(&self, id: ColumnId) -> &Column {
        let column = self.scan.schema.column(id);
        column.expect("the batch schema was built from these columns")
    }

    fn batch(
        &self,
        rows: usize,
        build: impl FnMut(ScanColumn) -> Result<ArrayRef>,
    ) -> Result<RecordBatch> {
        let batch_schema = Arc::clone(&self.batch_schema);
        if rows == 0 {
            return Ok(RecordBatch::new_empty(batch_schema));
        }
        let columns = self.scan.columns.iter().copied().map(build);
        let columns = columns.collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(
            batch_schema,
            columns,
            &options,
        )?)
    }
}
