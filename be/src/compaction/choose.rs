//! What to compact next. It depends on nothing but a tablet's manifest and the [`Policy`].
//!
//! Each rule leaves fewer files, fewer layers, fewer dead rows or more compressed ones, so a tablet
//! that takes no commits soon has nothing left to choose.

use std::collections::HashSet;

use freshet_types::Tso;
use freshet_types::schema::KeyModel;
use itertools::Itertools;

use crate::segment::Segment;
use crate::tablet::{Part, ROW_BYTES_MIN, RecordRun, Span, State};

/// Files are merged with one that has a third of their size or less, so a row is copied a
/// logarithmic number of times.
const TIER_RATIO: u64 = 3;
/// A part is rewritten once one in this many of its rows is gone.
const GONE_DIVISOR: u64 = 3;

/// Sizes, as divisors of a full segment's.
const SMALL_PART: u64 = 8;
const SMALL_RUN: u64 = 64;
/// A read of one commit goes through all of its run, so runs are merged only up to this.
const MERGED_RUN: u64 = 4;
/// Anything smaller counts as this large, since a file has a cost of its own.
const TINY: u64 = 512;
const WORTH_COMPRESSING: u64 = 32;

#[derive(Clone, Copy)]
pub struct Policy {
    pub segment_bytes: usize,
    /// What no later commit has touched is quiet.
    pub quiet_through: Tso,
    /// No reader has a snapshot older than this. The state has been folded up to it.
    pub horizon: Tso,
    /// Of the parts that one task merges.
    pub rows_max: u64,
}

pub struct Task {
    pub inputs: Inputs,
    pub compresses: bool,
}

pub enum Inputs {
    Parts(Vec<Part>),
    Runs(Vec<RecordRun>),
}

impl Inputs {
    pub fn segments(&self) -> Vec<&Segment> {
        match self {
            Self::Parts(parts) => parts.iter().map(|part| &part.segment).collect(),
            Self::Runs(runs) => runs.iter().flat_map(RecordRun::segments).collect(),
        }
    }
}

/// The most useful task, if any is worth its cost.
pub fn next(state: &State, policy: Policy) -> Option<Task> {
    let files = Files::of(state, policy)?;
    let parts = (files.small_parts())
        .or_else(|| files.overlapping_parts())
        .or_else(|| files.wasteful_part())
        .or_else(|| files.quiet_parts());
    if let Some(parts) = parts {
        let compresses = parts.iter().all(|part| files.is_quiet(part));
        let inputs = Inputs::Parts(parts.into_iter().cloned().collect());
        return Some(Task { inputs, compresses });
    }
    let runs = files.quiet_runs().or_else(|| files.small_runs())?;
    let compresses = runs.iter().all(|run| run.span.last <= policy.quiet_through);
    let inputs = Inputs::Runs(runs.into_iter().cloned().collect());
    Some(Task { inputs, compresses })
}

/// The tasks that leave every file compressed, with nothing in it that is gone.
pub fn all(state: &State, policy: Policy) -> Vec<Task> {
    let Some(files) = Files::of(state, policy) else {
        return Vec::new();
    };
    let is_done = |part: &&Part| part.segment.is_compressed() && files.gone_rows(part) == 0;
    let parts = match files.parts.iter().all(is_done) {
        true => Vec::new(),
        false => groups(files.parts.iter().copied(), policy.rows_max, rows_of),
    };
    let runs = files.runs.iter().copied();
    let runs = runs.filter(|run| !run.rows.is_compressed() || run.span.first <= state.cleaned);
    let runs = files.run_groups(runs);
    let parts =
        (parts.into_iter()).map(|parts| Inputs::Parts(parts.into_iter().cloned().collect()));
    let runs = (runs.into_iter()).map(|runs| Inputs::Runs(runs.into_iter().cloned().collect()));
    let task = |inputs| Task {
        inputs,
        compresses: true,
    };
    parts.chain(runs).map(task).collect()
}

/// Those of a tablet's files that may be rewritten.
struct Files<'a> {
    state: &'a State,
    policy: Policy,
    parts: Vec<&'a Part>,
    runs: Vec<&'a RecordRun>,
    /// What rewriting may add to each row.
    backfill_bytes: u64,
}

impl<'a> Files<'a> {
    fn of(state: &'a State, policy: Policy) -> Option<Self> {
        let schema = state.schema.as_ref().filter(|_| state.dropped.is_none())?;
        // New files have the present columns, and a reader from before an ALTER needs the old ones.
        let is_free = |span: Span| state.altered <= policy.horizon.max(span.first);
        let parts = state.parts.iter();
        let parts = parts.filter(|part| part.segment.is_file() && is_free(part.span));
        let runs = state.old_records.iter().filter(|run| is_free(run.span));
        let backfills = schema.columns.iter().flat_map(|column| &column.backfill);
        Some(Self {
            state,
            policy,
            parts: parts.collect(),
            runs: runs.collect(),
            backfill_bytes: backfills.map(|text| text.len() as u64).sum(),
        })
    }

    fn small_parts(&self) -> Option<Vec<&'a Part>> {
        let parts = self.parts.iter().copied();
        let small = parts.filter(|part| self.part_size(part) < self.fraction(SMALL_PART));
        self.tier(small.map(|part| vec![part]).collect())
    }

    /// Each key that is written is sought once in each layer: a set of parts whose keys do not
    /// overlap. However many parts a sorted load leaves, they are one layer, and are left alone.
    fn overlapping_parts(&self) -> Option<Vec<&'a Part>> {
        if self.state.schema.as_ref()?.model == KeyModel::Duplicate {
            return None;
        }
        let parts = self.parts.iter();
        let parts = parts.filter_map(|part| Some((&**part.extent.as_ref()?, *part)));
        let mut layers = Vec::<(_, Vec<_>)>::new();
        for ((first, last), part) in parts.sorted_by_key(|(extent, _)| *extent) {
            match layers.iter_mut().find(|(end, _)| *end <= first) {
                Some((end, layer)) => {
                    *end = last;
                    layer.push(part);
                }
                None => layers.push((last, vec![part])),
            }
        }
        self.tier(layers.into_iter().map(|(_, layer)| layer).collect())
    }

    /// The smallest sets, up to the largest that those before it outweigh.
    fn tier(&self, sets: Vec<Vec<&'a Part>>) -> Option<Vec<&'a Part>> {
        let size = |set: &Vec<&Part>| set.iter().map(|part| self.part_size(part)).sum::<u64>();
        let sets = sets.into_iter().map(|set| (size(&set), set));
        let sets: Vec<_> = sets.sorted_by_key(|(size, _)| *size).collect();
        let (mut smaller, mut rows, mut last) = (0, 0, None);
        for (position, (size, set)) in sets.iter().enumerate() {
            rows += set.iter().copied().map(rows_of).sum::<u64>();
            if rows <= self.policy.rows_max && smaller >= TIER_RATIO * size {
                last = Some(position);
            }
            smaller += size;
        }
        let chosen = sets.into_iter().take(last? + 1);
        Some(chosen.flat_map(|(_, set)| set).collect())
    }

    fn wasteful_part(&self) -> Option<Vec<&'a Part>> {
        let is_wasteful = |part: &&&Part| self.gone_rows(part) * GONE_DIVISOR >= rows_of(part);
        self.parts.iter().find(is_wasteful).map(|part| vec![*part])
    }

    fn quiet_parts(&self) -> Option<Vec<&'a Part>> {
        let parts = self.parts.iter().copied();
        let quiet = parts.filter(|part| self.is_quiet(part) && !part.segment.is_compressed());
        let mut tasks = groups(quiet, self.policy.rows_max, rows_of).into_iter();
        tasks.find(|parts| self.is_worth(parts.iter().map(|part| self.part_size(part))))
    }

    /// A run that shares its file with a part takes no room of its own.
    fn quiet_runs(&self) -> Option<Vec<&'a RecordRun>> {
        let shared: HashSet<_> = self.state.parts.iter().map(|p| p.segment.id()).collect();
        let quiet = self.runs.iter().copied().filter(|run| {
            run.span.last <= self.policy.quiet_through
                && !run.rows.is_compressed()
                && !shared.contains(&run.rows.id())
        });
        let mut tasks = self.run_groups(quiet).into_iter();
        tasks.find(|runs| self.is_worth(runs.iter().map(|run| self.run_size(run))))
    }

    /// Only neighbours are merged, so that a window of time stays in few runs.
    fn small_runs(&self) -> Option<Vec<&'a RecordRun>> {
        let is_small = |run: &RecordRun| self.run_size(run) < self.fraction(SMALL_RUN);
        let stretches = self
            .runs
            .chunk_by(|one, next| is_small(one) && is_small(next));
        let mut candidates = stretches.flat_map(|runs| self.run_groups(runs.iter().copied()));
        candidates.find_map(|mut runs| {
            let (mut newer, mut start) = (0, None);
            for (position, run) in runs.iter().enumerate().rev() {
                if newer >= TIER_RATIO * self.run_size(run) {
                    start = Some(position);
                }
                newer += self.run_size(run);
            }
            Some(runs.split_off(start?))
        })
    }

    fn run_groups(&self, runs: impl Iterator<Item = &'a RecordRun>) -> Vec<Vec<&'a RecordRun>> {
        groups(runs, self.fraction(MERGED_RUN), |run| self.run_size(run))
    }

    fn is_quiet(&self, part: &Part) -> bool {
        part.span.last.max(part.last_kill) <= self.policy.quiet_through
    }

    fn is_worth(&self, sizes: impl Iterator<Item = u64>) -> bool {
        sizes.sum::<u64>() >= self.fraction(WORTH_COMPRESSING)
    }

    /// The rows that a rewrite is sure to leave out.
    fn gone_rows(&self, part: &Part) -> u64 {
        let gone = part.dead_at(Tso::ZERO);
        match part.span.last <= self.state.tombstones_expired {
            true => gone.union_len(&part.tombstones),
            false => gone.len(),
        }
    }

    fn part_size(&self, part: &Part) -> u64 {
        let kept = rows_of(part) - self.gone_rows(part);
        self.size(part.segment.data_bytes() * kept / rows_of(part), kept)
    }

    fn run_size(&self, run: &RecordRun) -> u64 {
        self.size(run.data_bytes(), run.recorded.len())
    }

    /// Measured as a rewrite measures what it cuts, or a full segment could count as small.
    fn size(&self, bytes: u64, rows: u64) -> u64 {
        let bytes = bytes + rows * self.backfill_bytes;
        (bytes.max(rows * ROW_BYTES_MIN as u64)).max(self.fraction(TINY))
    }

    fn fraction(&self, divisor: u64) -> u64 {
        (self.policy.segment_bytes as u64 / divisor).max(1)
    }
}

fn rows_of(part: &Part) -> u64 {
    part.segment.row_count().into()
}

/// Consecutive items whose sizes add up to no more than `limit`. A larger item stands alone.
fn groups<T: Copy>(
    items: impl Iterator<Item = T>,
    limit: u64,
    size: impl Fn(T) -> u64,
) -> Vec<Vec<T>> {
    let (mut groups, mut total) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        total += size(item);
        match groups.last_mut().filter(|_| total <= limit) {
            Some(group) => group.push(item),
            None => {
                groups.push(vec![item]);
                total = size(item);
            }
        }
    }
    groups
}
