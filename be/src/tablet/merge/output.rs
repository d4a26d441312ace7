//! Builds a commit's data parts and binlog runs from the outcome of each key.
//!
//! A whole row in a staged file is used in place. The file becomes both a data part and the
//! binlog's after-images, with bitmaps of the rows that count. Every other row is copied into a new
//! segment, as are all before-images and the rows of a commit that has many small staged runs.

use std::mem;

use freshet_api::backend::RecordOp;
use freshet_types::schema::BinlogRecording;
use freshet_types::{Result, Tso};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{MergeInputs, ResolvedCommit, StoreBatch};
use crate::segment::{BatchBudget, RowGather, RowRef, Segment, stored_batch};
use crate::tablet::bitmap::DenseRows;
use crate::tablet::{BinlogRun, BinlogRunBuilder, CommitSpan, DataPart};

/// What a commit does to one key, or to one row of a Duplicate Key table.
pub struct KeyOutcome<'a> {
    /// A whole row, followed by any partial updates of it. The last is the staged row that gives
    /// the LSN.
    pub layers: &'a [RowRef],
    pub status: KeyStatus,
    pub op: Option<RecordOp>,
    /// The live row that was replaced.
    pub before: Option<RowRef>,
    /// The size of its text, if the binlog keeps it.
    pub before_text_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyStatus {
    Absent,
    Tombstone,
    Live,
}

/// Collects outcomes, which must come in key order.
pub struct MergeOutput<'a> {
    commit: &'a ResolvedCommit<'a>,
    inputs: &'a MergeInputs<'a>,
    store: StoreBatch<'a>,
    full_budget: BatchBudget,
    /// A draft for each staged run. Only the runs that are used in place fill theirs.
    in_place: Vec<SegmentDraft>,
    /// The number of before-images that those drafts have yet to copy.
    pending_before: usize,
    copied: SegmentDraft,
    /// The layers of all the rows to copy. `layer_ends` says where each row's layers end.
    layers: Vec<RowRef>,
    layer_ends: Vec<usize>,
    parts: Vec<DataPart>,
    records: Vec<BinlogRun>,
}

/// The outcomes so far for the rows of one segment.
struct SegmentDraft {
    kept: DenseRows,
    tombstones: RoaringBitmap,
    ops: BinlogRunBuilder,
    before: Vec<RowRef>,
    budget: BatchBudget,
}

impl SegmentDraft {
    fn new(budget: BatchBudget) -> Self {
        Self {
            kept: DenseRows::default(),
            tombstones: RoaringBitmap::new(),
            ops: BinlogRunBuilder::default(),
            before: Vec::new(),
            budget,
        }
    }

    fn note(&mut self, row: u32, outcome: &KeyOutcome) {
        if outcome.status != KeyStatus::Absent {
            self.kept.insert(row);
        }
        if outcome.status == KeyStatus::Tombstone {
            self.tombstones.insert(row);
        }
        if let Some(op) = outcome.op {
            self.ops.insert(row, op);
        }
        if let Some(before) = outcome.before {
            self.before.push(before);
            self.budget.spend_text(outcome.before_text_bytes);
        }
    }
}

impl<'a> MergeOutput<'a> {
    pub fn new(commit: &'a ResolvedCommit, inputs: &'a MergeInputs, store: StoreBatch<'a>) -> Self {
        let budget = BatchBudget::new(commit.schema, commit.segment_bytes);
        Self {
            commit,
            inputs,
            store,
            full_budget: budget,
            in_place: inputs
                .runs
                .iter()
                .map(|_| SegmentDraft::new(budget))
                .collect(),
            pending_before: 0,
            copied: SegmentDraft::new(budget),
            layers: Vec::new(),
            layer_ends: Vec::new(),
            parts: Vec::new(),
            records: Vec::new(),
        }
    }

    pub fn push(&mut self, outcome: &KeyOutcome) -> Result<()> {
        let (inputs, recording) = (self.inputs, self.commit.recording);
        let keeps_before = recording == BinlogRecording::RecordsAndBeforeImages;
        let outcome = KeyOutcome {
            op: outcome.op.filter(|_| recording != BinlogRecording::Off),
            before: outcome.before.filter(|_| keeps_before),
            ..*outcome
        };
        if outcome.status == KeyStatus::Absent && outcome.op.is_none() {
            return Ok(());
        }
        if let [whole] = *outcome.layers
            && let Some(run) = inputs.run_index(whole)
            && inputs.runs[run].is_used_in_place
        {
            let draft = &mut self.in_place[run];
            draft.note(whole.row, &outcome);
            self.pending_before += usize::from(outcome.before.is_some());
            if draft.budget.is_spent() {
                self.flush_in_place(run)?;
            } else if self.pending_before * size_of::<RowRef>() > self.commit.segment_bytes {
                let longest = self
                    .in_place
                    .iter()
                    .position_max_by_key(|it| it.before.len());
                self.flush_in_place(longest.expect("there is a run"))?;
            }
            return Ok(());
        }
        let row = self.layer_ends.len() as u32;
        self.copied.note(row, &outcome);
        for layer in outcome.layers {
            self.copied.budget.spend(*layer, &inputs.rows);
        }
        self.layers.extend(outcome.layers);
        self.layer_ends.push(self.layers.len());
        if self.copied.budget.is_spent() {
            self.flush_copied()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Vec<DataPart>, Vec<BinlogRun>)> {
        self.flush_copied()?;
        for (run, draft) in self.inputs.runs.iter().zip(mem::take(&mut self.in_place)) {
            self.flush(run.segment, draft, None)?;
        }
        Ok((self.parts, self.records))
    }

    /// Turns the outcomes so far of a staged run that is used in place into a binlog run.
    fn flush_in_place(&mut self, run: usize) -> Result<()> {
        let draft = &mut self.in_place[run];
        draft.budget = self.full_budget;
        let (ops, before) = (mem::take(&mut draft.ops), mem::take(&mut draft.before));
        self.pending_before -= before.len();
        self.flush_records(self.inputs.runs[run].segment, ops, before, None)
    }

    fn flush_copied(&mut self) -> Result<()> {
        if self.layer_ends.is_empty() {
            return Ok(());
        }
        let (inputs, schema) = (self.inputs, self.commit.schema);
        let (layers, ends) = (mem::take(&mut self.layers), mem::take(&mut self.layer_ends));
        let lsns = ends.iter().map(|end| layers[end - 1].lsn(&inputs.rows));
        let lsns = lsns.collect();
        let own_tso = |end: &usize| {
            let staged = layers[end - 1];
            Some(staged.of(&inputs.rows).own_tso(staged.row)?.0)
        };
        let tsos: Option<Vec<_>> = ends.iter().map(own_tso).collect();
        let columns = if layers.len() == ends.len() {
            RowGather::new(&inputs.rows, layers).columns(schema)?
        } else {
            let columns = schema.columns.iter().map(|column| {
                let starts = [0].iter().chain(&ends);
                let rows = starts.zip(&ends).map(|(start, end)| &layers[*start..*end]);
                let picks = rows.map(|layers| inputs.layer_with(layers, column.id));
                RowGather::new(&inputs.rows, picks).column(column)
            });
            columns.collect::<Result<_>>()?
        };
        let segment = (self.store)(stored_batch(schema, columns, tsos.clone(), Some(lsns))?)?;
        let draft = mem::replace(&mut self.copied, SegmentDraft::new(self.full_budget));
        self.flush(&segment, draft, tsos.as_deref())
    }

    /// The commits that some rows of a segment belong to. For a group, `tsos` has each row's TSO.
    fn span_of(&self, rows: &DenseRows, tsos: Option<&[i64]>) -> CommitSpan {
        let own = tsos.and_then(|tsos| {
            let each = rows
                .to_bitmap()
                .into_iter()
                .map(|row| CommitSpan::only(Tso(tsos[row as usize])));
            each.reduce(CommitSpan::union)
        });
        own.unwrap_or(CommitSpan::only(self.commit.tso))
    }

    fn flush(
        &mut self,
        segment: &Segment,
        draft: SegmentDraft,
        tsos: Option<&[i64]>,
    ) -> Result<()> {
        if !draft.kept.is_empty() {
            let span = self.span_of(&draft.kept, tsos);
            let mut deleted = RoaringBitmap::new();
            deleted.insert_range(0..segment.row_count());
            deleted -= draft.kept.to_bitmap();
            // Later deletes are scattered, and Roaring's run containers are slow to take those.
            deleted.remove_run_compression();
            self.parts.push(DataPart {
                tombstones: draft.tombstones.into(),
                deleted: deleted.into(),
                ..DataPart::new(segment.clone(), span)
            });
        }
        self.flush_records(segment, draft.ops, draft.before, tsos)
    }

    fn flush_records(
        &mut self,
        rows: &Segment,
        ops: BinlogRunBuilder,
        old_rows: Vec<RowRef>,
        tsos: Option<&[i64]>,
    ) -> Result<()> {
        if ops.is_empty() {
            return Ok(());
        }
        let schema = self.commit.schema;
        let mut before = None;
        if !old_rows.is_empty() {
            let columns = RowGather::new(&self.inputs.rows, old_rows).columns(schema)?;
            before = Some((self.store)(stored_batch(schema, columns, None, None)?)?);
        }
        let span = self.span_of(ops.recorded(), tsos);
        self.records.push(ops.into_run(rows.clone(), span, before));
        Ok(())
    }
}
