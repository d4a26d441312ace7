//! Reading a tablet's state as a lazy stream of batches.
//!
//! Segments are loaded, and staged writes laid on top, on blocking threads. Batches are then built
//! by whoever polls the stream, each in a bounded time. So a scan that nobody polls has no thread,
//! and holds only its tablet's segments. A batch is a copy, and keeps no file mapped.

mod binlog_size;
mod changes;
mod estimate;
mod live_rows;
mod net_changes;
mod prune;
mod record_counts;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{iter, slice};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use freshet_api::backend::{Batches, ChangeMode, Scan, ScanColumn, Source};
use freshet_env::memory;
use freshet_types::schema::{Column, KeyModel};
use freshet_types::{ColumnId, Result, Tso, Window, bail};
use futures::{Stream, StreamExt, TryStreamExt, future, stream};

pub use binlog_size::weigh;
pub use estimate::estimate;
pub use record_counts::census;

use crate::resources::unless_quick;
use crate::segment::{Budget, Rows, Segment, read_intact};
use crate::storage::Storage;
use crate::tablet::{Part, RecordReader, RecordRun, State};
use crate::wal::StagedWrite;
use changes::Shape;
use net_changes::Fold;
use prune::Sieve;

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 1 << 20;
/// A batch of many columns may be larger, since each array has a cost of its own.
const COLUMN_BYTES: usize = 8 << 10;
/// Batches are this many times smaller while memory is tight.
const TIGHT_DIVISOR: usize = 4;
/// Opening more runs than this takes too long for an async task.
const QUICK_RUNS_MAX: usize = 64;
/// A scan lets other tasks run this often.
const TURN: Duration = Duration::from_millis(1);

/// `state` has reached the scan's version, and `staged` are the writes that the scan names.
pub async fn scan(
    storage: &Arc<Storage>,
    state: Arc<State>,
    scan: Scan,
    staged: Vec<Arc<StagedWrite>>,
) -> Result<Batches> {
    let request = Arc::new(Request::new(scan)?);
    let scan = &request.scan;
    let (version, is_unique) = (scan.version, scan.schema.model == KeyModel::Unique);
    let visible = |window: Window| Window {
        through: window.through.min(version),
        ..window
    };
    let batches = match scan.source {
        Source::Rows { .. } if staged.iter().all(|w| w.runs(scan.tablet).is_empty()) => {
            let parts = state.parts_for(version, version)?;
            live_rows(&request, parts, version, version)
        }
        Source::Rows { .. } => {
            let (tablet, schema) = (scan.tablet, Arc::clone(&scan.schema));
            let lay = move |storage: &Storage| {
                state.overlay(version, tablet, &schema, &staged, storage.context())
            };
            let parts = storage.attempt(lay).await?;
            live_rows(&request, parts, Tso::MAX, Tso::MAX)
        }
        Source::RowsAt(tso) => {
            let tso = tso.min(version);
            let unchanged = live_rows(&request, state.parts_for(version, tso)?, version, tso);
            if tso < version {
                let since = Window {
                    after: tso,
                    through: version,
                };
                let replaced = match is_unique {
                    true => folded(&request, &state, since, Fold::Start)?,
                    false => unfolded(&request, &state, since, Shape::RemovedRow(tso))?,
                };
                unchanged.chain(replaced).boxed()
            } else {
                unchanged
            }
        }
        Source::Records(window) => unfolded(&request, &state, visible(window), Shape::Record)?,
        Source::Changes(window, ChangeMode::MinDelta) if is_unique => {
            folded(&request, &state, visible(window), Fold::Difference)?
        }
        Source::Changes(window, ChangeMode::Detail) => {
            unfolded(&request, &state, visible(window), Shape::Detail)?
        }
        Source::Deletes(window) => unfolded(&request, &state, visible(window), Shape::Delete)?,
        Source::Changes(window, _) => unfolded(&request, &state, visible(window), Shape::Append)?,
    };
    Ok(paced(batches).boxed())
}

fn live_rows(request: &Arc<Request>, parts: Vec<Part>, version: Tso, born_through: Tso) -> Batches {
    let request = Arc::clone(request);
    let parts = stream::iter(parts).then(move |part| {
        let request = Arc::clone(&request);
        let is_file = part.segment.is_file();
        let skips_zones = is_file && request.sieve.uses_zones();
        let reads_every_row = skips_zones || (is_file && part.span.last > born_through);
        unless_quick(part.segment.is_loaded() && !reads_every_row, move || {
            let rows = part.segment.rows()?;
            let (part, ranges) = read_intact(slice::from_ref(&rows), || {
                let mut ranges = request.sieve.search(&rows)?;
                if skips_zones {
                    ranges = request.sieve.skip_zones(&rows, ranges)?;
                }
                match ranges.is_empty() {
                    true => Ok((part, ranges)),
                    false => Ok((part.at(version, born_through)?, ranges)),
                }
            })?;
            let batches = live_rows::batches(request, part, Arc::clone(&rows), ranges);
            Ok(while_intact(vec![rows], batches))
        })
    });
    parts.try_flatten().boxed()
}

fn unfolded(
    request: &Arc<Request>,
    state: &State,
    window: Window,
    shape: Shape,
) -> Result<Batches> {
    state.check_kept(window)?;
    let request = Arc::clone(request);
    let mut runs = state.records_in(window);
    if let Shape::Delete | Shape::RemovedRow(_) = shape {
        runs.retain(|run| !run.deleted.is_empty());
    }
    let runs = stream::iter(runs).then(move |run| {
        read(
            Arc::clone(&request),
            vec![run],
            window,
            move |request, reader| Ok(changes::batches(request, reader, shape)),
        )
    });
    Ok(runs.try_flatten().boxed())
}

fn folded(request: &Arc<Request>, state: &State, window: Window, fold: Fold) -> Result<Batches> {
    state.check_kept(window)?;
    let (request, runs) = (Arc::clone(request), state.records_in(window));
    if runs
        .iter()
        .any(|run| run.span.is_within(window) && run.lacks_before_images())
    {
        bail!(
            Invalid,
            "this read requires base table to enable binlog.need_historical_value=true"
        );
    }
    let batches = read(request, runs, window, move |request, reader| {
        net_changes::batches(request, reader, fold)
    });
    Ok(stream::once(batches).try_flatten().boxed())
}

/// Opens the runs, and gives the batches that `shape` makes of their records.
async fn read<I: Iterator<Item = Result<RecordBatch>> + Send + 'static>(
    request: Arc<Request>,
    runs: Vec<RecordRun>,
    window: Window,
    shape: impl FnOnce(Arc<Request>, RecordReader) -> Result<I> + Send + 'static,
) -> Result<Batches> {
    let is_loaded = |run: &RecordRun| run.segments().all(Segment::is_loaded);
    let is_quick = runs.len() <= QUICK_RUNS_MAX && runs.iter().all(is_loaded);
    let open = move || {
        let sieve = &request.sieve;
        let reader = RecordReader::of_rows(&runs, window, |rows| {
            sieve.searches().then(|| sieve.search(rows)).transpose()
        })?;
        Ok(while_intact(
            reader.sources.clone(),
            shape(request, reader)?,
        ))
    };
    unless_quick(is_quick, open).await
}

/// The batches, or an error if one of their sources is cut short.
fn while_intact(
    sources: Vec<Arc<Rows>>,
    mut batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
) -> Batches {
    let next = move || read_intact(&sources, || batches.next().transpose()).transpose();
    stream::iter(iter::from_fn(next)).boxed()
}

/// Yields to the runtime now and then, and drops the empty batches that stand for work done.
fn paced(batches: Batches) -> impl Stream<Item = Result<RecordBatch>> {
    let mut turn_start = Instant::now();
    let batches = batches.then(move |batch| {
        let turn_is_over = turn_start.elapsed() >= TURN;
        if turn_is_over {
            turn_start = Instant::now();
        }
        async move {
            if turn_is_over {
                tokio::task::yield_now().await;
            }
            batch
        }
    });
    batches.try_filter(|batch| future::ready(batch.num_rows() > 0))
}

/// A scan whose columns exist and suit its source.
struct Request {
    scan: Scan,
    layout: SchemaRef,
    budget: Budget,
    /// The text columns that it reads.
    texts: Vec<ColumnId>,
    sieve: Sieve,
}

impl Request {
    fn new(scan: Scan) -> Result<Self> {
        for column in &scan.columns {
            let is_offered = match column {
                ScanColumn::Value(_) => true,
                ScanColumn::Before(_) => matches!(scan.source, Source::Records(_)),
                ScanColumn::Op => !matches!(scan.source, Source::Rows { .. } | Source::RowsAt(_)),
                ScanColumn::Tso | ScanColumn::Lsn => true,
            };
            if !is_offered {
                bail!(Internal, "a scan of {:?} has no {column:?}", scan.source);
            }
        }
        let layout = scan.batch_schema()?;
        let stored = scan.columns.iter().filter_map(|column| match column {
            ScanColumn::Value(id) | ScanColumn::Before(id) => scan.schema.column(*id),
            ScanColumn::Op | ScanColumn::Tso | ScanColumn::Lsn => None,
        });
        let read: Vec<_> = match scan.source {
            // It compares every column, to leave out the keys that end as they started.
            Source::Changes(_, ChangeMode::MinDelta) => scan.schema.columns.iter().collect(),
            _ => stored.collect(),
        };
        let texts = read
            .iter()
            .filter(|it| it.column_type.bytes_max().is_some());
        let bytes = BATCH_BYTES.max(read.len() * COLUMN_BYTES);
        Ok(Self {
            layout,
            texts: texts.map(|column| column.id).collect(),
            budget: Budget::for_columns(read, bytes),
            sieve: Sieve::new(&scan)?,
            scan,
        })
    }

    /// For the next batch.
    fn budget(&self) -> Budget {
        match memory::is_tight() {
            true => self.budget.divided_by(TIGHT_DIVISOR),
            false => self.budget,
        }
    }

    fn column(&self, id: ColumnId) -> &Column {
        let column = self.scan.schema.column(id);
        column.expect("the layout was built from these columns")
    }

    fn batch(
        &self,
        rows: usize,
        build: impl FnMut(ScanColumn) -> Result<ArrayRef>,
    ) -> Result<RecordBatch> {
        let layout = Arc::clone(&self.layout);
        if rows == 0 {
            return Ok(RecordBatch::new_empty(layout));
        }
        let columns = self.scan.columns.iter().copied().map(build);
        let columns = columns.collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(
            layout, columns, &options,
        )?)
    }
}
