//! Estimates how many rows a scan would touch, for a frontend that is planning a query.
//!
//! Keys and indexes are searched as the scan would search them. The other filters are tested on
//! samples, which stay cached with their segments. Every query with a join asks for estimates, so
//! those of loaded segments are made without a change of thread.

use std::sync::Arc;
use std::time::Instant;

use freshet_api::backend::{ScanColumn, ScanEstimate, ScanRequest, ScanSource, ValueCounts};
use freshet_types::{Result, Tso, TsoRange};
use tokio::task::spawn_blocking;

use super::YIELD_INTERVAL;
use super::prune::RowPruner;
use crate::segment::{Segment, sampled_rows};
use crate::tablet::{BinlogRun, PartIndex, TabletState};

/// The most segments of one tablet that are sampled.
const SAMPLED_SEGMENTS_MAX: u64 = 4;
/// A segment with longer rows than this is not sampled, since the sample would take much memory.
const SAMPLED_ROW_BYTES_MAX: u64 = 4 << 10;
/// The records of a run with no more rows than this are counted exactly.
const COUNTED_ROWS_MAX: u32 = 8192;

/// The rows of one segment that a scan has to visit, and the filters that they may yet fail.
struct VisitedRows<'a> {
    segment: &'a Segment,
    count: u64,
    unsearched: Vec<usize>,
}

/// Estimates each scan from a state of its tablet, which need not have reached the scan's version.
pub async fn estimate(
    mut scans: Vec<(ScanRequest, Arc<TabletState>)>,
) -> Result<Vec<ScanEstimate>> {
    let (began, mut estimates) = (Instant::now(), Vec::new());
    for (scan, state) in &scans {
        if began.elapsed() >= YIELD_INTERVAL {
            break;
        }
        match estimate_one(state, scan, false)? {
            Some(estimate) => estimates.push(estimate),
            None => break,
        }
    }
    let rest = scans.split_off(estimates.len());
    if rest.is_empty() {
        return Ok(estimates);
    }
    let finish = move || {
        for (scan, state) in &rest {
            estimates.extend(estimate_one(state, scan, true)?);
        }
        Ok(estimates)
    };
    spawn_blocking(finish).await?
}

/// Returns `None` if it would have to block, and may not.
fn estimate_one(
    state: &TabletState,
    scan: &ScanRequest,
    may_block: bool,
) -> Result<Option<ScanEstimate>> {
    let Some(values) = count_values(state, scan, may_block)? else {
        return Ok(None);
    };
    let pruner = RowPruner::new(scan)?;
    let (parts, after, through) = match scan.source {
        ScanSource::Rows { .. } => (&state.parts[..], Tso::MAX, Tso::MAX),
        ScanSource::RowsAt(tso) => (&state.parts[..], tso, Tso::MAX),
        ScanSource::Records(tso_range)
        | ScanSource::Changes(tso_range, _)
        | ScanSource::Deletes(tso_range) => (&[][..], tso_range.after, tso_range.through),
    };
    let tso_range = TsoRange { after, through };
    let runs = state.runs_in(tso_range);
    let mut stored = 0;
    let mut sources = Vec::<(&Segment, &[PartIndex], u64)>::new();
    for part in parts {
        let live = part.live_rows();
        stored += live;
        sources.extend((!pruner.rules_out(part)).then_some((
            &part.segment,
            &part.indexes[..],
            live,
        )));
    }
    for run in &runs {
        let records = match run.span.is_within(tso_range) {
            true => run.recorded.len(),
            false if may_block || run.rows.is_loaded() => records_within(run, tso_range)?,
            false => return Ok(None),
        };
        stored += records;
        sources.push((&run.rows, &[], records));
    }
    if scan.filters.is_empty() {
        let (read, kept) = (stored, stored);
        return Ok(Some(ScanEstimate {
            stored,
            read,
            kept,
            values,
        }));
    }

    let (began, mut visited) = (Instant::now(), Vec::new());
    for (segment, indexes, count) in sources.into_iter().filter(|source| source.2 > 0) {
        let is_quick = segment.is_loaded() && pruner.is_quick(segment.row_count(), indexes);
        if !(may_block || is_quick && began.elapsed() < YIELD_INTERVAL) {
            return Ok(None);
        }
        let found = pruner.search(&*segment.rows()?, indexes)?;
        visited.push(VisitedRows {
            segment,
            count: (found.row_count() as u64 * count).div_ceil(segment.row_count().into()),
            unsearched: found.unsearched,
        });
    }
    let read = visited.iter().map(|it| it.count).sum();
    visited.retain(|it| !it.unsearched.is_empty());
    let tested: u64 = visited.iter().map(|it| it.count).sum();
    let passing = count_passing(&pruner, &visited, tested, may_block)?;
    Ok(passing.map(|passing| ScanEstimate {
        stored,
        read,
        kept: read - tested + passing,
        values,
    }))
}

/// Counts the values of each of the scan's columns by which the largest part, or one of its
/// indexes, is sorted.
fn count_values(
    state: &TabletState,
    scan: &ScanRequest,
    may_block: bool,
) -> Result<Option<Vec<ValueCounts>>> {
    let largest = state.parts.iter().max_by_key(|it| it.segment.row_count());
    let sorted = largest.into_iter().flat_map(|part| {
        let by_key = scan
            .schema
            .keys()
            .first()
            .map(|key| (key.id, &part.segment));
        let indexes = part.indexes.iter().map(|it| (it.columns[0], &it.segment));
        by_key.into_iter().chain(indexes)
    });
    let mut counts = Vec::new();
    for (id, segment) in sorted.filter(|it| scan.columns.contains(&ScanColumn::Value(it.0))) {
        if !may_block && !segment.is_loaded() {
            return Ok(None);
        }
        // The scan itself deals with a segment that cannot be read.
        if let Some((column, rows)) = scan.schema.column(id).zip(segment.rows().ok())
            && rows.has(id)
        {
            counts.push(rows.value_counts(column)?);
        }
    }
    Ok(Some(counts))
}

/// Estimates how many of the `total` visited rows pass the filters that no search served. A
/// segment's chance of being sampled is in proportion to its share of them.
fn count_passing(
    pruner: &RowPruner,
    visited: &[VisitedRows],
    total: u64,
    may_block: bool,
) -> Result<Option<u64>> {
    let (mut rows_seen, mut picks_made, mut passing) = (0, 0, 0.0);
    for rows in visited.iter().filter(|it| it.count > 0) {
        rows_seen += rows.count;
        let picks = (rows_seen * SAMPLED_SEGMENTS_MAX + total / 2) / total - picks_made;
        if picks > 0 {
            let Some(share) = passing_share(pruner, rows, may_block)? else {
                return Ok(None);
            };
            passing += share * (total * picks) as f64 / SAMPLED_SEGMENTS_MAX as f64;
            picks_made += picks;
        }
    }
    Ok(Some(total.min(passing.ceil() as u64)))
}

/// Tests a segment's sample. The share is never zero, since rows outside the sample may pass.
fn passing_share(
    pruner: &RowPruner,
    visited: &VisitedRows,
    may_block: bool,
) -> Result<Option<f64>> {
    let segment = visited.segment;
    if segment.data_bytes() > SAMPLED_ROW_BYTES_MAX * u64::from(segment.row_count()) {
        return Ok(Some(1.0));
    }
    let rows = segment.rows()?;
    let mut passing: Vec<_> = (0..rows.sample_size()).collect();
    for filter in visited.unsearched.iter().map(|at| &pruner.filters[*at]) {
        if !may_block && segment.is_file() && !rows.has_sample(&filter.column) {
            return Ok(None);
        }
        let sample = rows.sample(&filter.column)?;
        passing.retain(|row| filter.contains(&sample, *row));
    }
    let passed = (passing.len() as f64).max(0.5);
    Ok(Some(passed / f64::from(rows.sample_size())))
}

/// Counts the records in a TSO range, of a run that also has others. A large run is sampled.
fn records_within(run: &BinlogRun, tso_range: TsoRange) -> Result<u64> {
    let rows = run.rows.rows()?;
    let is_within = |row: &u32| tso_range.contains(run.span.tso_of(&rows, *row));
    if rows.len() <= COUNTED_ROWS_MAX {
        return Ok(run.recorded.iter().filter(is_within).count() as u64);
    }
    let sample = sampled_rows(rows.len(), false);
    let size = sample.len() as u64;
    let halves = (2 * sample.into_iter().filter(is_within).count() as u64).max(1);
    Ok((run.recorded.len() * halves).div_ceil(2 * size))
}
