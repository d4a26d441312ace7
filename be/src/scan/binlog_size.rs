//! Summing up a window of a tablet's binlog, for the frontend that decides what retention takes.

use std::collections::BTreeMap;

use freshet_api::backend::{Weighing, Weight};
use freshet_types::{Result, Tso, Window};

use crate::tablet::{RecordRun, Span, State};

/// About the most entries in [`Weight::oldest`].
const LISTED_MAX: u64 = 1024;

/// Only the runs that are listed, or that reach out of the window, are read. It may block.
pub fn weigh(state: &State, weighing: Weighing) -> Result<Weight> {
    let window = Window {
        through: weighing.window.through.min(weighing.version),
        ..weighing.window
    };
    state.check_kept(window)?;
    let mut runs = state.records_in(window);
    runs.sort_by_key(|run| run.span.first);
    let (mut span, mut bytes) = (None::<Span>, 0);
    let mut list = List::new(weighing.listed_bytes);
    for run in runs {
        list.close_before(run.span.first);
        let mut add = |commits: Span, records: u64| {
            span = Some(span.map_or(commits, |span| span.union(commits)));
            bytes += records * record_bytes(&run);
        };
        if list.is_full() && run.span.is_within(window) {
            add(run.span, run.recorded.len());
            continue;
        }
        for (tso, records) in run.commits_in(window)? {
            add(Span::only(tso), records);
            list.add(tso, records * record_bytes(&run));
        }
    }
    list.close_before(Tso::MAX);
    Ok(Weight {
        commits: span.map(|span| (span.first, span.last)),
        bytes,
        oldest: list.closed,
    })
}

fn record_bytes(run: &RecordRun) -> u64 {
    run.data_bytes().div_ceil(run.recorded.len())
}

/// The oldest commits. Runs overlap, so a commit is open until no later run can have its records.
struct List {
    closed: Vec<(Tso, u64)>,
    open: BTreeMap<Tso, u64>,
    bytes_left: u64,
    entry_bytes_min: u64,
}

impl List {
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
