//! Lays a transaction's own writes over a tablet's rows, for a scan within that transaction.
//!
//! The writes are first cut down to the keys that the scan searches for. A lookup then costs about
//! the same however much the transaction has written, and nothing more if it wrote other keys.

use std::slice;
use std::sync::Arc;

use arrow::array::UInt32Array;
use arrow::compute::take_record_batch;
use freshet_api::backend::ScanRequest;
use freshet_types::{Result, TabletId};

use super::prune::RowPruner;
use crate::segment::{Segment, read_intact};
use crate::storage::Storage;
use crate::tablet::{DataPart, TabletState};
use crate::wal::StagedRows;

/// A staged run is cut down only if no more than this many of its rows are left. An overlay of so
/// few rows is also quick enough for an async task.
const FEW_ROWS: usize = 256;
/// Searching more staged runs than this takes too long for an async task.
const QUICK_RUNS_MAX: usize = 256;

/// Returns the parts that the scan must read, or `None` if `writes` make no difference to it.
pub async fn overlay(
    storage: &Arc<Storage>,
    state: &Arc<TabletState>,
    scan: &ScanRequest,
    mut writes: Vec<Arc<StagedRows>>,
) -> Result<Option<Vec<DataPart>>> {
    if writes.is_empty() {
        return Ok(None);
    }
    let (tablet, version, pruner) = (scan.tablet, scan.version, RowPruner::new(scan)?);
    if pruner.searches_key() {
        let is_quick = runs(&writes, tablet).count() <= QUICK_RUNS_MAX
            && runs(&writes, tablet).all(Segment::is_loaded);
        let cut = move |_: &Storage| cut_down(&writes, tablet, &pruner);
        writes = run(storage, is_quick, cut).await?;
    }
    let rows: usize = runs(&writes, tablet)
        .map(|run| run.row_count() as usize)
        .sum();
    if rows == 0 {
        return Ok(None);
    }
    let is_quick = rows <= FEW_ROWS
        && !runs(&writes, tablet).any(Segment::is_file)
        && state.parts.iter().all(|part| part.segment.is_loaded());
    let (state, schema) = (Arc::clone(state), Arc::clone(&scan.schema));
    let lay = move |storage: &Storage| {
        state.overlay(version, tablet, &schema, &writes, storage.context())
    };
    run(storage, is_quick, lay).await.map(Some)
}

fn runs(writes: &[Arc<StagedRows>], tablet: TabletId) -> impl Iterator<Item = &Segment> {
    writes.iter().flat_map(move |write| write.runs(tablet))
}

/// Leaves out rows whose keys the scan does not want. Some such rows may stay, and give a wrong row
/// for their key, but the scan's reader filters that out.
fn cut_down(
    writes: &[Arc<StagedRows>],
    tablet: TabletId,
    pruner: &RowPruner,
) -> Result<Vec<Arc<StagedRows>>> {
    let mut kept = Vec::new();
    for write in writes {
        let mut runs = Vec::new();
        for run in write.runs(tablet) {
            let rows = run.rows()?;
            runs.extend(read_intact(slice::from_ref(&rows), || {
                let found = pruner.search_key(&rows)?.into_iter().flatten();
                let found = Vec::from_iter(found.take(FEW_ROWS + 1));
                Ok(match found.len() {
                    0 => None,
                    count if count > FEW_ROWS || count == rows.len() as usize => Some(run.clone()),
                    _ => Some(Segment::in_memory(take_record_batch(
                        rows.batch(),
                        &UInt32Array::from(found),
                    )?)),
                })
            })?);
        }
        if !runs.is_empty() {
            kept.push(Arc::new(StagedRows {
                kind: write.kind.clone(),
                fragments: [(tablet, runs)].into(),
                ..**write
            }));
        }
    }
    Ok(kept)
}

async fn run<T: Send + 'static>(
    storage: &Arc<Storage>,
    is_quick: bool,
    work: impl FnOnce(&Storage) -> Result<T> + Send + 'static,
) -> Result<T> {
    match is_quick {
        true => work(storage),
        false => storage.run_blocking(work).await,
    }
}
