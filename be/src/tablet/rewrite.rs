//! Copies data parts or binlog runs into fewer segments, for compaction, the memtable and backups.
//!
//! The inputs are merged by key as they are read, so memory holds only one new segment at a time.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use freshet_api::backend::RecordOp;
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result, Tso, TsoRange};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{BinlogReader, BinlogRun, BinlogRunBuilder, CommitSpan, DataPart, RowBitmap};
use crate::segment::{BatchBudget, RowGather, RowRef, Segment, stored_batch};

/// A row counts as at least this large, because the reference that picks it takes memory too.
pub const ROW_BYTES_MIN: usize = 64;
const LEFT_OUT: u32 = u32::MAX;

/// Stores a batch as a segment. It is told which columns must stay searchable without
/// decompression.
type StoreRewritten<'a> = &'a mut dyn FnMut(RecordBatch, &[ColumnId]) -> Result<Segment>;

pub struct SegmentRewriter<'a> {
    pub schema: &'a TableSchema,
    /// A new segment is ended once it is this large.
    pub segment_bytes: usize,
    pub store: StoreRewritten<'a>,
}

/// New parts whose delete bitmaps have yet to be filled in by [`Self::into_parts`].
pub struct RewrittenParts {
    /// Each new part, with the position of its first row among all the new rows.
    parts: Vec<(u32, DataPart)>,
    /// For each input: the rows that no version could see any more, and the new position of each
    /// row.
    moves: Vec<(RowBitmap, Vec<u32>)>,
}

impl SegmentRewriter<'_> {
    /// Rewrites parts. It leaves out the rows that no readable version sees, and the tombstones
    /// that were written at or before `expired`.
    pub fn parts(&mut self, inputs: &[DataPart], expired: Tso) -> Result<RewrittenParts> {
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
        let obsolete: Vec<_> = inputs
            .iter()
            .map(|part| part.deleted_at(Tso::ZERO))
            .collect();
        let runs = inputs.iter().enumerate().map(|(source, part)| {
            let mut obsolete = obsolete[source].iter().peekable();
            let rows = 0..part.segment.row_count();
            let rows = rows.filter(move |row| obsolete.next_if_eq(row).is_none());
            let rows = rows.map(move |row| RowRef::new(source, row));
            // Boxed, so that the heap moves pointers and not whole iterators.
            Box::new(rows.filter(move |at| !part.tombstones.contains(at.row) || tso(*at) > expired))
        });
        let by_key = runs.kmerge_by(|left: &RowRef, right: &RowRef| {
            let by_age = || stamp(*left).cmp(&stamp(*right));
            left.compare(*right, &keys).then_with(by_age).is_lt()
        });

        let nowhere = |part: &DataPart| vec![LEFT_OUT; part.segment.row_count() as usize];
        let mut places: Vec<_> = inputs.iter().map(nowhere).collect();
        let searched = schema.keys().iter().map(|key| key.id);
        let searched: Vec<_> = searched.chain(schema.sequence).collect();
        let (mut by_key, mut parts, mut start) = (by_key, Vec::new(), 0);
        while let Some(order) = self.fill(&mut by_key, |at, budget| budget.spend(*at, &sources)) {
            for (place, old) in (start..).zip(&order) {
                places[old.source as usize][old.row as usize] = place;
            }
            let stamps = order.iter().map(|at| stamp(*at)).unzip();
            let values = RowGather::new(&sources, order.iter().copied());
            let (segment, span) = self.segment(&values, stamps, &searched)?;
            let mut part = DataPart::new(segment, span);
            part.compute_key_range(schema)?;
            parts.push((start, part));
            start += order.len() as u32;
        }
        let moves = obsolete.iter().cloned().zip(places).collect();
        Ok(RewrittenParts { parts, moves })
    }

    /// Rewrites binlog runs, leaving out the records that are outside `kept`.
    pub fn records(&mut self, inputs: &[BinlogRun], kept: TsoRange) -> Result<Vec<BinlogRun>> {
        let reader = BinlogReader::new(inputs, kept)?;
        let (sources, keys) = (reader.sources.clone(), reader.keys(self.schema)?);
        let searched: Vec<_> = self.schema.keys().iter().map(|key| key.id).collect();
        let (mut by_key, mut runs) = (reader.by_key(keys), Vec::new());
        while let Some(records) = self.fill(&mut by_key, |record, budget| {
            let rows = std::iter::once(record.at).chain(record.before);
            rows.for_each(|row| budget.spend(row, &sources));
        }) {
            let mut ops = BinlogRunBuilder::default();
            for (row, record) in (0..).zip(&records) {
                ops.insert(row, record.op);
            }
            let stamps = records.iter().map(|r| (r.tso, r.at.lsn(&sources))).unzip();
            let values = RowGather::new(&sources, records.iter().map(|record| record.at));
            let (rows, span) = self.segment(&values, stamps, &searched)?;
            let mut before = None;
            if records.iter().any(|record| record.before.is_some()) {
                // Before-images are found by position, so an update or delete that had none gets a
                // row of NULLs.
                let changes = records
                    .iter()
                    .filter(|record| record.op != RecordOp::Append);
                let old_rows =
                    RowGather::new(&sources, changes.clone().map(|record| record.before));
                let written = changes.map(|record| Some(record.removed_row_tso(&sources)?.0));
                let columns = old_rows.columns(self.schema)?;
                let batch = stored_batch(self.schema, columns, written.collect(), None)?;
                before = Some((self.store)(batch, &[])?);
            }
            runs.push(ops.into_run(rows, span, before));
        }
        Ok(runs)
    }

    /// Takes as many items as fit in the next segment. Returns `None` if none are left.
    fn fill<T>(
        &self,
        items: &mut impl Iterator<Item = T>,
        spend: impl Fn(&T, &mut BatchBudget),
    ) -> Option<Vec<T>> {
        let (mut taken, mut budget) = (
            Vec::new(),
            BatchBudget::new(self.schema, self.segment_bytes),
        );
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
        values: &RowGather,
        (tsos, lsns): (Vec<Tso>, Vec<i64>),
        searched: &[ColumnId],
    ) -> Result<(Segment, CommitSpan)> {
        let span = tsos
            .iter()
            .copied()
            .map(CommitSpan::only)
            .reduce(CommitSpan::union);
        let span = span.expect("a segment has rows");
        let tsos = (span.first < span.last).then(|| tsos.into_iter().map(|tso| tso.0).collect());
        let batch = stored_batch(self.schema, values.columns(self.schema)?, tsos, Some(lsns))?;
        Ok(((self.store)(batch, searched)?, span))
    }
}

impl RewrittenParts {
    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut DataPart> {
        self.parts.iter_mut().map(|(_, part)| part)
    }

    /// Carries the inputs' present deletes and tombstones over to the new rows. Commits may have
    /// added to them since the rows were copied. An input that the tablet no longer has is passed
    /// as `None`, and all its rows count as deleted in every version.
    pub fn into_parts<'a>(
        self,
        inputs: impl IntoIterator<Item = Option<&'a DataPart>>,
    ) -> Vec<DataPart> {
        let (starts, mut parts): (Vec<_>, Vec<_>) = self.parts.into_iter().unzip();
        let locate = |place: u32| {
            let part = starts.partition_point(|start| *start <= place) - 1;
            (part, place - starts[part])
        };
        let mut deletes = BTreeMap::<(usize, Tso), RoaringBitmap>::new();
        for (input, (obsolete, places)) in inputs.into_iter().zip(&self.moves) {
            let new_row = |row: u32| {
                let place = places[row as usize];
                (place != LEFT_OUT).then(|| locate(place))
            };
            let deleted = match input {
                Some(input) => &*input.deleted - &**obsolete,
                None => (0..places.len() as u32).collect(),
            };
            for (part, row) in deleted.iter().filter_map(new_row) {
                parts[part].deleted.edit().insert(row);
            }
            let Some(input) = input else { continue };
            for (part, row) in input.tombstones.iter().filter_map(new_row) {
                parts[part].tombstones.edit().insert(row);
            }
            for (tso, rows) in &input.recent_deletes {
                for (part, row) in rows.iter().filter_map(new_row) {
                    deletes.entry((part, *tso)).or_default().insert(row);
                }
            }
            for part in &mut parts {
                part.last_delete = part.last_delete.max(input.last_delete);
            }
        }
        for ((part, tso), rows) in deletes {
            parts[part].recent_deletes.push_back((tso, rows.into()));
        }
        parts.retain(|part| !part.is_obsolete());
        parts
    }
}
