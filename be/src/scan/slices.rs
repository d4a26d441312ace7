//! Reads long ranges of one data part, a slice of rows at a time.
//!
//! For each slice it works out a mask of the rows that are visible and pass the filters, and only
//! then copies the columns. Slices that keep few rows pool them, so that batches stay large.

use std::ops::Range;
use std::sync::Arc;
use std::vec;

use arrow::array::{ArrayRef, BooleanBufferBuilder, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::take;
use freshet_api::backend::ScanColumn;
use freshet_types::{ColumnId, Result, Tso};

use super::listed::{ListedRows, stamps};
use super::mask::RowMask;
use super::prune::SearchResult;
use super::{BATCH_ROWS, ValidatedScan};
use crate::segment::SegmentRows;
use crate::tablet::{CommitSpan, DataPart, RowBitmap, RowVisibility};

/// A slice is sparse if it keeps fewer than one in this many rows. The next filter then tests only
/// those, and they are pooled.
const SPARSE_DIVISOR: usize = 8;
/// Compressed rows are pooled only if they are this sparse, since pooling decodes their pages again.
const SPARSE_COMPRESSED_DIVISOR: usize = 512;
/// Pooled rows are sent after this many slices, so that a reader with a LIMIT need not wait long.
const POOLED_SLICES_MAX: usize = 16;
/// A filter that rejects fewer than one in this many rows costs more than it saves.
const REJECTED_DIVISOR: usize = 4;
/// Such a filter is skipped for twice as many slices each time, up to this many.
const SKIPPED_SLICES_MAX: u32 = 64;

/// An iterator over a part's batches. Each call reads at most one slice, so a batch may be empty.
pub struct SliceReader {
    request: Arc<ValidatedScan>,
    pub rows: Arc<SegmentRows>,
    span: CommitSpan,
    /// The deleted rows and the tombstones.
    hidden: [RowBitmap; 2],
    inserted_through: Tso,
    filters: Vec<FilterBackoff>,
    ranges: vec::IntoIter<Range<u32>>,
    /// What is left of the current range.
    rest: Range<u32>,
    pooled: ListedRows,
    pooled_slices: usize,
}

/// One of the scan's filters, and when it is next worth testing.
struct FilterBackoff {
    position: usize,
    slices_to_skip: u32,
    last_skip: u32,
}

/// The rows that a slice keeps, or `None` if it keeps them all.
type KeptRows = Option<BooleanBuffer>;

impl SliceReader {
    /// `rows` must be the part's loaded segment, and `found` the result of searching it.
    pub fn new(
        request: &Arc<ValidatedScan>,
        part: &DataPart,
        rows: &Arc<SegmentRows>,
        visibility: RowVisibility,
        found: SearchResult,
    ) -> Self {
        // Decoding a column is worthwhile only if the batch needs it anyway.
        let is_cheap = |position: &usize| {
            let column = &request.pruner.filters[*position].column;
            rows.is_zero_copy(column)
                || request.scan.columns.contains(&ScanColumn::Value(column.id))
        };
        let filters = found.unsearched.into_iter().filter(is_cheap);
        let filters = filters.map(|position| FilterBackoff {
            position,
            slices_to_skip: 0,
            last_skip: 0,
        });
        Self {
            request: Arc::clone(request),
            rows: Arc::clone(rows),
            span: part.span,
            hidden: [part.deleted_at(visibility.version), part.tombstones.clone()],
            inserted_through: visibility.inserted_through,
            filters: filters.collect(),
            ranges: found.ranges.into_iter(),
            rest: 0..0,
            pooled: ListedRows::default(),
            pooled_slices: 0,
        }
    }

    /// Takes as many rows as fit in a batch.
    fn next_slice(&mut self) -> Option<Range<u32>> {
        while self.rest.is_empty() {
            self.rest = self.ranges.next()?;
        }
        let (start, budget) = (self.rest.start, self.request.budget());
        let count = self.rest.len().min(BATCH_ROWS).min(budget.rows_max()) as u32;
        let (texts, bytes) = (&self.request.text_columns, budget.bytes_left());
        self.rest.start += self.rows.rows_within(start..start + count, texts, bytes);
        Some(start..self.rest.start)
    }

    fn read(&mut self, slice: Range<u32>) -> Result<RecordBatch> {
        let (mut kept, mut decoded) = (self.visible(&slice), Vec::new());
        self.apply_filters(&slice, &mut kept, &mut decoded)?;
        let count = count_kept(&kept, &slice);
        let divisor = match self.rows.is_compressed() {
            true => SPARSE_COMPRESSED_DIVISOR,
            false => SPARSE_DIVISOR,
        };
        // Rows leave in the order in which they are stored, so none may overtake the pooled ones.
        if count * divisor < slice.len() || self.pooled.count() > 0 {
            let rows: Vec<_> = match &kept {
                Some(kept) => kept.set_indices_u32().map(|at| slice.start + at).collect(),
                None => slice.clone().collect(),
            };
            self.pooled.add(&self.rows, self.span, &rows);
            self.pooled_slices += 1;
            if count * divisor >= slice.len() {
                self.pooled_slices = POOLED_SLICES_MAX;
            }
            return Ok(RecordBatch::new_empty(Arc::clone(
                &self.request.batch_schema,
            )));
        }
        let (request, rows) = (&self.request, &*self.rows);
        let mask = kept.filter(|_| count < slice.len()).map(RowMask::new);
        request.batch(count, |column| {
            let all = match column {
                ScanColumn::Value(id) => match decoded.iter().find(|(known, _)| *known == id) {
                    Some((_, values)) => Arc::clone(values),
                    // With no mask to copy the values out of the mapped file, copy them here.
                    None if mask.is_none() => rows.copy(request.column(id), slice.clone())?,
                    None => rows.slice(request.column(id), slice.clone())?,
                },
                _ => stamps(column, slice.clone().map(|row| (self.span, rows, row))),
            };
            match &mask {
                Some(mask) => mask.apply(&all),
                None => Ok(all),
            }
        })
    }

    fn visible(&self, slice: &Range<u32>) -> KeptRows {
        if self
            .hidden
            .iter()
            .any(|it| it.contains_range(slice.clone()))
        {
            return Some(BooleanBuffer::new_unset(slice.len()));
        }
        let mut kept = without(&self.hidden, slice);
        if self.span.last > self.inserted_through {
            let tso = |at: usize| self.span.tso_of(&self.rows, slice.start + at as u32);
            let old =
                BooleanBuffer::collect_bool(slice.len(), |at| tso(at) <= self.inserted_through);
            kept = Some(intersection(&kept, old));
        }
        kept
    }

    /// Narrows `kept` by the filters. The columns that had to be decoded or cast for that are added
    /// to `decoded`.
    fn apply_filters(
        &mut self,
        slice: &Range<u32>,
        kept: &mut KeptRows,
        decoded: &mut Vec<(ColumnId, ArrayRef)>,
    ) -> Result<()> {
        for backoff in &mut self.filters {
            let before = count_kept(kept, slice);
            if before == 0 {
                break;
            }
            if backoff.slices_to_skip > 0 {
                backoff.slices_to_skip -= 1;
                continue;
            }
            let ranges = &self.request.pruner.filters[backoff.position];
            let Some(filter) = ranges.row_filter() else {
                continue;
            };
            let values = self.rows.slice(&ranges.column, slice.clone())?;
            let test = |values: &ArrayRef| filter.test(values, ranges.filter.allows_null);
            let passing = match &*kept {
                Some(kept) if before * SPARSE_DIVISOR < slice.len() => {
                    test_kept(test, &values, kept)?
                }
                kept => intersection(kept, test(&values)?),
            };
            if !self.rows.is_zero_copy(&ranges.column) {
                decoded.push((ranges.column.id, values));
            }
            if (before - passing.count_set_bits()) * REJECTED_DIVISOR >= before {
                backoff.last_skip = 0;
            } else {
                backoff.last_skip = (2 * backoff.last_skip).clamp(1, SKIPPED_SLICES_MAX);
                backoff.slices_to_skip = backoff.last_skip;
            }
            *kept = Some(passing);
        }
        Ok(())
    }
}

impl Iterator for SliceReader {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let pooled = self.pooled.count();
        if pooled == 0 {
            self.pooled_slices = 0;
        }
        if pooled < BATCH_ROWS / 2
            && self.pooled_slices < POOLED_SLICES_MAX
            && let Some(slice) = self.next_slice()
        {
            return Some(self.read(slice));
        }
        // The pool is emptied before the next slice is read, however many batches that takes.
        self.pooled_slices = POOLED_SLICES_MAX;
        (pooled > 0).then(|| self.pooled.next_batch(&self.request))
    }
}

/// Keeps the rows of a slice that are in none of the bitmaps.
fn without(bitmaps: &[RowBitmap], slice: &Range<u32>) -> KeptRows {
    let (mut words, mut buffer) = (Vec::<u64>::new(), [0; 256]);
    for mut hidden in bitmaps.iter().map(|bitmap| bitmap.range(slice.clone())) {
        while let rows @ [_, ..] = hidden.next_many(&mut buffer) {
            words.resize(slice.len().div_ceil(64), u64::MAX);
            for at in rows.iter().map(|row| (row - slice.start) as usize) {
                words[at / 64] &= (!(1_u64 << (at % 64))).to_le();
            }
        }
    }
    (!words.is_empty()).then(|| BooleanBuffer::new(Buffer::from_vec(words), 0, slice.len()))
}

/// Tests only the values of the kept rows.
fn test_kept(
    test: impl Fn(&ArrayRef) -> Result<BooleanBuffer>,
    values: &ArrayRef,
    kept: &BooleanBuffer,
) -> Result<BooleanBuffer> {
    let places = UInt32Array::from_iter_values(kept.set_indices_u32());
    let passed = test(&take(values, &places, None)?)?;
    let mut passing = BooleanBufferBuilder::new(kept.len());
    passing.append_n(kept.len(), false);
    for at in passed.set_indices() {
        passing.set_bit(places.value(at) as usize, true);
    }
    Ok(passing.finish())
}

fn intersection(kept: &KeptRows, others: BooleanBuffer) -> BooleanBuffer {
    match kept {
        Some(kept) => kept & &others,
        None => others,
    }
}

fn count_kept(kept: &KeptRows, slice: &Range<u32>) -> usize {
    (kept.as_ref()).map_or(slice.len(), BooleanBuffer::count_set_bits)
}
