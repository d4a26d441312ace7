//! Building a commit's parts and record runs.
//!
//! A whole row in a staged file stays where it is: the file becomes a part, and the binlog's
//! after-images, under masks. Every other row is copied, as are all before-images and the rows
//! of a commit that has many small runs.

use std::mem;

use freshet_api::backend::RecordOp;
use freshet_types::Result;
use freshet_types::schema::Recording;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{Commit, Inputs, Keep};
use crate::segment::{Budget, Gather, RowRef, Segment, stored_batch};
use crate::tablet::{Ops, Part, RecordRun, Span};

/// What a commit leaves of one key, or of one row of a Duplicate Key table.
pub struct Outcome<'a> {
    /// A whole row, then partial updates of it. The last is the staged row that gives the LSN.
    pub layers: &'a [RowRef],
    pub status: Status,
    pub op: Option<RecordOp>,
    /// The live row that was replaced.
    pub before: Option<RowRef>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Absent,
    Tombstone,
    Live,
}

/// Takes outcomes in key order.
pub struct Output<'a> {
    commit: &'a Commit<'a>,
    inputs: &'a Inputs<'a>,
    keep: Keep<'a>,
    full_budget: Budget,
    /// By staged run. Only those that are kept use theirs.
    shared: Vec<Draft>,
    /// The before-images that those have yet to copy.
    pending_before: usize,
    copied: Draft,
    /// The layers of all the rows to copy, and where each row's end.
    layers: Vec<RowRef>,
    layer_ends: Vec<usize>,
    parts: Vec<Part>,
    records: Vec<RecordRun>,
}

/// What has been decided about one segment's rows.
struct Draft {
    kept: RoaringBitmap,
    tombstones: RoaringBitmap,
    ops: Ops,
    before: Vec<RowRef>,
    budget: Budget,
}

impl Draft {
    fn new(budget: Budget) -> Self {
        Self {
            kept: RoaringBitmap::new(),
            tombstones: RoaringBitmap::new(),
            ops: Ops::default(),
            before: Vec::new(),
            budget,
        }
    }

    fn note(&mut self, row: u32, outcome: &Outcome, inputs: &Inputs) {
        if outcome.status != Status::Absent {
            self.kept.insert(row);
        }
        if outcome.status == Status::Tombstone {
            self.tombstones.insert(row);
        }
        if let Some(op) = outcome.op {
            self.ops.insert(row, op);
        }
        if let Some(before) = outcome.before {
            self.before.push(before);
            self.budget.spend(before, &inputs.rows);
        }
    }
}

impl<'a> Output<'a> {
    pub fn new(commit: &'a Commit, inputs: &'a Inputs, keep: Keep<'a>) -> Self {
        let budget = Budget::new(commit.schema, commit.segment_bytes);
        Self {
            commit,
            inputs,
            keep,
            full_budget: budget,
            shared: inputs.runs.iter().map(|_| Draft::new(budget)).collect(),
            pending_before: 0,
            copied: Draft::new(budget),
            layers: Vec::new(),
            layer_ends: Vec::new(),
            parts: Vec::new(),
            records: Vec::new(),
        }
    }

    pub fn push(&mut self, outcome: &Outcome) -> Result<()> {
        let (inputs, recording) = (self.inputs, self.commit.recording);
        let keeps_before = recording == Recording::RecordsAndBeforeImages;
        let outcome = Outcome {
            op: outcome.op.filter(|_| recording != Recording::Off),
            before: outcome.before.filter(|_| keeps_before),
            ..*outcome
        };
        if outcome.status == Status::Absent && outcome.op.is_none() {
            return Ok(());
        }
        if let [whole] = *outcome.layers
            && let Some(run) = inputs.run_index(whole)
            && inputs.runs[run].is_kept
        {
            let draft = &mut self.shared[run];
            draft.note(whole.row, &outcome, inputs);
            self.pending_before += usize::from(outcome.before.is_some());
            if draft.budget.is_spent() {
                self.cut_shared(run)?;
            } else if self.pending_before * size_of::<RowRef>() > self.commit.segment_bytes {
                let longest = self.shared.iter().position_max_by_key(|it| it.before.len());
                self.cut_shared(longest.expect("there is a run"))?;
            }
            return Ok(());
        }
        let row = self.layer_ends.len() as u32;
        self.copied.note(row, &outcome, inputs);
        for layer in outcome.layers {
            self.copied.budget.spend(*layer, &inputs.rows);
        }
        self.layers.extend(outcome.layers);
        self.layer_ends.push(self.layers.len());
        if self.copied.budget.is_spent() {
            self.cut_copied()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Vec<Part>, Vec<RecordRun>)> {
        self.cut_copied()?;
        for (run, draft) in self.inputs.runs.iter().zip(mem::take(&mut self.shared)) {
            self.cut(run.segment, draft)?;
        }
        Ok((self.parts, self.records))
    }

    /// Makes records of what has been decided so far about a run that is kept.
    fn cut_shared(&mut self, run: usize) -> Result<()> {
        let draft = &mut self.shared[run];
        draft.budget = self.full_budget;
        let (ops, before) = (mem::take(&mut draft.ops), mem::take(&mut draft.before));
        self.pending_before -= before.len();
        self.cut_records(self.inputs.runs[run].segment, ops, before)
    }

    fn cut_copied(&mut self) -> Result<()> {
        if self.layer_ends.is_empty() {
            return Ok(());
        }
        let (inputs, schema) = (self.inputs, self.commit.schema);
        let (layers, ends) = (mem::take(&mut self.layers), mem::take(&mut self.layer_ends));
        let lsns = ends.iter().map(|end| layers[end - 1].lsn(&inputs.rows));
        let lsns = lsns.collect();
        let columns = if layers.len() == ends.len() {
            Gather::new(&inputs.rows, layers).columns(schema)?
        } else {
            let columns = schema.columns.iter().map(|column| {
                let starts = [0].iter().chain(&ends);
                let rows = starts.zip(&ends).map(|(start, end)| &layers[*start..*end]);
                let picks = rows.map(|layers| inputs.layer_with(layers, column.id));
                Gather::new(&inputs.rows, picks).column(column)
            });
            columns.collect::<Result<_>>()?
        };
        let segment = (self.keep)(stored_batch(schema, columns, None, Some(lsns))?)?;
        let draft = mem::replace(&mut self.copied, Draft::new(self.full_budget));
        self.cut(&segment, draft)
    }

    fn cut(&mut self, segment: &Segment, draft: Draft) -> Result<()> {
        if !draft.kept.is_empty() {
            let mut dead = RoaringBitmap::new();
            dead.insert_range(0..segment.row_count());
            dead -= draft.kept;
            // Later kills are scattered, which run containers take slowly.
            dead.remove_run_compression();
            self.parts.push(Part {
                tombstones: draft.tombstones.into(),
                dead: dead.into(),
                ..Part::new(segment.clone(), Span::only(self.commit.tso))
            });
        }
        self.cut_records(segment, draft.ops, draft.before)
    }

    fn cut_records(&mut self, rows: &Segment, ops: Ops, old_rows: Vec<RowRef>) -> Result<()> {
        if ops.is_empty() {
            return Ok(());
        }
        let schema = self.commit.schema;
        let mut before = None;
        if !old_rows.is_empty() {
            let columns = Gather::new(&self.inputs.rows, old_rows).columns(schema)?;
            before = Some((self.keep)(stored_batch(schema, columns, None, None)?)?);
        }
        let span = Span::only(self.commit.tso);
        self.records.push(ops.into_run(rows.clone(), span, before));
        Ok(())
    }
}
