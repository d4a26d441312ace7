//! One filter of a scan, and the ways in which values are compared with it: by searching sorted
//! rows, by zone, or one row at a time.

use std::ops::Range;
use std::slice;
use std::sync::OnceLock;

use arrow::array::Array;
use freshet_api::backend::ColumnFilter;
use freshet_types::schema::{Column, TableSchema};
use freshet_types::{Result, bail};

use super::row_filter::RowFilter;
use crate::segment::{KeyColumns, SPARSE_ROWS_MIN, SegmentRows, ZoneMap};

/// Sorted ranges of rows that do not overlap.
pub type RowRanges = Vec<Range<u32>>;

/// The sorted ranges of values that a filter allows in one column.
///
/// A join's filter can have very many ranges, and each tablet's scan makes one of these. So
/// whatever takes a pass over the ranges is done only when it is first needed.
pub struct ColumnRanges {
    pub column: Column,
    pub filter: ColumnFilter,
    lows: KeyColumns,
    highs: KeyColumns,
    count: u32,
    /// Whether the last range has no upper bound. A missing lower bound needs no flag, since it is
    /// stored as NULL, which sorts lowest.
    is_open: bool,
    are_points: OnceLock<bool>,
    row_filter: OnceLock<Option<RowFilter>>,
}

impl ColumnRanges {
    pub fn new(filter: &ColumnFilter, schema: &TableSchema) -> Result<Self> {
        let (lows, highs) = (filter.lows(), filter.highs());
        let has_its_type = |column: &&Column| {
            let ends = [lows, highs].map(|ends| ends.data_type());
            ends == [&column.column_type.arrow(); 2]
        };
        let Some(column) = schema.column(filter.column).filter(has_its_type) else {
            bail!(Internal, "a filter does not suit column {}", filter.column);
        };
        Ok(Self {
            column: column.clone(),
            filter: filter.clone(),
            lows: KeyColumns::new(slice::from_ref(lows))?,
            highs: KeyColumns::new(slice::from_ref(highs))?,
            count: lows.len() as u32,
            is_open: highs.null_count() > 0,
            are_points: OnceLock::new(),
            row_filter: OnceLock::new(),
        })
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }

    /// Whether each range holds a single value.
    pub fn are_points(&self) -> bool {
        *(self.are_points).get_or_init(|| self.filter.points().is_some())
    }

    /// Returns the test of many rows at once, if the filter has a quick one.
    pub fn row_filter(&self) -> Option<&RowFilter> {
        let build = || RowFilter::new(&self.filter, self.are_points());
        self.row_filter.get_or_init(build).as_ref()
    }

    pub fn contains(&self, values: &KeyColumns, row: u32) -> bool {
        match values.is_null(row) {
            true => self.filter.allows_null,
            false => self.overlaps(values, values, row),
        }
    }

    /// Whether the rows of a segment that is older than the column pass. They have one value.
    pub fn contains_backfill(&self, rows: &SegmentRows) -> Result<bool> {
        let value = KeyColumns::new(&[rows.slice(&self.column, 0..1)?])?;
        Ok(self.contains(&value, 0))
    }

    /// Whether any value of a zone may pass. A zone map does not say which zones have a NULL.
    pub fn meets(&self, zone_map: &ZoneMap, zone: u32) -> bool {
        let (least, greatest) = (&zone_map.least, &zone_map.greatest);
        self.filter.allows_null || !greatest.is_null(zone) && self.overlaps(least, greatest, zone)
    }

    /// Appends the parts of `rows` that pass. `values` must be sorted within `rows`. Unless the
    /// ranges lie far apart, it gallops through the rows and the ranges in turn, so its cost follows
    /// whichever are fewer.
    pub fn search(&self, values: &KeyColumns, mut rows: Range<u32>, found: &mut RowRanges) {
        let nulls = rows.start..KeyColumns::seek(rows.clone(), |row| values.is_null(row));
        rows.start = nulls.end;
        found.extend(Some(nulls).filter(|it| self.filter.allows_null && !it.is_empty()));
        if self.count > 1 && !rows.is_empty() {
            // Only these ranges lie between the first value and the last.
            let first = KeyColumns::seek(0..self.count, |it| self.is_below(it, values, rows.start));
            let has_begun = |range| self.lows.compare(range, values, rows.end - 1).is_le();
            let ranges = first..KeyColumns::seek(first..self.count, has_begun);
            if rows.len() >= ranges.len() * SPARSE_ROWS_MIN {
                let starts = values.first_from(rows.clone(), &self.lows, ranges.clone());
                let pieces = ranges.zip(starts).map(|(range, start)| {
                    start..KeyColumns::seek(start..rows.end, |it| !self.is_below(range, values, it))
                });
                return found.extend(pieces.filter(|piece| !piece.is_empty()));
            }
        }
        let mut range = 0;
        while !rows.is_empty() {
            let rest = range..self.count;
            range = KeyColumns::seek(rest, |range| self.is_below(range, values, rows.start));
            if range == self.count {
                break;
            }
            let is_early = |row| values.compare(row, &self.lows, range).is_lt();
            let start = match range + 1 == self.count {
                true => KeyColumns::bisect(rows.clone(), is_early),
                false => KeyColumns::seek(rows.clone(), is_early),
            };
            let end = KeyColumns::seek(start..rows.end, |row| !self.is_below(range, values, row));
            found.extend((start < end).then_some(start..end));
            (rows.start, range) = (end, range + 1);
        }
    }

    /// Whether one of the ranges ends below a value.
    #[inline]
    fn is_below(&self, range: u32, values: &KeyColumns, row: u32) -> bool {
        let is_open = self.is_open && range + 1 == self.count;
        !is_open && self.highs.compare(range, values, row).is_lt()
    }

    /// Whether one of the ranges has a value from that of `least` to that of `greatest`.
    fn overlaps(&self, least: &KeyColumns, greatest: &KeyColumns, row: u32) -> bool {
        let range = KeyColumns::seek(0..self.count, |range| self.is_below(range, least, row));
        range < self.count && self.lows.compare(range, greatest, row).is_le()
    }
}

/// Joins the ranges that touch.
pub fn coalesce(ranges: &mut RowRanges) {
    ranges.dedup_by(|next, last| {
        let touches = last.end == next.start;
        if touches {
            last.end = next.end;
        }
        touches
    });
}

pub fn row_count(ranges: &[Range<u32>]) -> usize {
    ranges.iter().map(Range::len).sum()
}
