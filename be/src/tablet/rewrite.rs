//! Copying parts, or runs of records, into fewer segments. Compaction and the memtable both do so.
//!
//! The inputs are merged by key as they are read, so memory holds one new segment at a time.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use freshet_api::backend::RecordOp;
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result, Tso, Window};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{Mask, Ops, Part, RecordReader, RecordRun, Span};
use crate::segment::{Budget, Gather, RowRef, Segment, stored_batch};

/// A row counts as at least this large, since choosing it takes memory too.
pub const ROW_BYTES_MIN: usize = 64;
const LEFT_OUT: u32 = u32::MAX;

/// Makes a segment of a batch, given the columns in which it will be searched.
type Keep<'a> = &'a mut dyn FnMut(RecordBatch, &[ColumnId]) -> Result<Segment>;

pub struct Rewriter<'a> {
    pub schema: &'a TableSchema,
    /// A new segment is cut once it is this large.
    pub segment_bytes: usize,
    pub keep: Keep<'a>,
}

/// New parts that do not yet know which of their rows are dead.
pub struct Copies {
    /// Each with the place of its first row among all the new rows.
    parts: Vec<(u32, Part)>,
    /// By input: the rows that no version saw any more, and where each row went.
    moves: Vec<(Mask, Vec<u32>)>,
}

impl Rewriter<'_> {
    /// Leaves out the rows that no kept version sees, and the tombstones up to `expired`.
    pub fn parts(&mut self, inputs: &[Part], expired: Tso) -> Result<Copies> {
        let schema = self.schema;
        let sources: Vec<_> = inputs
            .iter()
            .map(|part| part.segment.rows())
            .try_collect()?;
        let keys = sources.iter().map(|rows| rows.keys(schema.keys()));
        let keys: Vec<_> = keys.try_collect()?;
        let tso = |at: RowRef| {
            let rows = at.of(&sources);
            at.of(inputs).span.tso_of(rows, at.row)
        };
        let stamp = |at: RowRef| (tso(at), at.lsn(&sources));
        let gone: Vec<_> = inputs.iter().map(|part| part.dead_at(Tso::ZERO)).collect();
        let runs = inputs.iter().enumerate().map(|(source, part)| {
            let mut gone = gone[source].iter().peekable();
            let rows = 0..part.segment.row_count();
            let rows = rows.filter(move |row| gone.next_if_eq(row).is_none());
            let rows = rows.map(move |row| RowRef::new(source, row));
            // Boxed, so that the heap moves pointers and not whole iterators.
            Box::new(rows.filter(move |at| !part.tombstones.contains(at.row) || tso(*at) > expired))
        });
        let by_key = runs.kmerge_by(|left: &RowRef, right: &RowRef| {
            let by_age = || stamp(*left).cmp(&stamp(*right));
            left.compare(*right, &keys).then_with(by_age).is_lt()
        });

        let nowhere = |part: &Part| vec![LEFT_OUT; part.segment.row_count() as usize];
        let mut places: Vec<_> = inputs.iter().map(nowhere).collect();
        let searched = schema.keys().iter().map(|key| key.id);
        let searched: Vec<_> = searched.chain(schema.sequence).collect();
        let (mut by_key, mut parts, mut start) = (by_key, Vec::new(), 0);
        while let Some(order) = self.fill(&mut by_key, |at, budget| budget.spend(*at, &sources)) {
            for (place, old) in (start..).zip(&order) {
                places[old.source as usize][old.row as usize] = place;
            }
            let stamps = order.iter().map(|at| stamp(*at)).unzip();
            let values = Gather::new(&sources, order.iter().copied());
            let (segment, span) = self.segment(&values, stamps, &searched)?;
            let mut part = Part::new(segment, span);
            part.note_extent(schema)?;
            parts.push((start, part));
            start += order.len() as u32;
        }
        let moves = gone.iter().cloned().zip(places).collect();
        Ok(Copies { parts, moves })
    }

    /// Leaves out the records that are outside the window.
    pub fn records(&mut self, inputs: &[RecordRun], kept: Window) -> Result<Vec<RecordRun>> {
        let reader = RecordReader::new(inputs, kept)?;
        let (sources, keys) = (reader.sources.clone(), reader.keys(self.schema)?);
        let searched: Vec<_> = self.schema.keys().iter().map(|key| key.id).collect();
        let (mut by_key, mut runs) = (reader.by_key(keys), Vec::new());
        while let Some(records) = self.fill(&mut by_key, |record, budget| {
            let rows = std::iter::once(record.at).chain(record.before);
            rows.for_each(|row| budget.spend(row, &sources));
        }) {
            let mut ops = Ops::default();
            for (row, record) in (0..).zip(&records) {
                ops.insert(row, record.op);
            }
            let stamps = records.iter().map(|r| (r.tso, r.at.lsn(&sources))).unzip();
            let values = Gather::new(&sources, records.iter().map(|record| record.at));
            let (rows, span) = self.segment(&values, stamps, &searched)?;
            let mut before = None;
            if records.iter().any(|record| record.before.is_some()) {
                // They go by position, so a record that had none gets a row of NULLs.
                let changes = records
                    .iter()
                    .filter(|record| record.op != RecordOp::Append);
                let old_rows = Gather::new(&sources, changes.clone().map(|record| record.before));
                let written = changes.map(|record| Some(record.removed_row_tso(&sources)?.0));
                let columns = old_rows.columns(self.schema)?;
                let batch = stored_batch(self.schema, columns, written.collect(), None)?;
                before = Some((self.keep)(batch, &[])?);
            }
            runs.push(ops.into_run(rows, span, before));
        }
        Ok(runs)
    }

    /// The items for the next segment, if any are left.
    fn fill<T>(
        &self,
        items: &mut impl Iterator<Item = T>,
        spend: impl Fn(&T, &mut Budget),
    ) -> Option<Vec<T>> {
        let (mut taken, mut budget) = (Vec::new(), Budget::new(self.schema, self.segment_bytes));
        for item in items.take(self.segment_bytes.div_ceil(ROW_BYTES_MIN)) {
            spend(&item, &mut budget);
            taken.push(item);
            if budget.is_spent() {
                break;
            }
        }
        (!taken.is_empty()).then_some(taken)
    }

    fn segment(
        &mut self,
        values: &Gather,
        (tsos, lsns): (Vec<Tso>, Vec<i64>),
        searched: &[ColumnId],
    ) -> Result<(Segment, Span)> {
        let span = tsos.iter().copied().map(Span::only).reduce(Span::union);
        let span = span.expect("a segment has rows");
        let tsos = (span.first < span.last).then(|| tsos.into_iter().map(|tso| tso.0).collect());
        let batch = stored_batch(self.schema, values.columns(self.schema)?, tsos, Some(lsns))?;
        Ok(((self.keep)(batch, searched)?, span))
    }
}

impl Copies {
    /// Marks the new rows as the inputs are marked now, which may be long after they were copied.
    /// An input that the tablet no longer has counts as wholly dead, in every version.
    pub fn into_parts<'a>(self, inputs: impl IntoIterator<Item = Option<&'a Part>>) -> Vec<Part> {
        let (starts, mut parts): (Vec<_>, Vec<_>) = self.parts.into_iter().unzip();
        let locate = |place: u32| {
            let part = starts.partition_point(|start| *start <= place) - 1;
            (part, place - starts[part])
        };
        let mut kills = BTreeMap::<(usize, Tso), RoaringBitmap>::new();
        for (input, (gone, places)) in inputs.into_iter().zip(&self.moves) {
            let new_row = |row: u32| {
                let place = places[row as usize];
                (place != LEFT_OUT).then(|| locate(place))
            };
            let dead = match input {
                Some(input) => &*input.dead - &**gone,
                None => (0..places.len() as u32).collect(),
            };
            for (part, row) in dead.iter().filter_map(new_row) {
                parts[part].dead.edit().insert(row);
            }
            let Some(input) = input else { continue };
            for (part, row) in input.tombstones.iter().filter_map(new_row) {
                parts[part].tombstones.edit().insert(row);
            }
            for (tso, rows) in &input.kills {
                for (part, row) in rows.iter().filter_map(new_row) {
                    kills.entry((part, *tso)).or_default().insert(row);
                }
            }
            for part in &mut parts {
                part.last_kill = part.last_kill.max(input.last_kill);
            }
        }
        for ((part, tso), rows) in kills {
            parts[part].kills.push_back((tso, rows.into()));
        }
        parts.retain(|part| !part.is_spent());
        parts
    }
}
