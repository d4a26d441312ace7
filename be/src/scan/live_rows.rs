//! Reads the live rows of one data part. It copies ranges of the segment, and filters only those
//! that contain a deleted row or a tombstone.

use std::ops::Range;
use std::sync::Arc;
use std::{iter, slice};

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, Int64Array, RecordBatch};
use arrow::compute::{FilterBuilder, FilterPredicate};
use freshet_api::backend::ScanColumn;
use freshet_types::Result;
use itertools::Either;

use super::prune::RowRanges;
use super::{BATCH_ROWS, ValidatedScan};
use crate::segment::{RowGather, RowRef, SegmentRows};
use crate::tablet::DataPart;

/// If the ranges are shorter than this on average, their rows are gathered into shared batches.
const SLICE_ROWS_MIN: usize = 256;

/// Returns the live rows within `ranges`. `rows` must be the part's loaded segment.
pub fn batches(
    request: Arc<ValidatedScan>,
    part: DataPart,
    rows: Arc<SegmentRows>,
    ranges: RowRanges,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let count: usize = ranges.iter().map(Range::len).sum();
    if ranges.len() > 1 && count < ranges.len() * SLICE_ROWS_MIN {
        let mut wanted = ranges.into_iter().flatten().peekable();
        return Either::Left(iter::from_fn(move || {
            wanted.peek()?;
            let (mut live, mut budget) = (Vec::new(), request.budget());
            for row in wanted
                .by_ref()
                .take(BATCH_ROWS)
                .filter(|row| part.is_live(*row))
            {
                live.push(row);
                budget.spend(RowRef::new(0, row), slice::from_ref(&rows));
                if budget.is_spent() {
                    break;
                }
            }
            Some(gathered(&request, &part, &rows, &live))
        }));
    }
    let (mut ranges, mut rest) = (ranges.into_iter(), 0..0);
    Either::Right(iter::from_fn(move || {
        while rest.is_empty() {
            rest = ranges.next()?;
        }
        let (start, budget) = (rest.start, request.budget());
        let count = rest.len().min(BATCH_ROWS).min(budget.rows_max()) as u32;
        rest.start += rows.rows_within(
            start..start + count,
            &request.text_columns,
            budget.bytes_left(),
        );
        Some(sliced(&request, &part, &rows, start..rest.start))
    }))
}

fn gathered(
    request: &ValidatedScan,
    part: &DataPart,
    rows: &Arc<SegmentRows>,
    live: &[u32],
) -> Result<RecordBatch> {
    let picks = live.iter().map(|row| RowRef::new(0, *row));
    let values = RowGather::new(slice::from_ref(rows), picks);
    request.batch(live.len(), |column| match column {
        ScanColumn::Value(id) => values.column(request.column(id)),
        _ => Ok(stamps(column, part, rows, live.iter().copied())),
    })
}

fn sliced(
    request: &ValidatedScan,
    part: &DataPart,
    rows: &SegmentRows,
    range: Range<u32>,
) -> Result<RecordBatch> {
    let live = live_filter(part, &range);
    let count = live.as_ref().map_or(range.len(), FilterPredicate::count);
    request.batch(count, |column| {
        let all = match column {
            // With no filter to copy the values out of the mapped file, copy them here.
            ScanColumn::Value(id) if live.is_none() => {
                rows.copy(request.column(id), range.clone())?
            }
            ScanColumn::Value(id) => rows.slice(request.column(id), range.clone())?,
            _ => stamps(column, part, rows, range.clone()),
        };
        match &live {
            Some(live) => Ok(live.filter(&all)?),
            None => Ok(all),
        }
    })
}

/// Builds the TSO or the LSN column for some rows.
fn stamps(
    column: ScanColumn,
    part: &DataPart,
    rows: &SegmentRows,
    of: impl Iterator<Item = u32>,
) -> ArrayRef {
    Arc::new(match column {
        ScanColumn::Tso => Int64Array::from_iter_values(of.map(|at| part.span.tso_of(rows, at).0)),
        ScanColumn::Lsn => Int64Array::from_iter_values(of.map(|row| rows.lsn(row))),
        _ => unreachable!("the request was checked"),
    })
}

/// Builds a filter that keeps the live rows of a range. Returns `None` if all of them are live.
fn live_filter(part: &DataPart, range: &Range<u32>) -> Option<FilterPredicate> {
    let deleted = part.deleted.range(range.clone());
    let mut hidden = deleted
        .chain(part.tombstones.range(range.clone()))
        .peekable();
    hidden.peek()?;
    let mut live = BooleanBufferBuilder::new(range.len());
    live.append_n(range.len(), true);
    hidden.for_each(|row| live.set_bit((row - range.start) as usize, false));
    let live = BooleanArray::new(live.finish(), None);
    Some(FilterBuilder::new(&live).optimize().build())
}
