//! Computes the net change of each key over a TSO range, for `min_delta` and for reads of the past.
//! Only a key's first and last records in the range matter.

use std::iter;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::kernels::cmp::not_distinct;
use freshet_api::backend::{ChangeOp, RecordOp};
use freshet_types::Result;
use freshet_types::schema::TableSchema;

use super::changes::{self, ChangeRow};
use super::{BATCH_ROWS, ValidatedScan};
use crate::segment::{RowGather, RowRef, SegmentRows};
use crate::tablet::{BinlogReader, BinlogRecord};

#[derive(Clone, Copy)]
pub enum NetOutput {
    /// The row that each changed key had at the start of the range.
    RowAtStart,
    /// Each key's net change: an append, a delete, an update, or nothing if it ends as it started.
    NetChange,
}

/// The first and the last record of one key. They may be the same record.
struct KeyHistory {
    first: BinlogRecord,
    last: BinlogRecord,
}

impl KeyHistory {
    fn start(&self) -> Option<RowRef> {
        self.first.before
    }

    fn end(&self) -> Option<RowRef> {
        (self.last.op != RecordOp::Delete).then_some(self.last.at)
    }
}

/// Returns the output in key order. The records must have before-images.
pub fn batches(
    request: Arc<ValidatedScan>,
    reader: BinlogReader,
    output: NetOutput,
) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
    let (sources, keys) = (reader.sources.clone(), reader.keys(&request.scan.schema)?);
    let mut records = reader.by_key(Arc::clone(&keys)).peekable();
    Ok(iter::from_fn(move || {
        records.peek()?;
        let (mut histories, mut budget, mut rows) = (Vec::new(), request.budget(), 0);
        while rows < BATCH_ROWS
            && !budget.is_spent()
            && let Some(first) = records.next()
        {
            let mut last = first;
            while let Some(later) = records.next_if(|r| r.at.compare(first.at, &keys).is_eq()) {
                last = later;
            }
            for row in iter::once(last.at).chain(first.before) {
                budget.spend(row, &sources);
                rows += 1;
            }
            histories.push(KeyHistory { first, last });
        }
        let changes = match output {
            NetOutput::RowAtStart => Ok(starts(&histories)),
            NetOutput::NetChange => differences(&histories, &request.scan.schema, &sources),
        };
        Some(changes.and_then(|changes| changes::batch(&request, &sources, &changes)))
    }))
}

fn starts(histories: &[KeyHistory]) -> Vec<ChangeRow> {
    let existing = histories.iter().filter(|key| key.start().is_some());
    let change = |key: &KeyHistory| ChangeRow::new(key.first, ChangeOp::UpdateBefore);
    existing.map(change).collect()
}

fn differences(
    histories: &[KeyHistory],
    schema: &TableSchema,
    sources: &[Arc<SegmentRows>],
) -> Result<Vec<ChangeRow>> {
    let mut unchanged = unchanged(histories, schema, sources)?
        .into_iter()
        .peekable();
    let mut changes = Vec::with_capacity(2 * histories.len());
    for (position, key) in histories.iter().enumerate() {
        match (key.start(), key.end()) {
            (None, None) => {}
            (None, Some(_)) => changes.push(ChangeRow::new(key.last, ChangeOp::Append)),
            (before @ Some(_), None) => {
                changes.push(ChangeRow::new(
                    BinlogRecord { before, ..key.last },
                    ChangeOp::Delete,
                ));
            }
            (Some(_), Some(_)) if unchanged.next_if_eq(&position).is_some() => {}
            (Some(_), Some(_)) => changes.extend([
                ChangeRow::new(key.first, ChangeOp::UpdateBefore),
                ChangeRow::new(key.last, ChangeOp::UpdateAfter),
            ]),
        }
    }
    Ok(changes)
}

/// Returns the positions of the keys that end as they started. Each column is read only for the
/// keys that were equal in all the columns before it.
fn unchanged(
    histories: &[KeyHistory],
    schema: &TableSchema,
    sources: &[Arc<SegmentRows>],
) -> Result<Vec<usize>> {
    let is_live_at_both =
        |key: &usize| histories[*key].start().and(histories[*key].end()).is_some();
    let mut equal: Vec<_> = (0..histories.len()).filter(is_live_at_both).collect();
    for column in schema.values().iter().filter(|column| !column.hidden) {
        if equal.is_empty() {
            break;
        }
        let values = |row: fn(&KeyHistory) -> Option<RowRef>| {
            RowGather::new(sources, equal.iter().map(|key| row(&histories[*key]))).column(column)
        };
        let same = not_distinct(&values(KeyHistory::start)?, &values(KeyHistory::end)?)?;
        equal = same.values().set_indices().map(|at| equal[at]).collect();
    }
    Ok(equal)
}
