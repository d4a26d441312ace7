//! Finds the rows of a segment that may pass a scan's filters, so that the rest need not be read.
//!
//! Filters on the leading key columns become binary searches. Any other filter skips the zones
//! whose least and greatest values rule it out.

use std::ops::Range;
use std::slice;

use arrow::array::Array;
use freshet_api::backend::{ColumnFilter, ScanRequest};
use freshet_types::schema::Column;
use freshet_types::{Result, bail};
use itertools::Itertools;

use crate::segment::{KeyColumns, SegmentRows, ZoneMap};

/// A later key column is not searched if that would take more than this many searches.
const SEARCHES_MAX: usize = 1 << 16;
/// A zone map is not worth building once fewer than one in this many rows are left.
const ZONED_DIVISOR: usize = 64;

pub type RowRanges = Vec<Range<u32>>;

pub struct RowPruner {
    /// The filters on the leading key columns, in order. All but the last allow only single values.
    searched: Vec<ColumnRanges>,
    others: Vec<ColumnRanges>,
}

/// The sorted ranges of values that a filter allows in one column.
struct ColumnRanges {
    column: Column,
    lows: KeyColumns,
    highs: KeyColumns,
    count: u32,
    /// Whether the last range has no upper bound. A missing lower bound needs no flag, since it is
    /// stored as NULL, which sorts lowest.
    is_open: bool,
}

impl RowPruner {
    pub fn new(scan: &ScanRequest) -> Result<Self> {
        let mut filters: Vec<_> = scan.filters.iter().collect();
        let mut searched = Vec::new();
        for key in scan.schema.keys() {
            let Some(position) = filters.iter().position(|f| f.column == key.id) else {
                break;
            };
            let filter = filters.swap_remove(position);
            searched.push(ColumnRanges::new(filter, scan)?);
            if filter.points().is_none() {
                break;
            }
        }
        let others = filters
            .into_iter()
            .map(|filter| ColumnRanges::new(filter, scan));
        Ok(Self {
            searched,
            others: others.try_collect()?,
        })
    }

    pub fn searches(&self) -> bool {
        !self.searched.is_empty()
    }

    pub fn uses_zone_maps(&self) -> bool {
        !self.others.is_empty()
    }

    /// Searches by key. It keeps or drops all the rows of a key together, so it is safe to use
    /// before net changes are computed.
    pub fn search(&self, rows: &SegmentRows) -> Result<RowRanges> {
        let mut ranges = RowRanges::from_iter(std::iter::once(0..rows.len()));
        for test in &self.searched {
            if ranges.len() > 1 && ranges.len() * test.count as usize > SEARCHES_MAX {
                break;
            }
            let values = rows.keys(slice::from_ref(&test.column))?;
            let found = ranges
                .into_iter()
                .flat_map(|rows| test.search(&values, rows));
            ranges = found.collect();
        }
        Ok(ranges)
    }

    /// Narrows the result of a search with zone maps. The first use of a segment's column reads all
    /// of it.
    pub fn skip_zones(&self, rows: &SegmentRows, mut ranges: RowRanges) -> Result<RowRanges> {
        // Skip columns that are newer than the segment. They have the same value in every row, and
        // it may be long.
        for test in self.others.iter().filter(|test| rows.has(test.column.id)) {
            if ranges.iter().map(Range::len).sum::<usize>() * ZONED_DIVISOR < rows.len() as usize {
                break;
            }
            let zone_map = rows.zone_map(&test.column)?;
            let pieces = ranges.into_iter().flat_map(ZoneMap::of);
            let pieces = pieces.filter(|(zone, _)| test.meets(&zone_map, *zone));
            ranges = pieces.map(|(_, rows)| rows).collect();
        }
        Ok(ranges)
    }
}

impl ColumnRanges {
    fn new(filter: &ColumnFilter, scan: &ScanRequest) -> Result<Self> {
        let (lows, highs) = (filter.lows(), filter.highs());
        let has_its_type = |column: &&Column| {
            let ends = [lows, highs].map(|ends| ends.data_type());
            ends == [&column.column_type.arrow(); 2]
        };
        let Some(column) = scan.schema.column(filter.column).filter(has_its_type) else {
            bail!(Internal, "a filter does not suit column {}", filter.column);
        };
        Ok(Self {
            column: column.clone(),
            lows: KeyColumns::new(slice::from_ref(lows))?,
            highs: KeyColumns::new(slice::from_ref(highs))?,
            count: lows.len() as u32,
            is_open: highs.null_count() > 0,
        })
    }

    /// Whether one of the filter's ranges ends below a value.
    fn is_below(&self, range: u32, values: &KeyColumns, row: u32) -> bool {
        let is_open = self.is_open && range + 1 == self.count;
        !is_open && self.highs.compare(range, values, row).is_lt()
    }

    /// Returns the parts of `rows` that pass the filter. `values` must be sorted within `rows`.
    fn search(&self, values: &KeyColumns, mut rows: Range<u32>) -> RowRanges {
        let (mut found, mut range) = (RowRanges::new(), 0);
        while !rows.is_empty() {
            let rest = range..self.count;
            range = KeyColumns::seek(rest, |range| self.is_below(range, values, rows.start));
            if range == self.count {
                break;
            }
            let is_early = |row| values.compare(row, &self.lows, range).is_lt();
            let start = KeyColumns::seek(rows.clone(), is_early);
            let end = KeyColumns::seek(start..rows.end, |row| !self.is_below(range, values, row));
            found.extend((start < end).then_some(start..end));
            (rows.start, range) = (end, range + 1);
        }
        found
    }

    /// Whether any of the filter's ranges overlaps a zone's values.
    fn meets(&self, zone_map: &ZoneMap, zone: u32) -> bool {
        let is_below = |range| self.is_below(range, &zone_map.least, zone);
        let range = KeyColumns::seek(0..self.count, is_below);
        range < self.count && self.lows.compare(range, &zone_map.greatest, zone).is_le()
    }
}
