//! Turns binlog records into batches of change rows, one record at a time.

use std::cell::LazyCell;
use std::iter;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int8Array, Int64Array, RecordBatch};
use freshet_api::backend::{ChangeOp, RecordOp, ScanColumn};
use freshet_types::schema::{BinlogRecording, KeyModel};
use freshet_types::{Result, Tso};

use super::{BATCH_ROWS, ValidatedScan};
use crate::segment::{RowGather, RowRef, SegmentRows};
use crate::tablet::{BinlogReader, BinlogRecord};

/// Which rows a scan makes of each record.
#[derive(Clone, Copy)]
pub enum RecordOutput {
    /// One row for every record, whose op is a [`RecordOp`].
    Raw,
    /// One row for an append, and none for an update or a delete.
    Append,
    /// Two rows for an update (before and after), and one for an append or a delete.
    Detail,
    /// One row for a delete, and none for an append or an update.
    Delete,
    /// One row for a delete in a Duplicate Key table, if the removed row was inserted at or before
    /// this TSO.
    RemovedRow(Tso),
}

/// One output row, as references to the stored rows that supply its columns.
pub struct ChangeRow {
    /// Supplies the key and the LSN.
    at: RowRef,
    tso: Tso,
    /// Supplies the other columns. It is `None` if they need a before-image that was not kept.
    values: Option<RowRef>,
    before: Option<RowRef>,
    op: i8,
}

impl ChangeRow {
    pub fn new(record: BinlogRecord, op: ChangeOp) -> Self {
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
    request: Arc<ValidatedScan>,
    reader: BinlogReader,
    output: RecordOutput,
) -> impl Iterator<Item = Result<RecordBatch>> {
    let sources = reader.sources.clone();
    let schema = &request.scan.schema;
    // A table that shows no before-images may still keep some, so that a stream can repeat its
    // initial rows. Those stay hidden.
    let hides_before =
        schema.model == KeyModel::Unique && schema.recording == BinlogRecording::Records;
    let records = reader.unordered().map(move |record| BinlogRecord {
        before: record.before.filter(|_| !hides_before),
        ..record
    });
    let mut records = records.peekable();
    iter::from_fn(move || {
        records.peek()?;
        let (mut changes, mut budget) = (Vec::new(), request.budget());
        for record in records.by_ref().take(BATCH_ROWS) {
            expand(record, output, &sources, &mut changes);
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

fn expand(
    record: BinlogRecord,
    output: RecordOutput,
    sources: &[Arc<SegmentRows>],
    changes: &mut Vec<ChangeRow>,
) {
    let change = |op| ChangeRow::new(record, op);
    match (output, record.op) {
        (RecordOutput::Delete, RecordOp::Delete) => changes.push(change(ChangeOp::Delete)),
        (RecordOutput::RemovedRow(through), RecordOp::Delete)
            if record.removed_row_tso(sources) <= Some(through) =>
        {
            changes.push(change(ChangeOp::Delete));
        }
        (RecordOutput::Delete | RecordOutput::RemovedRow(_), _) => {}
        (_, RecordOp::Append) => changes.push(change(ChangeOp::Append)),
        (RecordOutput::Append, _) => {}
        (RecordOutput::Detail, RecordOp::Update) => {
            changes.extend([ChangeOp::UpdateBefore, ChangeOp::UpdateAfter].map(change));
        }
        (RecordOutput::Detail, RecordOp::Delete) => changes.push(change(ChangeOp::Delete)),
        (RecordOutput::Raw, op) => {
            let like = match op {
                RecordOp::Delete => ChangeOp::Delete,
                _ => ChangeOp::UpdateAfter,
            };
            let op = op as i8;
            changes.push(ChangeRow { op, ..change(like) });
        }
    }
}

pub fn batch(
    request: &ValidatedScan,
    sources: &[Arc<SegmentRows>],
    changes: &[ChangeRow],
) -> Result<RecordBatch> {
    let keys = LazyCell::new(|| RowGather::new(sources, changes.iter().map(|row| row.at)));
    let values = LazyCell::new(|| RowGather::new(sources, changes.iter().map(|row| row.values)));
    let before = LazyCell::new(|| RowGather::new(sources, changes.iter().map(|row| row.before)));
    let numbers = |number: &dyn Fn(&ChangeRow) -> i64| -> ArrayRef {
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
