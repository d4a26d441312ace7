//! Estimates the sizes of a query's scans, for the optimizer.
//!
//! Nothing is stored for this. The backends are asked about a sample of each scan's tablets when
//! the query is planned, so the figures are never stale, and they cover a stream's pending changes
//! as well as a table's rows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::error::Result;
use freshet_api::backend::{Backend, ScanColumn, ScanEstimate, ValueCounts};
use freshet_types::ColumnId;
use futures::future::join_all;
use itertools::Itertools;
use tokio::time::timeout;

use super::ScanSelection;

/// How long a backend has to answer. After that it is asked last for a while.
pub(crate) const ESTIMATE_TIMEOUT: Duration = Duration::from_millis(500);
const PARTITIONS_PER_SCAN_MAX: usize = 256;
const TABLETS_PER_SCAN_MAX: usize = 32;
const TABLETS_PER_QUERY_MAX: usize = 1024;
/// How many of a scan's tablets count the values of its columns.
const COUNTED_TABLETS_MAX: usize = 2;
/// What a tablet is taken to hold if no backend answers.
const UNKNOWN_TABLET_ROWS: u64 = 100_000;

/// The expected size of one scan. The row counts are those of [`ScanEstimate`].
#[derive(Clone, Debug, Default)]
pub struct ScanSize {
    pub stored: f64,
    pub read: f64,
    pub kept: f64,
    pub tablets: f64,
    /// The number of distinct values in each column that leads the key or an index.
    pub distinct: Vec<(ColumnId, f64)>,
}

pub async fn estimate(scans: &[ScanSelection]) -> Result<Vec<ScanSize>> {
    let asked_max = (TABLETS_PER_QUERY_MAX / scans.len().max(1)).clamp(1, TABLETS_PER_SCAN_MAX);
    let mut tablet_counts = Vec::new();
    let mut by_backend = BTreeMap::<_, (Arc<dyn Backend>, Vec<_>)>::new();
    for (index, scan) in scans.iter().enumerate() {
        // The last partitions are the likeliest to have rows, so the sample starts with them.
        let positions = scan.positions().rev();
        let (all, step) = (
            positions.len(),
            positions.len().div_ceil(PARTITIONS_PER_SCAN_MAX),
        );
        let list = scan.list(positions.step_by(step.max(1)))?;
        let (tablets, filters) = (list.tablets().collect_vec(), scan.filters.clone().into());
        tablet_counts.push((tablets.len() * all) as f64 / list.partitions.len().max(1) as f64);
        let asked = tablets
            .iter()
            .step_by(tablets.len().div_ceil(asked_max).max(1));
        for (number, read) in asked.enumerate() {
            let replicas = read.replicas.iter();
            let replica = replicas.min_by_key(|it| it.link().is_suspect());
            let replica = replica.expect("a tablet has a replica");
            let entry = by_backend.entry(replica.link().id());
            let mut request = read.scan(scan.schema(), list.filters_of(read, &filters));
            if number < COUNTED_TABLETS_MAX {
                request.columns = repeating_columns(scan).map(ScanColumn::Value).collect();
            }
            let (_, requests) = entry.or_insert_with(|| (replica.clone(), Vec::new()));
            requests.push((index, request));
        }
    }
    let calls = by_backend
        .into_values()
        .map(|(backend, requests)| async move {
            let (indices, requests): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
            let answer = timeout(ESTIMATE_TIMEOUT, backend.estimate(requests)).await;
            let answer = answer.inspect_err(|_| backend.link().suspect());
            Some(indices.into_iter().zip(answer.ok()?.ok()?))
        });
    let answers = join_all(calls.collect_vec()).await;
    let mut samples = answers.into_iter().flatten().flatten().into_group_map();
    let sizes = scans.iter().zip(tablet_counts).enumerate();
    let sizes = sizes.map(|(index, (scan, tablets))| {
        let size = extrapolate(scan, &samples.remove(&index).unwrap_or_default(), tablets);
        scan.provider.stored_rows.get_or_init(|| size.stored as u64);
        size
    });
    Ok(sizes.collect())
}

fn extrapolate(scan: &ScanSelection, sample: &[ScanEstimate], tablets: f64) -> ScanSize {
    let total = |count: fn(&ScanEstimate) -> u64| match sample.len() {
        0 => tablets * UNKNOWN_TABLET_ROWS as f64,
        asked => tablets * sample.iter().map(count).sum::<u64>() as f64 / asked as f64,
    };
    let stored = total(|it| it.stored);
    let keys = scan.schema().keys().iter().map(|key| key.id);
    let unique = keys.filter(|id| scan.is_unique_by(&[*id]));
    let repeating = repeating_columns(scan).filter_map(|id| {
        let counts = sample.iter().flat_map(|it| &it.values);
        let counts = counts
            .filter(|it| it.column == id)
            .max_by_key(|it| it.rows)?;
        Some((id, distinct_values(scan, counts, stored, tablets)))
    });
    ScanSize {
        stored,
        read: total(|it| it.read),
        kept: total(|it| it.kept),
        tablets,
        distinct: unique.map(|id| (id, stored)).chain(repeating).collect(),
    }
}

/// The columns that lead the key or an index, and do not identify a row.
fn repeating_columns(scan: &ScanSelection) -> impl Iterator<Item = ColumnId> {
    let first_key = scan.schema().keys().first().map(|key| key.id);
    let indexed = scan.schema().indexes.iter().map(|it| it.columns[0]);
    (first_key.into_iter().chain(indexed).unique()).filter(|id| !scan.is_unique_by(&[*id]))
}

/// Extrapolates the values of one segment to the `stored` rows of a scan's `tablets`.
fn distinct_values(scan: &ScanSelection, counts: &ValueCounts, stored: f64, tablets: f64) -> f64 {
    let [rows, distinct, singletons] =
        [counts.rows, counts.distinct, counts.singletons].map(f64::from);
    let table = &scan.target().table;
    let leads_key = table.schema.keys().first().map(|key| key.id) == Some(counts.column);
    if leads_key && (tablets <= 1.0 || table.hashed == [counts.column]) {
        // The rows of a value lie together, so other segments have other values.
        return stored * distinct / rows;
    }
    // The segment is taken as a random sample, for the estimator of Haas and Stokes.
    let share = (rows / stored).min(1.0);
    (rows * distinct / (rows - singletons + singletons * share)).min(stored)
}
