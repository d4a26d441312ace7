//! Counting a window's records. A run's rows are looked at only if it mixes commits, and then only
//! if it lies across an end of the window or may hold one of the commits that are listed.

use freshet_api::backend::{Census, Count};
use freshet_types::{Result, Tso, Window};
use itertools::Itertools;

use crate::resources::unless_quick;
use crate::tablet::{RecordRun, State};

/// Looking at more records than this takes too long for an async task.
const QUICK_RECORDS_MAX: u64 = 8192;

/// `state` has reached the count's version.
pub async fn census(state: &State, count: Count) -> Result<Census> {
    let window = Window {
        after: count.after,
        through: count.version,
    };
    let mut runs = state.records_in(window);
    runs.sort_by_key(|run| run.span.first);
    let mut census = Census::default();
    for run in runs {
        let (span, records) = (run.span, run.recorded.len());
        let is_inside = window.after < span.first && span.last <= window.through;
        let is_unlisted = census.records > count.listed_max && census.newest() < Some(span.first);
        if is_inside && is_unlisted {
            census.records += records;
        } else if span.first == span.last {
            census.add(Census::of_commit(span.last, records), count.listed_max);
        } else {
            let mixed = unless_quick(
                !run.rows.is_file() && records <= QUICK_RECORDS_MAX,
                move || of_mixed(&run, window, count.listed_max),
            )
            .await?;
            census.add(mixed, count.listed_max);
        }
    }
    Ok(census)
}

fn of_mixed(run: &RecordRun, window: Window, listed_max: u64) -> Result<Census> {
    let rows = run.rows.rows()?;
    let tsos = run.recorded.iter().map(|row| run.span.tso_of(&rows, row));
    let tsos = tsos.filter(|tso| window.contains(*tso));
    let mut tsos: Vec<Tso> = tsos.collect();
    rows.check_intact()?;
    let records = tsos.len() as u64;
    if records > listed_max {
        let last = *tsos.select_nth_unstable(listed_max as usize).1;
        tsos.retain(|tso| *tso <= last);
    }
    tsos.sort_unstable();
    let first = tsos.into_iter().dedup_with_count();
    Ok(Census {
        records,
        first: first.map(|(count, tso)| (tso, count as u64)).collect(),
    })
}
