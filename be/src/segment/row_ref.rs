//! References to rows, which let merges and scans choose rows before they copy any value.

use std::cmp::Ordering;
use std::sync::Arc;

use itertools::Itertools;

use super::{Keys, Rows};

/// A row of one of a list of segments.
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

    /// The item of `sources` that this row is in.
    #[inline]
    pub fn of<T>(self, sources: &[T]) -> &T {
        &sources[self.source as usize]
    }

    #[inline]
    pub fn compare(self, other: Self, keys: &[Arc<Keys>]) -> Ordering {
        let (own, others) = (self.of(keys), other.of(keys));
        own.compare(self.row, others, other.row)
    }

    pub fn lsn(self, sources: &[Arc<Rows>]) -> i64 {
        self.of(sources).lsn(self.row)
    }
}

/// Merges sorted runs of rows. Equal keys come in the order of their sources.
pub fn merge_by_key(
    keys: &[Arc<Keys>],
    runs: impl IntoIterator<Item = impl Iterator<Item = RowRef>>,
) -> impl Iterator<Item = RowRef> {
    runs.into_iter().kmerge_by(|left: &RowRef, right: &RowRef| {
        let order = left.compare(*right, keys);
        order.then(left.source.cmp(&right.source)).is_lt()
    })
}
