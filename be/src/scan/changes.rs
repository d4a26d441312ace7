//! Batches of rows made from binlog records.

use std::cell::LazyCell;
use std::iter;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int8Array, Int64Array, RecordBatch};
use freshet_api::backend::{ChangeOp, RecordOp, ScanColumn};
use freshet_types::schema::{KeyModel, Recording};
use freshet_types::{Result, Tso};

use super::{BATCH_ROWS, Request};
use crate::segment::{Gather, RowRef, Rows};
use crate::tablet::{Record, RecordReader};

/// Which rows each record gives.
#[derive(Clone, Copy)]
pub enum Shape {
    /// One, with a [`RecordOp`].
    Record,
    /// One for an append, and none for the others.
    Append,
    /// Two for an update, and one for the others.
    Detail,
    /// One for a delete, and none for the others.
    Delete,
    /// One for a Duplicate Key table's delete, if its row was written at or before this TSO.
    RemovedRow(Tso),
}

/// Where the columns of one output row are.
pub struct Change {
    /// The key and the LSN.
    at: RowRef,
    tso: Tso,
    /// The other columns. `None` where a before-image was not kept.
    values: Option<RowRef>,
    before: Option<RowRef>,
    op: i8,
}

impl Change {
    pub fn new(record: Record, op: ChangeOp) -> Self {
        let values = match op {
            ChangeOp::Append | ChangeOp::UpdateAfter => Some(record.at),
            ChangeOp::Delete | ChangeOp::UpdateBefore => record.before,
        };
        Self {
            at: record.at,
            tso: record.tso,
            values,
            before: record.before,
            op: op as i8,
        }
    }
}

pub fn batches(
    request: Arc<Request>,
    reader: RecordReader,
    shape: Shape,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let sources = reader.sources.clone();
    let schema = &request.scan.schema;
    // Those that were kept only to repeat initial rows are not shown.
    let hides_before = schema.model == KeyModel::Unique && schema.recording == Recording::Records;
    let records = reader.unordered().map(move |record| Record {
        before: record.before.filter(|_| !hides_before),
        ..record
    });
    let mut records = records.peekable();
    iter::from_fn(move || {
        records.peek()?;
        let (mut changes, mut budget) = (Vec::new(), request.budget());
        for record in records.by_ref().take(BATCH_ROWS) {
            expand(record, shape, &sources, &mut changes);
            for row in iter::once(record.at).chain(record.before) {
                budget.spend(row, &sources);
            }
            if budget.is_spent() || changes.len() >= BATCH_ROWS {
                break;
            }
        }
        Some(batch(&request, &sources, &changes))
    })
}

fn expand(record: Record, shape: Shape, sources: &[Arc<Rows>], changes: &mut Vec<Change>) {
    let change = |op| Change::new(record, op);
    match (shape, record.op) {
        (Shape::Delete, RecordOp::Delete) => changes.push(change(ChangeOp::Delete)),
        (Shape::RemovedRow(through), RecordOp::Delete)
            if record.removed_row_tso(sources) <= Some(through) =>
        {
            changes.push(change(ChangeOp::Delete));
        }
        (Shape::Delete | Shape::RemovedRow(_), _) => {}
        (_, RecordOp::Append) => changes.push(change(ChangeOp::Append)),
        (Shape::Append, _) => {}
        (Shape::Detail, RecordOp::Update) => {
            changes.extend([ChangeOp::UpdateBefore, ChangeOp::UpdateAfter].map(change));
        }
        (Shape::Detail, RecordOp::Delete) => changes.push(change(ChangeOp::Delete)),
        (Shape::Record, op) => {
            let like = match op {
                RecordOp::Delete => ChangeOp::Delete,
                _ => ChangeOp::UpdateAfter,
            };
            let op = op as i8;
            changes.push(Change { op, ..change(like) });
        }
    }
}

pub fn batch(request: &Request, sources: &[Arc<Rows>], changes: &[Change]) -> Result<RecordBatch> {
    let keys = LazyCell::new(|| Gather::new(sources, changes.iter().map(|row| row.at)));
    let values = LazyCell::new(|| Gather::new(sources, changes.iter().map(|row| row.values)));
    let before = LazyCell::new(|| Gather::new(sources, changes.iter().map(|row| row.before)));
    let numbers = |number: &dyn Fn(&Change) -> i64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(changes.iter().map(number)))
    };
    let is_key = |id| request.scan.schema.keys().iter().any(|key| key.id == id);
    request.batch(changes.len(), |column| match column {
        ScanColumn::Value(id) if is_key(id) => keys.column(request.column(id)),
        ScanColumn::Value(id) => values.column(request.column(id)),
        ScanColumn::Before(id) => before.column(request.column(id)),
        ScanColumn::Tso => Ok(numbers(&|row| row.tso.0)),
        ScanColumn::Lsn => Ok(numbers(&|row| row.at.lsn(sources))),
        ScanColumn::Op => {
            let ops = changes.iter().map(|row| row.op);
            Ok(Arc::new(Int8Array::from_iter_values(ops)))
        }
    })
}
