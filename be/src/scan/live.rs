//! The live rows of one part: slices of its segment, filtered only where a row is dead.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, Int64Array, RecordBatch};
use arrow::compute::{FilterBuilder, FilterPredicate};
use freshet_common::Result;
use freshet_common::backend::ScanColumn;

use super::{BATCH_ROWS, Request};
use crate::segment::Rows;
use crate::tablet::Part;

pub fn batches(
    request: Arc<Request>,
    part: Part,
) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
    let rows = part.segment.rows()?;
    let step = BATCH_ROWS.min(request.budget.sliced_rows());
    Ok((0..rows.len()).step_by(step).map(move |start| {
        let end = rows.len().min(start + step as u32);
        batch(&request, &part, &rows, start..end)
    }))
}

fn batch(request: &Request, part: &Part, rows: &Rows, range: Range<u32>) -> Result<RecordBatch> {
    let live = live_filter(part, &range);
    let count = live.as_ref().map_or(range.len(), FilterPredicate::count);
    let numbers = |number: &dyn Fn(u32) -> i64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(range.clone().map(number)))
    };
    request.batch(count, |column| {
        let all = match column {
            ScanColumn::Value(id) => rows.slice(request.column(id), range.clone())?,
            ScanColumn::Tso => numbers(&|row| part.span.tso_of(rows, row).0),
            ScanColumn::Lsn => numbers(&|row| rows.lsn(row)),
            ScanColumn::Before(_) | ScanColumn::Op => unreachable!("the request was checked"),
        };
        match &live {
            Some(live) => Ok(live.filter(&all)?),
            None => Ok(all),
        }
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
