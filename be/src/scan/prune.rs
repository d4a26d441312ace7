//! Finding the rows of a segment that a scan's filters may pass.
//!
//! Filters on the first key columns are binary searches. Any other passes over the zones whose least
//! and greatest values rule it out.

use std::ops::Range;
use std::slice;

use arrow::array::Array;
use freshet_api::backend::{Filter, Scan};
use freshet_types::schema::Column;
use freshet_types::{Result, bail};
use itertools::Itertools;

use crate::segment::{Keys, Rows, Zones};

/// A later key column is not searched if that would take more searches than this.
const SEARCHES_MAX: usize = 1 << 16;
/// Zones are not worth working out once less than one in this many rows is left.
const ZONED_DIVISOR: usize = 64;

pub type Ranges = Vec<Range<u32>>;

pub struct Sieve {
    /// On the first key columns, in order. All but the last allow only single values.
    searched: Vec<Test>,
    others: Vec<Test>,
}

struct Test {
    column: Column,
    lows: Keys,
    highs: Keys,
    count: u32,
    /// The last range has no upper end. NULL, being lowest, needs no such care as a lower end.
    is_open: bool,
}

impl Sieve {
    pub fn new(scan: &Scan) -> Result<Self> {
        let mut filters: Vec<_> = scan.filters.iter().collect();
        let mut searched = Vec::new();
        for key in scan.schema.keys() {
            let Some(position) = filters.iter().position(|f| f.column == key.id) else {
                break;
            };
            let filter = filters.swap_remove(position);
            searched.push(Test::new(filter, scan)?);
            if filter.points().is_none() {
                break;
            }
        }
        let others = filters.into_iter().map(|filter| Test::new(filter, scan));
        Ok(Self {
            searched,
            others: others.try_collect()?,
        })
    }

    pub fn searches(&self) -> bool {
        !self.searched.is_empty()
    }

    pub fn uses_zones(&self) -> bool {
        !self.others.is_empty()
    }

    /// It keeps or leaves out all the rows of a key together, so it is safe below a fold.
    pub fn search(&self, rows: &Rows) -> Result<Ranges> {
        let mut ranges = Ranges::from_iter(std::iter::once(0..rows.len()));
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

    /// Narrows what a search found. The first use of a segment's column reads all of it.
    pub fn skip_zones(&self, rows: &Rows, mut ranges: Ranges) -> Result<Ranges> {
        // A column that is newer than the rows has one value, which may be long, in all of them.
        for test in self.others.iter().filter(|test| rows.has(test.column.id)) {
            if ranges.iter().map(Range::len).sum::<usize>() * ZONED_DIVISOR < rows.len() as usize {
                break;
            }
            let zones = rows.zones(&test.column)?;
            let pieces = ranges.into_iter().flat_map(Zones::of);
            let pieces = pieces.filter(|(zone, _)| test.meets(&zones, *zone));
            ranges = pieces.map(|(_, rows)| rows).collect();
        }
        Ok(ranges)
    }
}

impl Test {
    fn new(filter: &Filter, scan: &Scan) -> Result<Self> {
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
            lows: Keys::new(slice::from_ref(lows))?,
            highs: Keys::new(slice::from_ref(highs))?,
            count: lows.len() as u32,
            is_open: highs.null_count() > 0,
        })
    }

    /// Whether a range ends before a value.
    fn is_below(&self, range: u32, values: &Keys, row: u32) -> bool {
        let is_open = self.is_open && range + 1 == self.count;
        !is_open && self.highs.compare(range, values, row).is_lt()
    }

    /// The values are in order within `rows`.
    fn search(&self, values: &Keys, mut rows: Range<u32>) -> Ranges {
        let (mut found, mut range) = (Ranges::new(), 0);
        while !rows.is_empty() {
            let rest = range..self.count;
            range = Keys::seek(rest, |range| self.is_below(range, values, rows.start));
            if range == self.count {
                break;
            }
            let is_early = |row| values.compare(row, &self.lows, range).is_lt();
            let start = Keys::seek(rows.clone(), is_early);
            let end = Keys::seek(start..rows.end, |row| !self.is_below(range, values, row));
            found.extend((start < end).then_some(start..end));
            (rows.start, range) = (end, range + 1);
        }
        found
    }

    fn meets(&self, zones: &Zones, zone: u32) -> bool {
        let is_below = |range| self.is_below(range, &zones.least, zone);
        let range = Keys::seek(0..self.count, is_below);
        range < self.count && self.lows.compare(range, &zones.greatest, zone).is_le()
    }
}
