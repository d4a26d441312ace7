//! Merging the segments that small commits leave in memory.
//!
//! All of a tablet's segments in memory have its present columns, so a merge only copies rows.

use arrow::array::RecordBatch;
use freshet_types::schema::TableSchema;
use freshet_types::{ColumnId, Result, Tso, Window};

use super::{Part, RecordRun, Rewriter};
use crate::segment::Segment;

/// A segment is merged once the newer ones hold this many times its rows. Both the number of
/// segments and the times that a row is copied are then logarithmic.
const TIER_RATIO: usize = 3;

/// Parts and record runs, which gather in memory alike.
pub trait Mergeable: Sized {
    fn is_in_memory(&self) -> bool;

    fn row_count(&self) -> usize;

    /// Merges items in memory, given oldest first.
    fn merge(items: &[Self], rewriter: &mut Rewriter) -> Result<Vec<Self>>;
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
        let mut rewriter = Rewriter {
            schema,
            segment_bytes: usize::MAX,
            keep: &mut |batch: RecordBatch, _: &[ColumnId]| Ok(Segment::in_memory(batch)),
        };
        items.extend(T::merge(&inputs, &mut rewriter)?);
    }
    Ok(())
}

impl Mergeable for Part {
    fn is_in_memory(&self) -> bool {
        !self.segment.is_file()
    }

    fn row_count(&self) -> usize {
        self.segment.row_count() as usize
    }

    fn merge(parts: &[Self], rewriter: &mut Rewriter) -> Result<Vec<Self>> {
        let copies = rewriter.parts(parts, Tso::ZERO)?;
        Ok(copies.into_parts(parts.iter().map(Some)))
    }
}

impl Mergeable for RecordRun {
    fn is_in_memory(&self) -> bool {
        !self.segments().any(Segment::is_file)
    }

    fn row_count(&self) -> usize {
        self.recorded.len() as usize
    }

    fn merge(runs: &[Self], rewriter: &mut Rewriter) -> Result<Vec<Self>> {
        rewriter.records(runs, Window::ALL)
    }
}
