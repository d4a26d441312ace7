//! Reading a tablet's state as a lazy stream of batches.
//!
//! Files are verified, and staged writes laid on top, on blocking threads. Batches are then built
//! by whoever polls the stream, each in a bounded time.

mod changes;
mod estimate;
mod live;
mod net;
mod sieve;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use freshet_common::backend::{Batches, ChangeMode, Scan, ScanColumn, Source, Window};
use freshet_common::schema::{Column, KeyModel};
use freshet_common::{ColumnId, Result, Tso, bail};
use futures::{Stream, StreamExt, TryStreamExt, future, stream};

use crate::merge::overlay;
use crate::segment::Budget;
use crate::stage::StagedWrite;
use crate::tablet::{Part, RecordReader, RecordRun, State};
use changes::Shape;
pub use estimate::estimate;
use net::Fold;
use sieve::Sieve;

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 32 << 20;
/// A scan lets other tasks run this often.
const TURN: Duration = Duration::from_millis(1);

/// `state` has reached the scan's version, and `staged` are the writes that the scan names.
pub async fn scan(state: Arc<State>, scan: Scan, staged: Vec<Arc<StagedWrite>>) -> Result<Batches> {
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
            let lay = move || overlay(&state, version, tablet, &schema, &staged);
            let parts = tokio::task::spawn_blocking(lay).await??;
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
        async move {
            part.segment.load().await?;
            let rows = part.segment.rows()?;
            let mut ranges = request.sieve.search(&rows)?;
            if request.sieve.uses_zones() && part.segment.is_file() {
                let request = Arc::clone(&request);
                let narrow = move || request.sieve.skip_zones(&rows, ranges);
                ranges = tokio::task::spawn_blocking(narrow).await??;
            }
            let part = match ranges.is_empty() {
                true => part,
                false => part.at(version, born_through)?,
            };
            live::batches(request, part, ranges).map(stream::iter)
        }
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
        let request = Arc::clone(&request);
        async move {
            let reader = read(&request, vec![run], window).await;
            reader.map(|reader| stream::iter(changes::batches(request, reader, shape)))
        }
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
    let batches = stream::once(async move {
        let reader = read(&request, runs, window).await?;
        net::batches(request, reader, fold).map(stream::iter)
    });
    Ok(batches.try_flatten().boxed())
}

async fn read(request: &Request, runs: Vec<RecordRun>, window: Window) -> Result<RecordReader> {
    for run in &runs {
        run.rows.load().await?;
        if let Some(before) = &run.before {
            before.load().await?;
        }
    }
    let sieve = &request.sieve;
    RecordReader::of_rows(&runs, window, |rows| {
        sieve.searches().then(|| sieve.search(rows)).transpose()
    })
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
    /// For one batch.
    budget: Budget,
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
        Ok(Self {
            layout: scan.batch_schema()?,
            budget: Budget::new(&scan.schema, BATCH_BYTES),
            sieve: Sieve::new(&scan)?,
            scan,
        })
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
