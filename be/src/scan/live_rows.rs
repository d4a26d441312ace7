//! Reads the live rows of a tablet's data parts.
//!
//! It goes through the parts in steps. A step searches one part after another, and lists the few
//! rows that each has, so that they share batches. It ends at a part that has long ranges to read,
//! which it hands to `slices`. A lookup usually takes one step, and clones no part.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;
use std::time::Instant;

use freshet_api::backend::BatchStream;
use freshet_types::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};

use super::listed::ListedRows;
use super::prune::{FEW_ROWS, SearchResult, rows_of_index};
use super::slices::SliceReader;
use super::{BATCH_ROWS, ValidatedScan, YIELD_INTERVAL, while_intact};
use crate::resources::inline_or_blocking;
use crate::segment::{SegmentRows, read_intact};
use crate::tablet::{DataPart, RowVisibility};

/// If a part's ranges are shorter than this on average, their rows are listed.
const SLICE_ROWS_MIN: usize = 256;

/// The batches of one step, and how far it got.
struct ScanStep {
    batches: BatchStream,
    parts_done: usize,
    /// Whether the next part needs a blocking thread.
    is_blocked: bool,
}

enum PartOutcome {
    /// Any rows that the part has were listed.
    Listed,
    Sliced(Box<SliceReader>),
    /// The part is left as it was, since reading it would take too long for an async task.
    WouldBlock,
}

/// Reads the visible rows that may pass the scan's filters.
pub fn read(
    request: &Arc<ValidatedScan>,
    parts: &[DataPart],
    visibility: RowVisibility,
) -> Result<BatchStream> {
    let first = step(request, parts, visibility, false)?;
    let rest = parts[first.parts_done..].iter();
    let rest = rest.filter(|part| !is_skipped(request, part, visibility));
    let rest = VecDeque::from_iter(rest.cloned());
    if rest.is_empty() {
        return Ok(first.batches);
    }
    let request = Arc::clone(request);
    let next = move |(mut rest, may_block): (VecDeque<DataPart>, bool)| {
        let request = Arc::clone(&request);
        inline_or_blocking(!may_block, move || {
            if rest.is_empty() {
                return Ok(None);
            }
            let step = step(&request, rest.make_contiguous(), visibility, may_block)?;
            rest.drain(..step.parts_done);
            Ok::<_, Error>(Some((step.batches, (rest, step.is_blocked))))
        })
    };
    let later = stream::try_unfold((rest, first.is_blocked), next).try_flatten();
    Ok(first.batches.chain(later).boxed())
}

fn is_skipped(request: &ValidatedScan, part: &DataPart, visibility: RowVisibility) -> bool {
    part.span.first > visibility.inserted_through || request.pruner.rules_out(part)
}

fn step(
    request: &Arc<ValidatedScan>,
    parts: &[DataPart],
    visibility: RowVisibility,
    may_block: bool,
) -> Result<ScanStep> {
    let (began, mut listed) = (Instant::now(), ListedRows::default());
    let (mut parts_done, mut is_blocked, mut slices) = (0, false, None);
    for part in parts {
        if is_skipped(request, part, visibility) {
            parts_done += 1;
            continue;
        }
        match read_part(request, part, visibility, may_block, &mut listed)? {
            PartOutcome::Listed => {}
            PartOutcome::Sliced(reader) => slices = Some(reader),
            PartOutcome::WouldBlock => {
                is_blocked = true;
                break;
            }
        }
        parts_done += 1;
        if slices.is_some() || listed.count() >= BATCH_ROWS || began.elapsed() >= YIELD_INTERVAL {
            break;
        }
    }
    let mut batches = while_intact(listed.sources().to_vec(), listed.batches(request));
    if let Some(reader) = slices {
        let sliced = while_intact(vec![Arc::clone(&reader.rows)], reader);
        batches = batches.chain(sliced).boxed();
    }
    Ok(ScanStep {
        batches,
        parts_done,
        is_blocked,
    })
}

fn read_part(
    request: &Arc<ValidatedScan>,
    part: &DataPart,
    visibility: RowVisibility,
    may_block: bool,
    listed: &mut ListedRows,
) -> Result<PartOutcome> {
    let (pruner, segment) = (&request.pruner, &part.segment);
    if !(may_block || segment.is_loaded() && pruner.is_quick(segment.row_count(), &part.indexes)) {
        return Ok(PartOutcome::WouldBlock);
    }
    let rows = segment.rows()?;
    read_intact(slice::from_ref(&rows), || {
        let mut found = pruner.search(&rows, &part.indexes)?;
        if found.indexed.is_none() && segment.is_file() {
            if !may_block && pruner.lacks_zone_maps(&rows, &found) {
                return Ok(PartOutcome::WouldBlock);
            }
            pruner.skip_zones(&rows, &mut found)?;
        }
        let (count, ranges) = (found.row_count(), found.ranges.len());
        if count == 0 {
            return Ok(PartOutcome::Listed);
        }
        let is_scattered = count <= FEW_ROWS || ranges > 1 && count < ranges * SLICE_ROWS_MIN;
        if found.indexed.is_none() && !is_scattered {
            let reader = SliceReader::new(request, part, &rows, visibility, found);
            return Ok(PartOutcome::Sliced(Box::new(reader)));
        }
        if !may_block && count > BATCH_ROWS {
            return Ok(PartOutcome::WouldBlock);
        }
        let mut candidates = candidates(part, &found);
        part.retain_visible(&rows, visibility, &mut candidates);
        retain_passing(request, &rows, &found.unsearched, &mut candidates)?;
        listed.add(&rows, part.span, &candidates);
        Ok(PartOutcome::Listed)
    })
}

/// Lists the rows that a search left. If the index has just become unreadable, those are all the
/// rows that the key left.
fn candidates(part: &DataPart, found: &SearchResult) -> Vec<u32> {
    let indexed = found.indexed.as_ref();
    let indexed = indexed.map(|(at, hits)| rows_of_index(&part.indexes[*at], hits, &found.ranges));
    let by_key = || found.ranges.iter().cloned().flatten().collect();
    indexed.and_then(Result::ok).unwrap_or_else(by_key)
}

/// Tests rows against the filters whose columns can be read where they lie.
fn retain_passing(
    request: &ValidatedScan,
    rows: &SegmentRows,
    filters: &[usize],
    candidates: &mut Vec<u32>,
) -> Result<()> {
    for filter in filters.iter().map(|at| &request.pruner.filters[*at]) {
        if !candidates.is_empty() && rows.is_zero_copy(&filter.column) {
            let values = rows.keys(slice::from_ref(&filter.column))?;
            candidates.retain(|row| filter.contains(&values, *row));
        }
    }
    Ok(())
}
