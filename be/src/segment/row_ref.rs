//! References to rows, which let merges and scans choose rows before they copy any value.

use std::cmp::Ordering;
use std::sync::Arc;

use itertools::Itertools;

use super::{KeyColumns, SegmentRows};

/// Identifies a row by the position of its segment in some list, and its position in that segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef {
    pub source: u32,
    pub row: u32,
}

impl RowRef {
    pub fn new(source: usize, row: u32) -> Self {
        let source = source as u32;
        Self { source, row }
    }

    /// Returns the item of `sources` that belongs to this row's segment.
    #[inline]
    pub fn of<T>(self, sources: &[T]) -> &T {
        &sources[self.source as usize]
    }

    #[inline]
    pub fn compare(self, other: Self, keys: &[Arc<KeyColumns>]) -> Ordering {
        let (own, others) = (self.of(keys), other.of(keys));
        own.compare(self.row, others, other.row)
    }

    pub fn lsn(self, sources: &[Arc<SegmentRows>]) -> i64 {
        self.of(sources).lsn(self.row)
    }
}

/// Merges sorted runs of rows. Rows with equal keys come in the order of their sources.
pub fn merge_by_key(
    keys: &[Arc<KeyColumns>],
    runs: impl IntoIterator<Item = impl Iterator<Item = RowRef>>,
) -> impl Iterator<Item = RowRef> {
    runs.into_iter().kmerge_by(|left: &RowRef, right: &RowRef| {
        let order = left.compare(*right, keys);
        order.then(left.source.cmp(&right.source)).is_lt()
    })
}
