//! Matches up the sorted changes of a pairing group. The changes of one identity arrive together,
//! oldest first, and the [`Pairing`] decides which rows they become.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int8Array, Int64Array, RecordBatch, RecordBatchOptions,
};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{filter_record_batch, interleave};
use arrow::datatypes::{Int8Type, Int64Type, SchemaRef};
use arrow::row;
use arrow::row::{RowConverter, SortField};
use datafusion::error::Result;
use freshet_api::backend::{ChangeOp, RecordOp, ScanColumn};
use freshet_types::schema::KeyModel;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Pairing, PairingColumns};
use crate::stream::RowStream;

const BATCH_ROWS: usize = 8192;
/// The op code of an append, which is the same for binlog records and for changes.
const APPEND: i8 = ChangeOp::Append as i8;

pub struct ChangeMatcher {
    pairing: Pairing,
    model: KeyModel,
    layout: Arc<PairingColumns>,
    wanted: SchemaRef,
    identities: RowConverter,
    values: RowConverter,
    /// The changes seen so far that have the same identity as the latest row.
    open: Vec<PendingChange>,
}

/// A sorted batch, with its rows in a form that compares quickly.
struct SortedBatch {
    batch: RecordBatch,
    identities: row::Rows,
    values: row::Rows,
}

type SortedRow = (Arc<SortedBatch>, usize);

#[derive(Clone)]
struct PendingChange {
    row: SortedRow,
    /// The row that holds a record's before-image, if that is not `row`.
    before: Option<SortedRow>,
    op: i8,
    tso: i64,
    lsn: i64,
}

impl ChangeMatcher {
    pub fn new(
        pairing: Pairing,
        model: KeyModel,
        schema: &SchemaRef,
        layout: PairingColumns,
    ) -> Result<Self> {
        let converter = |positions: &[usize]| {
            let types = positions
                .iter()
                .map(|at| schema.field(*at).data_type().clone());
            RowConverter::new(types.map(SortField::new).collect())
        };
        Ok(Self {
            pairing,
            model,
            wanted: Arc::new(schema.project(&Vec::from_iter(0..layout.wanted))?),
            identities: converter(&layout.identity)?,
            values: converter(&layout.compared)?,
            layout: Arc::new(layout),
            open: Vec::new(),
        })
    }

    /// Returns a function that does what [`Self::run`] would to rows that have no partner.
    pub fn finisher(&self) -> impl Fn(RecordBatch) -> Result<RecordBatch> + use<> {
        let (pairing, op, wanted) = (
            self.pairing,
            self.layout.op,
            Vec::from_iter(0..self.layout.wanted),
        );
        move |mut batch| {
            if pairing == Pairing::Appends {
                let is_append = eq(batch.column(op), &Int8Array::new_scalar(APPEND))?;
                batch = filter_record_batch(&batch, &is_append)?;
            }
            Ok(batch.project(&wanted)?)
        }
    }

    pub fn run(mut self, sorted: RowStream) -> RowStream {
        let batches = sorted.map_ok(Some).chain(stream::iter([Ok(None)]));
        let outcomes = batches.map(move |batch| {
            let mut outcomes = Vec::new();
            match batch? {
                Some(batch) => self.take(batch, &mut outcomes)?,
                None => self.close(&mut outcomes),
            }
            let (layout, wanted) = (self.layout.clone(), self.wanted.clone());
            let chunks = stream::iter(outcomes).chunks(BATCH_ROWS);
            Result::<_>::Ok(chunks.map(move |changes| build(&changes, &layout, &wanted)))
        });
        outcomes.try_flatten().boxed()
    }

    fn take(&mut self, batch: RecordBatch, outcomes: &mut Vec<PendingChange>) -> Result<()> {
        let layout = self.layout.clone();
        let columns = |positions: &[usize]| {
            Vec::from_iter(positions.iter().map(|at| batch.column(*at).clone()))
        };
        let input = Arc::new(SortedBatch {
            identities: self
                .identities
                .convert_columns(&columns(&layout.identity))?,
            values: self.values.convert_columns(&columns(&layout.compared))?,
            batch,
        });
        let numbers = |at: usize| input.batch.column(at).as_primitive::<Int64Type>().values();
        let ops = input
            .batch
            .column(layout.op)
            .as_primitive::<Int8Type>()
            .values();
        let (tsos, lsns) = (numbers(layout.tso), layout.lsn.map(numbers));
        for row in 0..input.batch.num_rows() {
            let is_other = |first: &PendingChange| {
                first.row.0.identities.row(first.row.1) != input.identities.row(row)
            };
            if self.open.first().is_some_and(is_other) {
                self.close(outcomes);
            }
            let change = PendingChange {
                row: match (self.model, self.open.first()) {
                    // There can be very many equal rows. They all refer to the first, so that they
                    // do not keep their batches in memory.
                    (KeyModel::Duplicate, Some(first)) => first.row.clone(),
                    _ => (input.clone(), row),
                },
                before: None,
                op: ops[row],
                tso: tsos[row],
                lsn: lsns.map_or(0, |lsns| lsns[row]),
            };
            self.open.push(change);
        }
        Ok(())
    }

    fn close(&mut self, outcomes: &mut Vec<PendingChange>) {
        let is_append = |change: &PendingChange| change.op == APPEND;
        match (self.model, self.pairing, &self.open[..]) {
            (KeyModel::Duplicate, _, all) => {
                let appends = all.iter().filter(|change| is_append(change)).count();
                let deletes = all.len() - appends;
                let more = all
                    .iter()
                    .filter(|change| is_append(change) == (appends > deletes));
                outcomes.extend(more.skip(appends.min(deletes)).cloned());
            }
            (_, Pairing::Latest, [.., last]) if is_append(last) => outcomes.push(last.clone()),
            (_, pairing, [delete, append]) if is_append(append) => {
                pair(
                    pairing,
                    delete,
                    append,
                    self.layout.compared.is_empty(),
                    outcomes,
                );
            }
            (_, Pairing::Appends, all) => {
                outcomes.extend(all.iter().filter(|it| is_append(it)).cloned())
            }
            (.., all) => outcomes.extend_from_slice(all),
        }
        self.open.clear();
    }
}

fn pair(
    pairing: Pairing,
    delete: &PendingChange,
    append: &PendingChange,
    is_all_key: bool,
    outcomes: &mut Vec<PendingChange>,
) {
    let ((old, old_row), (new, new_row)) = (&delete.row, &append.row);
    match pairing {
        Pairing::Appends => {}
        Pairing::Net if is_all_key || old.values.row(*old_row) == new.values.row(*new_row) => {}
        Pairing::Records => outcomes.push(PendingChange {
            op: RecordOp::Update as i8,
            before: Some(delete.row.clone()),
            ..append.clone()
        }),
        Pairing::Net | Pairing::Detail | Pairing::Latest => outcomes.extend([
            PendingChange {
                op: ChangeOp::UpdateBefore as i8,
                // A delete and an append in one commit are one record, so they share an LSN.
                lsn: if delete.tso == append.tso {
                    append.lsn
                } else {
                    delete.lsn
                },
                ..delete.clone()
            },
            PendingChange {
                op: ChangeOp::UpdateAfter as i8,
                ..append.clone()
            },
        ]),
    }
}

fn build(
    changes: &[PendingChange],
    layout: &PairingColumns,
    schema: &SchemaRef,
) -> Result<RecordBatch> {
    let values = RowSelection::new(changes.iter().map(|change| &change.row));
    let before = RowSelection::new(
        changes
            .iter()
            .map(|change| change.before.as_ref().unwrap_or(&change.row)),
    );
    let numbers = |number: fn(&PendingChange) -> i64| {
        Arc::new(Int64Array::from_iter_values(changes.iter().map(number)))
    };
    let columns = layout.columns[..layout.wanted].iter().enumerate();
    let arrays = columns.map(|(position, column)| -> Result<ArrayRef> {
        Ok(match column {
            ScanColumn::Value(_) => values.column(position)?,
            ScanColumn::Before(_) => before.column(position)?,
            ScanColumn::Op => Arc::new(Int8Array::from_iter_values(changes.iter().map(|it| it.op))),
            ScanColumn::Tso => numbers(|change| change.tso),
            ScanColumn::Lsn => numbers(|change| change.lsn),
        })
    });
    let options = RecordBatchOptions::new().with_row_count(Some(changes.len()));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        arrays.collect::<Result<_>>()?,
        &options,
    )?)
}

/// A list of rows from a few batches, from which any column can be gathered.
struct RowSelection<'a> {
    inputs: Vec<&'a Arc<SortedBatch>>,
    rows: Vec<(usize, usize)>,
}

impl<'a> RowSelection<'a> {
    fn new(rows: impl Iterator<Item = &'a SortedRow>) -> Self {
        let mut inputs: Vec<&Arc<SortedBatch>> = Vec::new();
        let rows = rows.map(|(input, row)| {
            if !inputs.last().is_some_and(|last| Arc::ptr_eq(last, input)) {
                inputs.push(input);
            }
            (inputs.len() - 1, *row)
        });
        let rows = rows.collect();
        Self { inputs, rows }
    }

    fn column(&self, position: usize) -> Result<ArrayRef> {
        let arrays = self
            .inputs
            .iter()
            .map(|input| input.batch.column(position).as_ref());
        Ok(interleave(
            &arrays.collect::<Vec<&dyn Array>>(),
            &self.rows,
        )?)
    }
}
