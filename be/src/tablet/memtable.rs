//! The memtable: the small segments that recent commits have left in memory. They are merged as
//! they pile up, so that reads and key lookups have few segments to search.
//!
//! An ALTER spills the memtable first. So all its segments have the tablet's present columns, and a
//! merge only copies rows.

use arrow::array::RecordBatch;
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result, Tso, TsoRange};

use super::{BinlogRun, DataPart, SegmentRewriter};
use crate::segment::Segment;

/// A segment is merged once the newer ones together hold this many times its rows. That keeps both
/// the number of segments and the number of times that a row is copied logarithmic.
const TIER_RATIO: usize = 3;

/// A data part or a binlog run. Both pile up in memory and are merged by the same rule.
pub trait MemtableItem: Sized {
    fn is_in_memory(&self) -> bool;

    fn row_count(&self) -> usize;
    fn heap_bytes(&self) -> usize;

    /// Merges items that are in memory, given oldest first.
    fn merge(items: &[Self], rewriter: &mut SegmentRewriter) -> Result<Vec<Self>>;
}

/// Merges the newest items in memory with an older one, if they outweigh it by [`TIER_RATIO`]. It
/// copies no more than `bytes_max`.
pub fn merge_tier<T: MemtableItem>(
    items: &mut Vec<T>,
    schema: &TableSchema,
    bytes_max: usize,
) -> Result<()> {
    let (mut start, mut newer_rows, mut bytes) = (None, 0, 0);
    for (position, item) in items.iter().enumerate().rev() {
        if item.is_in_memory() {
            bytes += item.heap_bytes();
            if bytes > bytes_max {
                break;
            }
            if newer_rows >= TIER_RATIO * item.row_count() {
                start = Some(position);
            }
            newer_rows += item.row_count();
        }
    }
    start.map_or(Ok(()), |start| merge_from(items, start, schema))
}

/// Merges all the items in memory from `start` on.
pub fn merge_from<T: MemtableItem>(
    items: &mut Vec<T>,
    start: usize,
    schema: &TableSchema,
) -> Result<()> {
    let inputs = items.extract_if(start.., |item| item.is_in_memory());
    let inputs: Vec<_> = inputs.collect();
    if !inputs.is_empty() {
        let mut rewriter = SegmentRewriter {
            schema,
            segment_bytes: usize::MAX,
            store: &mut |batch: RecordBatch, _: &[ColumnId]| Ok(Segment::in_memory(batch)),
        };
        items.extend(T::merge(&inputs, &mut rewriter)?);
    }
    Ok(())
}

impl MemtableItem for DataPart {
    fn is_in_memory(&self) -> bool {
        !self.segment.is_file()
    }

    fn row_count(&self) -> usize {
        self.segment.row_count() as usize
    }

    fn heap_bytes(&self) -> usize {
        self.segment.heap_bytes()
    }

    fn merge(parts: &[Self], rewriter: &mut SegmentRewriter) -> Result<Vec<Self>> {
        let copies = rewriter.parts(parts, Tso::ZERO)?;
        Ok(copies.into_parts(parts.iter().map(Some)))
    }
}

impl MemtableItem for BinlogRun {
    fn is_in_memory(&self) -> bool {
        !self.segments().any(Segment::is_file)
    }

    fn row_count(&self) -> usize {
        self.recorded.len() as usize
    }

    fn heap_bytes(&self) -> usize {
        self.segments().map(Segment::heap_bytes).sum()
    }

    fn merge(runs: &[Self], rewriter: &mut SegmentRewriter) -> Result<Vec<Self>> {
        rewriter.records(runs, TsoRange::ALL)
    }
}
