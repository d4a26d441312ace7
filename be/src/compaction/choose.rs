//! Chooses what to compact next, from nothing but a tablet's state and the [`CompactionPolicy`].
//!
//! Each rule leaves fewer files, fewer layers, fewer deleted rows or more compressed rows. So a
//! tablet that takes no commits soon has nothing left to compact.

use std::collections::HashSet;

use freshet_types::Tso;
use freshet_types::schema::KeyModel;
use itertools::Itertools;

use crate::segment::Segment;
use crate::tablet::{BinlogRun, CommitSpan, DataPart, ROW_BYTES_MIN, TabletState};

/// A file is merged once the smaller (or newer) files together are this many times its size. A row
/// is then copied only a logarithmic number of times.
const TIER_RATIO: u64 = 3;
/// A part is rewritten once one in this many of its rows is obsolete.
const OBSOLETE_DIVISOR: u64 = 3;

/// This and the following sizes are given as divisors of the size of a full segment.
const SMALL_PART: u64 = 8;
const SMALL_RUN: u64 = 64;
/// A read of one commit goes through the whole of its run, so runs are merged only up to this size.
const MERGED_RUN: u64 = 4;
/// A smaller file counts as this large, since every file has a fixed cost.
const TINY: u64 = 512;
const WORTH_COMPRESSING: u64 = 32;

#[derive(Clone, Copy)]
pub struct CompactionPolicy {
    pub segment_bytes: usize,
    /// Data that no commit has touched since this TSO is cold, and is compressed.
    pub cold_through: Tso,
    /// No reader has a snapshot older than this TSO. The state's history must be trimmed up to it.
    pub oldest_snapshot: Tso,
    /// The most rows in the parts that one task merges.
    pub rows_max: u64,
}

pub struct CompactionTask {
    pub inputs: CompactionInputs,
    pub compresses: bool,
}

pub enum CompactionInputs {
    Parts(Vec<DataPart>),
    Runs(Vec<BinlogRun>),
}

impl CompactionInputs {
    pub fn segments(&self) -> Vec<&Segment> {
        match self {
            Self::Parts(parts) => parts.iter().map(|part| &part.segment).collect(),
            Self::Runs(runs) => runs.iter().flat_map(BinlogRun::segments).collect(),
        }
    }
}

/// Returns the most useful task, if any is worth its cost.
pub fn next(state: &TabletState, policy: CompactionPolicy) -> Option<CompactionTask> {
    let files = CandidateFiles::of(state, policy)?;
    let parts = (files.small_parts())
        .or_else(|| files.overlapping_parts())
        .or_else(|| files.wasteful_part())
        .or_else(|| files.cold_parts());
    if let Some(parts) = parts {
        let compresses = parts.iter().all(|part| files.is_cold(part));
        let inputs = CompactionInputs::Parts(parts.into_iter().cloned().collect());
        return Some(CompactionTask { inputs, compresses });
    }
    let runs = files.cold_runs().or_else(|| files.small_runs())?;
    let compresses = runs.iter().all(|run| run.span.last <= policy.cold_through);
    let inputs = CompactionInputs::Runs(runs.into_iter().cloned().collect());
    Some(CompactionTask { inputs, compresses })
}

/// Returns the tasks that leave every file compressed and free of obsolete rows and purged records.
pub fn all(state: &TabletState, policy: CompactionPolicy) -> Vec<CompactionTask> {
    let Some(files) = CandidateFiles::of(state, policy) else {
        return Vec::new();
    };
    let is_done = |part: &&DataPart| part.segment.is_compressed() && files.obsolete_rows(part) == 0;
    let parts = match files.parts.iter().all(is_done) {
        true => Vec::new(),
        false => groups(files.parts.iter().copied(), policy.rows_max, rows_of),
    };
    let runs = files.runs.iter().copied();
    let runs =
        runs.filter(|run| !run.rows.is_compressed() || run.span.first <= state.purged_through);
    let runs = files.run_groups(runs);
    let parts = (parts.into_iter())
        .map(|parts| CompactionInputs::Parts(parts.into_iter().cloned().collect()));
    let runs =
        (runs.into_iter()).map(|runs| CompactionInputs::Runs(runs.into_iter().cloned().collect()));
    let task = |inputs| CompactionTask {
        inputs,
        compresses: true,
    };
    parts.chain(runs).map(task).collect()
}

/// The files of a tablet that may be rewritten.
struct CandidateFiles<'a> {
    state: &'a TabletState,
    policy: CompactionPolicy,
    parts: Vec<&'a DataPart>,
    runs: Vec<&'a BinlogRun>,
    /// The bytes that a rewrite may add to each row, by filling in columns that are newer than it.
    backfill_bytes: u64,
}

impl<'a> CandidateFiles<'a> {
    fn of(state: &'a TabletState, policy: CompactionPolicy) -> Option<Self> {
        let schema = state.schema.as_ref().filter(|_| state.dropped.is_none())?;
        // New files get the present columns, so files from before an ALTER must stay while a reader
        // from before it may need the old columns.
        let can_rewrite =
            |span: CommitSpan| state.altered <= policy.oldest_snapshot.max(span.first);
        let parts = state.parts.iter();
        let parts = parts.filter(|part| part.segment.is_file() && can_rewrite(part.span));
        let runs = state.stored_runs.iter().filter(|run| can_rewrite(run.span));
        let backfills = schema.columns.iter().flat_map(|column| &column.backfill);
        Some(Self {
            state,
            policy,
            parts: parts.collect(),
            runs: runs.collect(),
            backfill_bytes: backfills.map(|text| text.len() as u64).sum(),
        })
    }

    fn small_parts(&self) -> Option<Vec<&'a DataPart>> {
        let parts = self.parts.iter().copied();
        let small = parts.filter(|part| self.part_size(part) < self.fraction(SMALL_PART));
        self.tier(small.map(|part| vec![part]).collect())
    }

    /// Chooses overlapping parts to merge. A *layer* is a set of parts whose keys do not overlap,
    /// and a commit searches each layer once for each key. The parts of a sorted load form one
    /// layer however many they are, and are left alone.
    fn overlapping_parts(&self) -> Option<Vec<&'a DataPart>> {
        if self.state.schema.as_ref()?.model == KeyModel::Duplicate {
            return None;
        }
        let parts = self.parts.iter();
        let parts = parts.filter_map(|part| Some((&**part.key_range.as_ref()?, *part)));
        let mut layers = Vec::<(_, Vec<_>)>::new();
        for ((first, last), part) in parts.sorted_by_key(|(key_range, _)| *key_range) {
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

    /// Chooses the smallest sets of parts, up to the largest set that the smaller ones together
    /// outweigh by [`TIER_RATIO`].
    fn tier(&self, sets: Vec<Vec<&'a DataPart>>) -> Option<Vec<&'a DataPart>> {
        let size = |set: &Vec<&DataPart>| set.iter().map(|part| self.part_size(part)).sum::<u64>();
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

    fn wasteful_part(&self) -> Option<Vec<&'a DataPart>> {
        let is_wasteful =
            |part: &&&DataPart| self.obsolete_rows(part) * OBSOLETE_DIVISOR >= rows_of(part);
        self.parts.iter().find(is_wasteful).map(|part| vec![*part])
    }

    fn cold_parts(&self) -> Option<Vec<&'a DataPart>> {
        let parts = self.parts.iter().copied();
        let cold = parts.filter(|part| self.is_cold(part) && !part.segment.is_compressed());
        let mut tasks = groups(cold, self.policy.rows_max, rows_of).into_iter();
        tasks.find(|parts| self.is_worth(parts.iter().map(|part| self.part_size(part))))
    }

    /// Chooses cold runs to compress. A run that shares its segment with a part is skipped, since
    /// it takes no space of its own.
    fn cold_runs(&self) -> Option<Vec<&'a BinlogRun>> {
        let shared: HashSet<_> = self.state.parts.iter().map(|p| p.segment.id()).collect();
        let cold = self.runs.iter().copied().filter(|run| {
            run.span.last <= self.policy.cold_through
                && !run.rows.is_compressed()
                && !shared.contains(&run.rows.id())
        });
        let mut tasks = self.run_groups(cold).into_iter();
        tasks.find(|runs| self.is_worth(runs.iter().map(|run| self.run_size(run))))
    }

    /// Chooses small runs to merge. Only neighbours are merged, so that a TSO range stays in few
    /// runs.
    fn small_runs(&self) -> Option<Vec<&'a BinlogRun>> {
        let is_small = |run: &BinlogRun| self.run_size(run) < self.fraction(SMALL_RUN);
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

    fn run_groups(&self, runs: impl Iterator<Item = &'a BinlogRun>) -> Vec<Vec<&'a BinlogRun>> {
        groups(runs, self.fraction(MERGED_RUN), |run| self.run_size(run))
    }

    fn is_cold(&self, part: &DataPart) -> bool {
        part.span.last.max(part.last_delete) <= self.policy.cold_through
    }

    fn is_worth(&self, sizes: impl Iterator<Item = u64>) -> bool {
        sizes.sum::<u64>() >= self.fraction(WORTH_COMPRESSING)
    }

    /// Counts the rows that a rewrite is sure to leave out.
    fn obsolete_rows(&self, part: &DataPart) -> u64 {
        let obsolete = part.deleted_at(Tso::ZERO);
        match part.span.last <= self.state.tombstones_expired {
            true => obsolete.union_len(&part.tombstones),
            false => obsolete.len(),
        }
    }

    fn part_size(&self, part: &DataPart) -> u64 {
        let kept = rows_of(part) - self.obsolete_rows(part);
        self.size(part.segment.data_bytes() * kept / rows_of(part), kept)
    }

    fn run_size(&self, run: &BinlogRun) -> u64 {
        self.size(run.data_bytes(), run.recorded.len())
    }

    /// Measures a size in the way that a rewrite does when it ends a segment. Otherwise a full
    /// segment could count as small, and be rewritten for ever.
    fn size(&self, bytes: u64, rows: u64) -> u64 {
        let bytes = bytes + rows * self.backfill_bytes;
        (bytes.max(rows * ROW_BYTES_MIN as u64)).max(self.fraction(TINY))
    }

    fn fraction(&self, divisor: u64) -> u64 {
        (self.policy.segment_bytes as u64 / divisor).max(1)
    }
}

fn rows_of(part: &DataPart) -> u64 {
    part.segment.row_count().into()
}

/// Groups consecutive items so that each group's size is at most `limit`. A larger item stands
/// alone.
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
