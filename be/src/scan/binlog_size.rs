//! Measures a TSO range of a tablet's binlog, so that the leader can decide what retention purges.

use std::collections::BTreeMap;

use freshet_api::backend::{BinlogSize, BinlogSizeRequest};
use freshet_types::{Result, Tso, TsoRange};

use crate::tablet::{BinlogRun, CommitSpan, TabletState};

/// Roughly the most entries in the list of oldest commits.
const LISTED_MAX: u64 = 1024;

/// Measures the binlog. It reads only the runs whose commits are listed, or that cross an end of
/// the range, and it may block.
pub fn binlog_size(state: &TabletState, request: BinlogSizeRequest) -> Result<BinlogSize> {
    let tso_range = TsoRange {
        through: request.range.through.min(request.version),
        ..request.range
    };
    state.check_kept(tso_range)?;
    let mut runs = state.runs_in(tso_range);
    runs.sort_by_key(|run| run.span.first);
    let (mut span, mut bytes) = (None::<CommitSpan>, 0);
    let mut list = OldestCommits::new(request.listed_bytes);
    for run in runs {
        list.close_before(run.span.first);
        let mut add = |commits: CommitSpan, records: u64| {
            span = Some(span.map_or(commits, |span| span.union(commits)));
            bytes += records * record_bytes(&run);
        };
        if list.is_full() && run.span.is_within(tso_range) {
            add(run.span, run.recorded.len());
            continue;
        }
        for (tso, records) in run.commits_in(tso_range)? {
            add(CommitSpan::only(tso), records);
            list.add(tso, records * record_bytes(&run));
        }
    }
    list.close_before(Tso::MAX);
    Ok(BinlogSize {
        commits: span.map(|span| (span.first, span.last)),
        bytes,
        oldest: list.closed,
    })
}

fn record_bytes(run: &BinlogRun) -> u64 {
    run.data_bytes().div_ceil(run.recorded.len())
}

/// Builds the list of the oldest commits and their sizes. Runs overlap in time, so a commit stays
/// `open` until no later run can have records of it.
struct OldestCommits {
    closed: Vec<(Tso, u64)>,
    open: BTreeMap<Tso, u64>,
    bytes_left: u64,
    entry_bytes_min: u64,
}

impl OldestCommits {
    fn new(bytes: u64) -> Self {
        Self {
            closed: Vec::new(),
            open: BTreeMap::new(),
            bytes_left: bytes,
            entry_bytes_min: bytes / LISTED_MAX,
        }
    }

    fn is_full(&self) -> bool {
        self.bytes_left == 0
    }

    fn add(&mut self, tso: Tso, bytes: u64) {
        if !self.is_full() {
            *self.open.entry(tso).or_default() += bytes;
        }
    }

    fn close_before(&mut self, end: Tso) {
        while !self.is_full()
            && let Some(entry) = self.open.first_entry().filter(|entry| *entry.key() < end)
        {
            let (tso, bytes) = entry.remove_entry();
            self.bytes_left = self.bytes_left.saturating_sub(bytes);
            match self.closed.last_mut() {
                Some(last) if last.1 < self.entry_bytes_min => *last = (tso, last.1 + bytes),
                _ => self.closed.push((tso, bytes)),
            }
        }
    }
}
