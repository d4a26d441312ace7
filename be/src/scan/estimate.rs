//! How much a scan would read, for a frontend that is deciding where to run a query.

use freshet_api::backend::{Scan, Source};
use freshet_types::{Result, Tso, Window};

use super::prune::Sieve;
use crate::segment::Segment;
use crate::tablet::State;

/// It may block to load files. The state need not have reached the scan's version.
pub fn estimate(state: &State, scan: &Scan) -> Result<u64> {
    let sieve = Sieve::new(scan)?;
    // Of some of a segment's rows, about how many have the keys that are sought.
    let sought = |segment: &Segment, rows: u64| -> Result<u64> {
        if !sieve.searches() {
            return Ok(rows);
        }
        let found = sieve.search(&*segment.rows()?)?;
        Ok(rows.min(found.iter().map(|range| range.len() as u64).sum()))
    };
    let (parts, after, through) = match scan.source {
        Source::Rows { .. } => (&state.parts[..], Tso::MAX, Tso::MAX),
        Source::RowsAt(tso) => (&state.parts[..], tso, Tso::MAX),
        Source::Records(window) | Source::Changes(window, _) | Source::Deletes(window) => {
            (&[][..], window.after, window.through)
        }
    };
    let mut rows = 0;
    for part in parts {
        rows += sought(&part.segment, part.live_rows())?;
    }
    let window = Window { after, through };
    for run in state.records_in(window) {
        let records = run.commits_in(window)?.into_values().sum();
        rows += sought(&run.rows, records)?;
    }
    Ok(rows)
}
