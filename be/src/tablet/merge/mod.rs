//! Merge on write: works out what a commit does to a tablet's data parts, and which binlog records
//! it leaves.
//!
//! A commit looks up the rows that it replaces and marks them as deleted. That costs a search for
//! each key, but scans then never have to merge, and the before-images are at hand.
//!
//! [`merge()`] depends on nothing but its arguments, so every replica and every replay agrees on
//! each row, TSO and LSN. Apply keeps its result. A transaction that reads its own writes runs it
//! on a copy of the parts, and throws the result away afterwards.
//!
//! The staged runs of all the commit's writes are merged by key, so each key is decided once,
//! however many statements wrote it. If a transaction updates a key from `a` to `b` and then to
//! `c`, the binlog gets one update from `a` to `c`.
//!
//! One merge can also apply a [group](super::group) of commits that write different keys. Their
//! rows then come with a column of TSOs, which the new parts and binlog runs keep.
//!
//! `probe` finds the stored rows, `unique` decides each key of a Unique Key table, `removal`
//! deletes rows of a Duplicate Key table, and `output` builds the new parts and binlog runs.

mod output;
mod probe;
mod removal;
mod unique;

use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_api::backend::{RecordOp, WriteKind};
use freshet_types::schema::{BinlogRecording, Column, KeyModel, TableSchema};
use freshet_types::{ColumnId, Result, TabletId, Tso};
use roaring::RoaringBitmap;

pub use probe::{KeyProbe, PROBE_ROWS, find_removed};

use crate::segment::{
    KeyColumns, LARGE_SEGMENT_BYTES, RowRef, Segment, SegmentRows, merge_by_key, read_intact,
};
use crate::tablet::{BinlogRun, DataPart};
use crate::wal::StagedRows;
use output::{KeyOutcome, KeyStatus, MergeOutput};

/// One tablet's commit, with the schema and the staged rows that it refers to.
pub struct ResolvedCommit<'a> {
    pub tablet: TabletId,
    pub tso: Tso,
    pub schema: &'a TableSchema,
    pub writes: &'a [Arc<StagedRows>],
    pub recording: BinlogRecording,
    /// A tombstone written at or before this TSO counts as absent. Replicas then agree, whether or
    /// not compaction has removed it.
    pub tombstones_expired: Tso,
    /// For a group of commits, the TSO of each with its own `tombstones_expired`, in order. `tso`
    /// is then that of the last. It is empty for a single commit.
    pub grouped: &'a [(Tso, Tso)],
    /// A new segment is ended once it is this large.
    pub segment_bytes: usize,
    /// Whether to copy many small staged runs into a few segments. Otherwise each becomes a part.
    pub merges_small_runs: bool,
}

impl ResolvedCommit<'_> {
    /// The expiry of tombstones for a written row, which has its own TSO if it is one of a group.
    fn tombstones_expired_for(&self, own_tso: Option<Tso>) -> Tso {
        let find = |own| {
            self.grouped
                .binary_search_by_key(&own, |(tso, _)| *tso)
                .ok()
        };
        let position = own_tso.and_then(find);
        position.map_or(self.tombstones_expired, |at| self.grouped[at].1)
    }
}

/// The stored rows that a merge replaces.
struct ReplacedRows {
    /// Each part's rows that a single commit replaces.
    by_part: Vec<RoaringBitmap>,
    /// The rows that a group replaces, each with the TSO of the commit that does so.
    by_commit: Vec<(Tso, RowRef)>,
}

impl ReplacedRows {
    fn delete_from(mut self, parts: &mut [DataPart], tso: Tso) {
        delete_rows(parts, tso, self.by_part);
        let commit_and_part = |(tso, at): &(Tso, RowRef)| (*tso, at.source);
        self.by_commit.sort_unstable_by_key(commit_and_part);
        for rows in self
            .by_commit
            .chunk_by(|a, b| commit_and_part(a) == commit_and_part(b))
        {
            let (tso, part) = commit_and_part(&rows[0]);
            parts[part as usize].delete_rows(tso, rows.iter().map(|(_, at)| at.row).collect());
        }
    }
}

/// A commit with at most this many staged runs never has its small ones copied together.
const SEPARATE_RUNS_MAX: usize = 16;

/// Stores a batch as a segment, in memory or in a file.
type StoreBatch<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<Segment>;

/// Marks the rows that the commit replaces as deleted, adds its parts, and returns its binlog runs.
pub fn merge(
    parts: &mut Vec<DataPart>,
    commit: &ResolvedCommit,
    store: StoreBatch,
) -> Result<Vec<BinlogRun>> {
    let (new_parts, mut records) = match commit.schema.model {
        KeyModel::Unique => {
            let inputs = MergeInputs::new(parts, commit)?;
            let mut output = MergeOutput::new(commit, &inputs, &mut *store);
            read_intact(&inputs.rows, || {
                let replaced = unique::upsert(parts, &inputs, commit, &mut output)?;
                replaced.delete_from(parts, commit.tso);
                output.finish()
            })?
        }
        KeyModel::Duplicate => {
            let inputs = MergeInputs::new(&[], commit)?;
            let mut output = MergeOutput::new(commit, &inputs, &mut *store);
            read_intact(&inputs.rows, || {
                for row in inputs.staged_by_key() {
                    output.push(&KeyOutcome {
                        layers: &[row],
                        status: KeyStatus::Live,
                        op: Some(RecordOp::Append),
                        before: None,
                        before_text_bytes: 0,
                    })?;
                }
                output.finish()
            })?
        }
    };
    parts.extend(new_parts);
    records.extend(removal::remove(parts, commit, store)?);
    Ok(records)
}

fn delete_rows(parts: &mut [DataPart], tso: Tso, deletes: Vec<RoaringBitmap>) {
    for (part, rows) in parts.iter_mut().zip(deletes) {
        part.delete_rows(tso, rows);
    }
}

/// The segments that a merge reads: the tablet's parts, then the staged runs in order.
struct MergeInputs<'a> {
    rows: Vec<Arc<SegmentRows>>,
    keys: Vec<Arc<KeyColumns>>,
    part_count: usize,
    runs: Vec<StagedRun<'a>>,
}

struct StagedRun<'a> {
    segment: &'a Segment,
    /// The position of the staged run's write within the commit.
    write: usize,
    /// The columns that a partial update sets. `None` for whole rows.
    given: Option<&'a [ColumnId]>,
    /// Whether the staged run's file itself becomes a part, so that its whole rows need no copying.
    is_used_in_place: bool,
}

impl<'a> MergeInputs<'a> {
    fn new(parts: &[DataPart], commit: &ResolvedCommit<'a>) -> Result<Self> {
        let mut runs = Vec::new();
        for (position, write) in commit.writes.iter().enumerate() {
            let given = match &write.kind {
                WriteKind::Rows => None,
                WriteKind::Partial { given } => Some(&given[..]),
                WriteKind::Removal => continue,
            };
            runs.extend(write.runs(commit.tablet).iter().map(|segment| StagedRun {
                segment,
                write: position,
                given,
                is_used_in_place: segment.is_file(),
            }));
        }
        if commit.merges_small_runs && runs.len() > SEPARATE_RUNS_MAX {
            for run in &mut runs {
                run.is_used_in_place &= run.segment.data_bytes() >= LARGE_SEGMENT_BYTES;
            }
        }
        let stored = parts.iter().map(|part| &part.segment);
        let segments = stored.chain(runs.iter().map(|run| run.segment));
        let rows = segments.map(Segment::rows).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            keys: keys_of(&rows, commit.schema.keys())?,
            rows,
            part_count: parts.len(),
            runs,
        })
    }

    /// Lists every staged row, by key and then in the order in which it was written.
    fn staged_by_key(&self) -> impl Iterator<Item = RowRef> {
        let runs = self.rows.iter().enumerate().skip(self.part_count);
        let runs = runs.map(|(run, rows)| (0..rows.len()).map(move |row| RowRef::new(run, row)));
        merge_by_key(&self.keys, runs)
    }

    /// Returns the position of a staged row's run, or `None` for a stored row.
    fn run_index(&self, row: RowRef) -> Option<usize> {
        (row.source as usize).checked_sub(self.part_count)
    }

    fn run(&self, row: RowRef) -> Option<&StagedRun<'a>> {
        self.run_index(row).map(|run| &self.runs[run])
    }

    fn given(&self, row: RowRef) -> Option<&'a [ColumnId]> {
        self.run(row)?.given
    }

    fn gives(&self, row: RowRef, column: ColumnId) -> bool {
        self.given(row).is_none_or(|given| given.contains(&column))
    }

    /// Returns the layer that supplies a column's value: the last that sets it, or else the first.
    fn layer_with(&self, layers: &[RowRef], column: ColumnId) -> RowRef {
        let giver = layers[1..].iter().rfind(|row| self.gives(**row, column));
        *giver.unwrap_or(&layers[0])
    }
}

fn keys_of(sources: &[Arc<SegmentRows>], columns: &[Column]) -> Result<Vec<Arc<KeyColumns>>> {
    sources.iter().map(|rows| rows.keys(columns)).collect()
}
