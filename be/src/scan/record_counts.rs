//! Counts a tablet's binlog records by commit. Frontends use the counts to size a stream's next
//! batch and to report its backlog.
//!
//! Most runs are counted from their metadata. A run's rows are read only if it mixes several
//! commits, and then only if it crosses an end of the TSO range or may hold a commit that must be
//! listed.

use freshet_api::backend::{RecordCountRequest, RecordCounts};
use freshet_types::{Result, Tso, TsoRange};
use itertools::Itertools;

use crate::resources::inline_or_blocking;
use crate::tablet::{BinlogRun, TabletState};

/// Counting more records than this takes too long for an async task.
const QUICK_RECORDS_MAX: u64 = 8192;

/// Counts the requested records. `state` must have reached the request's version.
pub async fn count_records(
    state: &TabletState,
    request: RecordCountRequest,
) -> Result<RecordCounts> {
    let tso_range = TsoRange {
        after: request.after,
        through: request.version,
    };
    let mut runs = state.runs_in(tso_range);
    runs.sort_by_key(|run| run.span.first);
    let mut counts = RecordCounts::default();
    for run in runs {
        let (span, records) = (run.span, run.recorded.len());
        let is_inside = tso_range.after < span.first && span.last <= tso_range.through;
        let is_unlisted = counts.records > request.listed_max && counts.newest() < Some(span.first);
        if is_inside && is_unlisted {
            counts.records += records;
        } else if span.first == span.last {
            counts.add(
                RecordCounts::of_commit(span.last, records),
                request.listed_max,
            );
        } else {
            let mixed = inline_or_blocking(
                !run.rows.is_file() && records <= QUICK_RECORDS_MAX,
                move || count_mixed_run(&run, tso_range, request.listed_max),
            )
            .await?;
            counts.add(mixed, request.listed_max);
        }
    }
    Ok(counts)
}

/// Counts a run that holds several commits, by reading the TSO of each record.
fn count_mixed_run(run: &BinlogRun, tso_range: TsoRange, listed_max: u64) -> Result<RecordCounts> {
    let rows = run.rows.rows()?;
    let tsos = run.recorded.iter().map(|row| run.span.tso_of(&rows, row));
    let tsos = tsos.filter(|tso| tso_range.contains(*tso));
    let mut tsos: Vec<Tso> = tsos.collect();
    rows.check_intact()?;
    let records = tsos.len() as u64;
    if records > listed_max {
        let last = *tsos.select_nth_unstable(listed_max as usize).1;
        tsos.retain(|tso| *tso <= last);
    }
    tsos.sort_unstable();
    let first = tsos.into_iter().dedup_with_count();
    Ok(RecordCounts {
        records,
        first_commits: first.map(|(count, tso)| (tso, count as u64)).collect(),
    })
}
