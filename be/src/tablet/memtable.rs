//! Merging the segments that small commits leave in memory.
//!
//! All of a tablet's segments in memory have its present columns, so a merge only copies rows.

use std::collections::BTreeMap;

use freshet_common::backend::Window;
use freshet_common::schema::TableSchema;
use freshet_common::{Result, Tso};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{Ops, Part, RecordReader, RecordRun, Span};
use crate::segment::{Gather, RowRef, Segment, merge_by_key, stored_batch};

/// A segment is merged once the newer ones hold this many times its rows. Both the number of
/// segments and the times that a row is copied are then logarithmic.
const TIER_RATIO: usize = 3;

/// Parts and record runs, which gather in memory alike.
pub trait Mergeable: Sized {
    fn is_in_memory(&self) -> bool;

    fn row_count(&self) -> usize;

    /// Merges items in memory, given oldest first. `None` if nothing is left of them.
    fn merge(items: &[Self], schema: &TableSchema) -> Result<Option<Self>>;
}

/// Merges the newest items in memory if they have caught up with an older one.
pub fn merge_tier<T: Mergeable>(items: &mut Vec<T>, schema: &TableSchema) -> Result<()> {
    let (mut start, mut newer_rows) = (None, 0);
    for (position, item) in items.iter().enumerate().rev() {
        if item.is_in_memory() {
            if newer_rows >= TIER_RATIO * item.row_count() {
                start = Some(position);
            }
            newer_rows += item.row_count();
        }
    }
    start.map_or(Ok(()), |start| merge_from(items, start, schema))
}

/// Merges all the items in memory from `start` on.
pub fn merge_from<T: Mergeable>(
    items: &mut Vec<T>,
    start: usize,
    schema: &TableSchema,
) -> Result<()> {
    let inputs = items.extract_if(start.., |item| item.is_in_memory());
    let inputs: Vec<_> = inputs.collect();
    if !inputs.is_empty() {
        items.extend(T::merge(&inputs, schema)?);
    }
    Ok(())
}

fn span_of(spans: impl Iterator<Item = Span>) -> Span {
    spans.reduce(Span::union).expect("a merge has inputs")
}

impl Mergeable for Part {
    fn is_in_memory(&self) -> bool {
        !self.segment.is_file()
    }

    fn row_count(&self) -> usize {
        self.segment.row_count() as usize
    }

    /// Leaves out the rows that no kept version sees.
    fn merge(parts: &[Self], schema: &TableSchema) -> Result<Option<Self>> {
        let sources: Vec<_> = parts.iter().map(|part| part.segment.rows()).try_collect()?;
        let keys = sources.iter().map(|rows| rows.keys(schema.keys()));
        let keys: Vec<_> = keys.try_collect()?;
        let runs = parts.iter().enumerate().map(|(source, part)| {
            let gone = part.dead_at(Tso::ZERO);
            let rows = (0..part.segment.row_count()).filter(move |row| !gone.contains(*row));
            rows.map(move |row| RowRef::new(source, row))
        });
        let order: Vec<_> = merge_by_key(&keys, runs).collect();
        if order.is_empty() {
            return Ok(None);
        }

        let mut moved: Vec<_> = parts.iter().map(|p| vec![None; p.row_count()]).collect();
        for (new_row, old) in (0u32..).zip(&order) {
            moved[old.source as usize][old.row as usize] = Some(new_row);
        }
        let (mut tombstones, mut dead) = (RoaringBitmap::new(), RoaringBitmap::new());
        let mut kills = BTreeMap::<Tso, RoaringBitmap>::new();
        for (part, moved) in parts.iter().zip(&moved) {
            let new_row = |row: u32| moved[row as usize];
            tombstones.extend(part.tombstones.iter().filter_map(new_row));
            dead.extend(part.dead.iter().filter_map(new_row));
            for (tso, rows) in &part.kills {
                let killed = kills.entry(*tso).or_default();
                killed.extend(rows.iter().filter_map(new_row));
            }
        }

        let tso = |at: &RowRef| {
            let rows = at.of(&sources);
            at.of(parts).span.tso_of(rows, at.row).0
        };
        let tsos = order.iter().map(tso).collect();
        let lsns = order.iter().map(|at| at.lsn(&sources)).collect();
        let columns = Gather::new(&sources, order).columns(schema)?;
        let kills = kills.into_iter().map(|(tso, rows)| (tso, rows.into()));
        Ok(Some(Self {
            segment: Segment::in_memory(stored_batch(schema, columns, Some(tsos), Some(lsns))?),
            span: span_of(parts.iter().map(|part| part.span)),
            tombstones: tombstones.into(),
            dead: dead.into(),
            kills: kills.collect(),
        }))
    }
}

impl Mergeable for RecordRun {
    fn is_in_memory(&self) -> bool {
        !self.segments().any(Segment::is_file)
    }

    fn row_count(&self) -> usize {
        self.recorded.len() as usize
    }

    fn merge(runs: &[Self], schema: &TableSchema) -> Result<Option<Self>> {
        let reader = RecordReader::new(runs, Window::ALL)?;
        let (sources, keys) = (reader.sources.clone(), reader.keys(schema)?);
        let records: Vec<_> = reader.by_key(keys).collect();
        let mut ops = Ops::default();
        for (row, record) in (0..).zip(&records) {
            ops.insert(row, record.op);
        }
        let tsos = records.iter().map(|record| record.tso.0).collect();
        let lsns = records.iter().map(|r| r.at.lsn(&sources)).collect();
        let columns = Gather::new(&sources, records.iter().map(|r| r.at)).columns(schema)?;
        let rows = Segment::in_memory(stored_batch(schema, columns, Some(tsos), Some(lsns))?);

        let mut before = None;
        if runs.iter().any(|run| run.before.is_some()) {
            let old_rows = Gather::new(&sources, records.iter().filter_map(|r| r.before));
            let batch = stored_batch(schema, old_rows.columns(schema)?, None, None)?;
            before = Some(Segment::in_memory(batch));
        }
        let span = span_of(runs.iter().map(|run| run.span));
        Ok(Some(ops.into_run(rows, span, before)))
    }
}
