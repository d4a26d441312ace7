//! Zone maps: the least and greatest values of a column in each *zone*, a fixed-size range of a
//! segment's rows. Scans use them to skip the zones that a filter rules out.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::{concat, take};
use freshet_types::Result;
use itertools::Itertools;

use super::KeyColumns;

const ZONE_ROWS: u32 = 8192;

/// Row `n` of `least` and `greatest` describes zone `n`. Both are NULL if all its values are NULL.
pub struct ZoneMap {
    pub least: KeyColumns,
    pub greatest: KeyColumns,
    pub heap_bytes: usize,
}

impl ZoneMap {
    /// Builds a zone map. It reads the whole column through `read`, one zone at a time.
    pub fn new(row_count: u32, read: impl Fn(Range<u32>) -> Result<ArrayRef>) -> Result<Self> {
        let (mut least, mut greatest) = (Vec::new(), Vec::new());
        for zone in Self::of(0..row_count) {
            let values = read(zone.1)?;
            let keys = KeyColumns::new(std::slice::from_ref(&values))?;
            let valid = (0..values.len() as u32).filter(|row| values.is_valid(*row as usize));
            let ends = valid.minmax_by(|left, right| keys.compare(*left, &keys, *right));
            let (low, high) = ends.into_option().unwrap_or_default();
            least.push(take(&values, &UInt32Array::from(vec![low]), None)?);
            greatest.push(take(&values, &UInt32Array::from(vec![high]), None)?);
        }
        let joined = |ends: Vec<ArrayRef>| concat(&Vec::from_iter(ends.iter().map(AsRef::as_ref)));
        let (least, greatest) = (joined(least)?, joined(greatest)?);
        Ok(Self {
            heap_bytes: least.get_array_memory_size() + greatest.get_array_memory_size(),
            least: KeyColumns::new(&[least])?,
            greatest: KeyColumns::new(&[greatest])?,
        })
    }

    /// Splits a range of rows by zone, and returns each zone's number with its part of the range.
    pub fn of(rows: Range<u32>) -> impl Iterator<Item = (u32, Range<u32>)> {
        let zone_map = rows.start / ZONE_ROWS..rows.end.div_ceil(ZONE_ROWS);
        zone_map.map(move |zone| {
            let start = zone * ZONE_ROWS;
            (zone, rows.start.max(start)..rows.end.min(start + ZONE_ROWS))
        })
    }
}
