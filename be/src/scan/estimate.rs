//! Estimates how many rows a scan would read, for a frontend that is deciding where to run a query.

use freshet_api::backend::{ScanEstimate, ScanRequest, ScanSource};
use freshet_types::{Result, Tso, TsoRange};

use super::prune::RowPruner;
use crate::segment::Segment;
use crate::tablet::TabletState;

/// Estimates a scan's rows. The state need not have reached its version. It may block to load
/// files.
pub fn estimate(state: &TabletState, scan: &ScanRequest) -> Result<ScanEstimate> {
    let pruner = RowPruner::new(scan)?;
    // Estimates how many of a segment's `rows` pass the filters on the key.
    let sought = |segment: &Segment, rows: u64| -> Result<u64> {
        if !pruner.searches() {
            return Ok(rows);
        }
        let found = pruner.search(&*segment.rows()?)?;
        Ok(rows.min(found.iter().map(|range| range.len() as u64).sum()))
    };
    let (parts, after, through) = match scan.source {
        ScanSource::Rows { .. } => (&state.parts[..], Tso::MAX, Tso::MAX),
        ScanSource::RowsAt(tso) => (&state.parts[..], tso, Tso::MAX),
        ScanSource::Records(tso_range)
        | ScanSource::Changes(tso_range, _)
        | ScanSource::Deletes(tso_range) => (&[][..], tso_range.after, tso_range.through),
    };
    let (mut stored, mut read) = (0, 0);
    for part in parts {
        stored += part.live_rows();
        read += sought(&part.segment, part.live_rows())?;
    }
    let tso_range = TsoRange { after, through };
    for run in state.runs_in(tso_range) {
        let records = run.commits_in(tso_range)?.into_values().sum();
        stored += records;
        read += sought(&run.rows, records)?;
    }
    Ok(ScanEstimate {
        stored,
        read,
        kept: read,
    })
}
