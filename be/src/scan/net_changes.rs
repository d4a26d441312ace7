//! Folding a window's records by key. Only each key's first and last record matter.

use std::iter;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::kernels::cmp::not_distinct;
use freshet_api::backend::{ChangeOp, RecordOp};
use freshet_types::Result;
use freshet_types::schema::TableSchema;

use super::changes::{self, Change};
use super::{BATCH_ROWS, Request};
use crate::segment::{Gather, RowRef, Rows};
use crate::tablet::{Record, RecordReader};

#[derive(Clone, Copy)]
pub enum Fold {
    /// The row that each changed key had when the window opened.
    Start,
    /// Each key's net change.
    Difference,
}

struct History {
    first: Record,
    last: Record,
}

impl History {
    fn start(&self) -> Option<RowRef> {
        self.first.before
    }

    fn end(&self) -> Option<RowRef> {
        (self.last.op != RecordOp::Delete).then_some(self.last.at)
    }
}

/// The records must have before-images.
pub fn batches(
    request: Arc<Request>,
    reader: RecordReader,
    fold: Fold,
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
            histories.push(History { first, last });
        }
        let changes = match fold {
            Fold::Start => Ok(starts(&histories)),
            Fold::Difference => differences(&histories, &request.scan.schema, &sources),
        };
        Some(changes.and_then(|changes| changes::batch(&request, &sources, &changes)))
    }))
}

fn starts(histories: &[History]) -> Vec<Change> {
    let existing = histories.iter().filter(|key| key.start().is_some());
    let change = |key: &History| Change::new(key.first, ChangeOp::UpdateBefore);
    existing.map(change).collect()
}

fn differences(
    histories: &[History],
    schema: &TableSchema,
    sources: &[Arc<Rows>],
) -> Result<Vec<Change>> {
    let mut unchanged = unchanged(histories, schema, sources)?
        .into_iter()
        .peekable();
    let mut changes = Vec::with_capacity(2 * histories.len());
    for (position, key) in histories.iter().enumerate() {
        match (key.start(), key.end()) {
            (None, None) => {}
            (None, Some(_)) => changes.push(Change::new(key.last, ChangeOp::Append)),
            (before @ Some(_), None) => {
                changes.push(Change::new(Record { before, ..key.last }, ChangeOp::Delete));
            }
            (Some(_), Some(_)) if unchanged.next_if_eq(&position).is_some() => {}
            (Some(_), Some(_)) => changes.extend([
                Change::new(key.first, ChangeOp::UpdateBefore),
                Change::new(key.last, ChangeOp::UpdateAfter),
            ]),
        }
    }
    Ok(changes)
}

/// The positions of the keys that end as they started. Each column is read only for the keys that
/// the columns before it could not tell apart.
fn unchanged(
    histories: &[History],
    schema: &TableSchema,
    sources: &[Arc<Rows>],
) -> Result<Vec<usize>> {
    let is_live_at_both =
        |key: &usize| histories[*key].start().and(histories[*key].end()).is_some();
    let mut equal: Vec<_> = (0..histories.len()).filter(is_live_at_both).collect();
    for column in schema.values().iter().filter(|column| !column.hidden) {
        if equal.is_empty() {
            break;
        }
        let values = |row: fn(&History) -> Option<RowRef>| {
            Gather::new(sources, equal.iter().map(|key| row(&histories[*key]))).column(column)
        };
        let same = not_distinct(&values(History::start)?, &values(History::end)?)?;
        equal = same.values().set_indices().map(|at| equal[at]).collect();
    }
    Ok(equal)
}
