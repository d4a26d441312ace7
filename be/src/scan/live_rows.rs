//! The live rows of one part: stretches of its segment, filtered only where a row is dead.

use std::ops::Range;
use std::sync::Arc;
use std::{iter, slice};

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, Int64Array, RecordBatch};
use arrow::compute::{FilterBuilder, FilterPredicate};
use freshet_api::backend::ScanColumn;
use freshet_types::Result;
use itertools::Either;

use super::prune::Ranges;
use super::{BATCH_ROWS, Request};
use crate::segment::{Gather, RowRef, Rows};
use crate::tablet::Part;

/// Ranges that are shorter than this on average share batches.
const SLICE_ROWS_MIN: usize = 256;

/// `rows` are those of the part's segment.
pub fn batches(
    request: Arc<Request>,
    part: Part,
    rows: Arc<Rows>,
    ranges: Ranges,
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
        rest.start += rows.rows_within(start..start + count, &request.texts, budget.bytes_left());
        Some(sliced(&request, &part, &rows, start..rest.start))
    }))
}

fn gathered(request: &Request, part: &Part, rows: &Arc<Rows>, live: &[u32]) -> Result<RecordBatch> {
    let picks = live.iter().map(|row| RowRef::new(0, *row));
    let values = Gather::new(slice::from_ref(rows), picks);
    request.batch(live.len(), |column| match column {
        ScanColumn::Value(id) => values.column(request.column(id)),
        _ => Ok(stamps(column, part, rows, live.iter().copied())),
    })
}

fn sliced(request: &Request, part: &Part, rows: &Rows, range: Range<u32>) -> Result<RecordBatch> {
    let live = live_filter(part, &range);
    let count = live.as_ref().map_or(range.len(), FilterPredicate::count);
    request.batch(count, |column| {
        let all = match column {
            // Filtering makes the copy otherwise.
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

fn stamps(column: ScanColumn, part: &Part, rows: &Rows, of: impl Iterator<Item = u32>) -> ArrayRef {
    Arc::new(match column {
        ScanColumn::Tso => Int64Array::from_iter_values(of.map(|at| part.span.tso_of(rows, at).0)),
        ScanColumn::Lsn => Int64Array::from_iter_values(of.map(|row| rows.lsn(row))),
        _ => unreachable!("the request was checked"),
    })
}

/// `None` if every row of the range is live.
fn live_filter(part: &Part, range: &Range<u32>) -> Option<FilterPredicate> {
    let dead = part.dead.range(range.clone());
    let mut hidden = dead.chain(part.tombstones.range(range.clone())).peekable();
    hidden.peek()?;
    let mut live = BooleanBufferBuilder::new(range.len());
    live.append_n(range.len(), true);
    hidden.for_each(|row| live.set_bit((row - range.start) as usize, false));
    let live = BooleanArray::new(live.finish(), None);
    Some(FilterBuilder::new(&live).optimize().build())
}
