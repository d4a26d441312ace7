//! Merge on write: what a commit does to a tablet's parts, and the records that it leaves.
//!
//! [`merge`] depends on nothing but its arguments, so every replica and every replay agrees on each
//! row, TSO and LSN. Apply keeps its result. A transaction that reads its own writes runs it on a
//! copy of the parts and throws the result away.
//!
//! All the runs of all the writes are merged by key, so each key is decided once, however many
//! statements wrote it.

mod output;
mod probe;
mod removal;
mod unique;

use std::sync::Arc;

use arrow::array::RecordBatch;
use freshet_api::backend::{RecordOp, WriteKind};
use freshet_types::schema::{Column, KeyModel, Recording, TableSchema};
use freshet_types::{ColumnId, Result, TabletId, Tso};
use roaring::RoaringBitmap;

pub use probe::{PROBE_ROWS, Probe, find_removed};

use crate::segment::{Keys, LARGE_SEGMENT_BYTES, RowRef, Rows, Segment, merge_by_key, read_intact};
use crate::tablet::{Part, RecordRun};
use crate::wal::StagedWrite;
use output::{Outcome, Output, Status};

pub struct Commit<'a> {
    pub tablet: TabletId,
    pub tso: Tso,
    pub schema: &'a TableSchema,
    pub writes: &'a [Arc<StagedWrite>],
    pub recording: Recording,
    /// A tombstone up to this counts as absent, as it is wherever compaction has taken it.
    pub tombstones_expired: Tso,
    /// A new segment is cut once it is this large.
    pub segment_bytes: usize,
    /// Many small runs are copied into a few segments, where each would otherwise become a part.
    pub merges_small_runs: bool,
}

/// A commit with no more runs than this never has them merged.
const SEPARATE_RUNS_MAX: usize = 16;

/// Decides whether a new segment goes to memory or to a file.
type Keep<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<Segment>;

/// Marks the rows that the commit replaces as dead, adds its parts, and returns its records.
pub fn merge(parts: &mut Vec<Part>, commit: &Commit, keep: Keep) -> Result<Vec<RecordRun>> {
    let (new_parts, mut records) = match commit.schema.model {
        KeyModel::Unique => {
            let inputs = Inputs::new(parts, commit)?;
            let mut output = Output::new(commit, &inputs, &mut *keep);
            read_intact(&inputs.rows, || {
                let kills = unique::upsert(parts, &inputs, commit, &mut output)?;
                kill(parts, commit.tso, kills);
                output.finish()
            })?
        }
        KeyModel::Duplicate => {
            let inputs = Inputs::new(&[], commit)?;
            let mut output = Output::new(commit, &inputs, &mut *keep);
            read_intact(&inputs.rows, || {
                for row in inputs.staged_by_key() {
                    output.push(&Outcome {
                        layers: &[row],
                        status: Status::Live,
                        op: Some(RecordOp::Append),
                        before: None,
                    })?;
                }
                output.finish()
            })?
        }
    };
    parts.extend(new_parts);
    records.extend(removal::remove(parts, commit, keep)?);
    Ok(records)
}

fn kill(parts: &mut [Part], tso: Tso, kills: Vec<RoaringBitmap>) {
    for (part, rows) in parts.iter_mut().zip(kills) {
        part.kill(tso, rows);
    }
}

/// The segments that a merge reads: the tablet's parts, then the staged runs in order.
struct Inputs<'a> {
    rows: Vec<Arc<Rows>>,
    keys: Vec<Arc<Keys>>,
    part_count: usize,
    runs: Vec<Run<'a>>,
}

struct Run<'a> {
    segment: &'a Segment,
    /// The position of its write in the commit.
    write: usize,
    /// The columns of a partial update.
    given: Option<&'a [ColumnId]>,
    /// Its whole rows stay where they are, and are not copied.
    is_kept: bool,
}

impl<'a> Inputs<'a> {
    fn new(parts: &[Part], commit: &Commit<'a>) -> Result<Self> {
        let mut runs = Vec::new();
        for (position, write) in commit.writes.iter().enumerate() {
            let given = match &write.kind {
                WriteKind::Rows => None,
                WriteKind::Partial { given } => Some(&given[..]),
                WriteKind::Removal => continue,
            };
            runs.extend(write.runs(commit.tablet).iter().map(|segment| Run {
                segment,
                write: position,
                given,
                is_kept: segment.is_file(),
            }));
        }
        if commit.merges_small_runs && runs.len() > SEPARATE_RUNS_MAX {
            for run in &mut runs {
                run.is_kept &= run.segment.data_bytes() >= LARGE_SEGMENT_BYTES;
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

    /// Every staged row, by key and then in the order written.
    fn staged_by_key(&self) -> impl Iterator<Item = RowRef> {
        let runs = self.rows.iter().enumerate().skip(self.part_count);
        let runs = runs.map(|(run, rows)| (0..rows.len()).map(move |row| RowRef::new(run, row)));
        merge_by_key(&self.keys, runs)
    }

    /// The position of a staged row's run. `None` for a stored row.
    fn run_index(&self, row: RowRef) -> Option<usize> {
        (row.source as usize).checked_sub(self.part_count)
    }

    fn run(&self, row: RowRef) -> Option<&Run<'a>> {
        self.run_index(row).map(|run| &self.runs[run])
    }

    fn given(&self, row: RowRef) -> Option<&'a [ColumnId]> {
        self.run(row)?.given
    }

    fn gives(&self, row: RowRef, column: ColumnId) -> bool {
        self.given(row).is_none_or(|given| given.contains(&column))
    }

    /// The layer that a column's value comes from: the last that gives it, or else the first.
    fn layer_with(&self, layers: &[RowRef], column: ColumnId) -> RowRef {
        let giver = layers[1..].iter().rfind(|row| self.gives(**row, column));
        *giver.unwrap_or(&layers[0])
    }
}

fn keys_of(sources: &[Arc<Rows>], columns: &[Column]) -> Result<Vec<Arc<Keys>>> {
    sources.iter().map(|rows| rows.keys(columns)).collect()
}
