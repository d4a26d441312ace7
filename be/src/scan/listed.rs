//! Builds batches of table rows that were picked one by one, from any number of data parts.

use std::iter;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use freshet_api::backend::ScanColumn;
use freshet_types::Result;

use super::{BATCH_ROWS, ValidatedScan};
use crate::segment::{RowGather, RowRef, SegmentRows};
use crate::tablet::CommitSpan;

#[derive(Default)]
pub struct ListedRows {
    sources: Vec<Arc<SegmentRows>>,
    /// The commits of each source.
    spans: Vec<CommitSpan>,
    rows: Vec<RowRef>,
    /// How many of the rows are in batches already.
    done: usize,
}

impl ListedRows {
    pub fn add(&mut self, source: &Arc<SegmentRows>, span: CommitSpan, rows: &[u32]) {
        if rows.is_empty() {
            return;
        }
        if !(self.sources.last()).is_some_and(|last| Arc::ptr_eq(last, source)) {
            self.sources.push(Arc::clone(source));
            self.spans.push(span);
        }
        let source = self.sources.len() - 1;
        (self.rows).extend(rows.iter().map(|row| RowRef::new(source, *row)));
    }

    /// Counts the rows that are not yet in a batch.
    pub fn count(&self) -> usize {
        self.rows.len() - self.done
    }

    pub fn sources(&self) -> &[Arc<SegmentRows>] {
        &self.sources
    }

    pub fn batches(
        mut self,
        request: &Arc<ValidatedScan>,
    ) -> impl Iterator<Item = Result<RecordBatch>> + use<> {
        let request = Arc::clone(request);
        // Even with no rows there is a batch, which gives the scan a chance to yield.
        let mut is_first = true;
        iter::from_fn(move || {
            (std::mem::take(&mut is_first) || self.count() > 0).then(|| self.next_batch(&request))
        })
    }

    /// Builds a batch of as many of the rows as fit.
    pub fn next_batch(&mut self, request: &ValidatedScan) -> Result<RecordBatch> {
        let (start, mut budget) = (self.done, request.budget());
        for row in self.rows[start..].iter().take(BATCH_ROWS) {
            self.done += 1;
            budget.spend(*row, &self.sources);
            if budget.is_spent() {
                break;
            }
        }
        let (sources, rows) = (&self.sources, &self.rows[start..self.done]);
        let values = RowGather::new(sources, rows.iter().copied());
        let batch = request.batch(rows.len(), |column| match column {
            ScanColumn::Value(id) => values.column(request.column(id)),
            _ => {
                let each = rows.iter();
                let each = each.map(|at| (*at.of(&self.spans), &**at.of(sources), at.row));
                Ok(stamps(column, each))
            }
        });
        if self.count() == 0 {
            self.rows.clear();
            self.done = 0;
        }
        batch
    }
}

/// Builds the TSO or the LSN column for some rows, each given with its part's commits and segment.
pub fn stamps<'a>(
    column: ScanColumn,
    rows: impl Iterator<Item = (CommitSpan, &'a SegmentRows, u32)>,
) -> ArrayRef {
    Arc::new(match column {
        ScanColumn::Tso => {
            Int64Array::from_iter_values(rows.map(|(span, rows, row)| span.tso_of(rows, row).0))
        }
        ScanColumn::Lsn => Int64Array::from_iter_values(rows.map(|(_, rows, row)| rows.lsn(row))),
        _ => unreachable!("the request was checked"),
    })
}
