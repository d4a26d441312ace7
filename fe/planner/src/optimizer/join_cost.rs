//! Estimates the rows and the cost of one join.
//!
//! The rows are those of the product of the two sides, divided by the number of values that the
//! keys can take. The cost allows for the build side's keys pruning the probe side's scans.

use std::ptr;

use datafusion::logical_expr::LogicalPlan;
use freshet_types::ColumnId;
use itertools::Itertools;

use super::statistics::{ColumnSource, SizedScan};

/// These are in units of the cost of scanning one row.
const BUILT_ROW_COST: f64 = 4.0;
const SOUGHT_KEY_COST: f64 = 8.0;

/// A plan with its estimates.
#[derive(Default)]
pub(super) struct EstimatedPlan {
    pub plan: LogicalPlan,
    /// The rows that it gives.
    pub rows: f64,
    /// The rows that it reads from backends, once its joins have pruned their scans.
    pub read: f64,
    /// The rows that its joins, and its tables that are not stored, produce.
    pub produced: f64,
}

/// One side of an equality between the two sides of a join.
#[derive(Clone, Copy)]
pub(super) struct KeySide<'s> {
    pub source: Option<ColumnSource<'s>>,
    /// The rows that the key's table has before any filter, which no count of its values exceeds.
    pub table_rows: f64,
}

/// An equality, with the number of values that its two sides can take.
pub(super) struct EstimatedKey<'s> {
    pub sides: [KeySide<'s>; 2],
    pub values: f64,
}

impl<'s> KeySide<'s> {
    pub fn new(source: Option<ColumnSource<'s>>, plan_rows: f64) -> Self {
        let table_rows = source.map_or(plan_rows, |it| it.scan.size.stored);
        Self { source, table_rows }
    }

    fn distinct(&self) -> Option<f64> {
        let ColumnSource { scan, column } = self.source?;
        let mut counts = scan.size.distinct.iter();
        counts
            .find(|(id, _)| *id == column)
            .map(|(_, count)| *count)
    }
}

/// Estimates how many values a set of keys that are all equated can take. If none has been counted,
/// the smallest table is taken to be the one that the others refer to.
pub(super) fn values_of<'a>(equated: impl Iterator<Item = &'a KeySide<'a>> + Clone) -> f64 {
    let counted = equated
        .clone()
        .filter_map(KeySide::distinct)
        .reduce(f64::max);
    let smallest = || equated.map(|it| it.table_rows).reduce(f64::min);
    counted.or_else(smallest).unwrap_or(1.0).max(1.0)
}

/// Estimates how many combinations of values a join's keys can take.
pub(super) fn combinations(keys: &[EstimatedKey]) -> f64 {
    let sides = || keys.iter().flat_map(|key| &key.sides);
    let by_scan = columns_by_scan(sides());
    let unique = by_scan
        .iter()
        .filter(|(scan, ids)| scan.selection.is_unique_by(ids));
    // The columns of a composite key are far from independent, so the product is capped.
    let table_rows = |side: usize| {
        keys.iter()
            .map(|it| it.sides[side].table_rows)
            .fold(1.0, f64::max)
    };
    let product = keys.iter().map(|key| key.values).product::<f64>();
    let capped = product.min(table_rows(0)).min(table_rows(1));
    let at_least = unique.map(|(scan, _)| scan.size.stored);
    at_least
        .chain(keys.iter().map(|key| key.values))
        .fold(capped, f64::max)
}

/// Returns how many fewer rows side `probed` reads if it is searched for the keys of `built_rows`.
pub(super) fn rows_saved(keys: &[EstimatedKey], probed: usize, built_rows: f64) -> f64 {
    let by_scan = columns_by_scan(keys.iter().map(|key| &key.sides[probed]));
    let searched = by_scan
        .iter()
        .filter(|(scan, ids)| scan.selection.can_search(ids));
    let saved = searched.map(|(SizedScan { size, .. }, _)| {
        size.read - built_rows * (SOUGHT_KEY_COST + size.stored / combinations(keys))
    });
    saved.fold(0.0, f64::max)
}

/// Returns the cost of a join, if its probe side reads `saved` fewer rows than it would alone.
pub(super) fn cost(build: &EstimatedPlan, probe: &EstimatedPlan, saved: f64) -> f64 {
    let probing = probe.read + probe.produced + probe.rows;
    build.read + build.produced + BUILT_ROW_COST * build.rows + probe.share_left(saved) * probing
}

impl EstimatedPlan {
    /// The share of its work that the plan still does if it reads `saved` fewer rows.
    pub fn share_left(&self, saved: f64) -> f64 {
        (1.0 - saved / self.read.max(1.0)).max(0.0)
    }
}

fn columns_by_scan<'a>(
    sides: impl Iterator<Item = &'a KeySide<'a>>,
) -> Vec<(&'a SizedScan, Vec<ColumnId>)> {
    let sources = sides.filter_map(|side| side.source).collect_vec();
    let scans = sources.iter().unique_by(|it| ptr::from_ref(it.scan));
    let columns = |scan: &SizedScan| {
        let own = sources.iter().filter(|it| ptr::eq(it.scan, scan));
        own.map(|it| it.column).collect()
    };
    scans.map(|it| (it.scan, columns(it.scan))).collect()
}
