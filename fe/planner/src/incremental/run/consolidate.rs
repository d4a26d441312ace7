//! Cancels the rows of a delta against each other, which leaves its net changes.

use std::iter;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, partition, take_record_batch};
use arrow::datatypes::Int64Type;
use arrow::error::ArrowError;
use datafusion::common::Column;
use datafusion::logical_expr::LogicalPlan;
use futures::{StreamExt, TryStreamExt, stream};

use super::{HeldRows, PlanRun};
use crate::error::Result;
use crate::incremental::relations::{sign, values};
use crate::nodes;

impl PlanRun<'_> {
    /// The result has these columns in this order, and then the sign.
    pub(super) async fn consolidate(
        &self,
        delta: LogicalPlan,
        columns: &[Column],
    ) -> Result<HeldRows> {
        let delta = nodes::project(delta, values(&[columns, &[sign()]].concat()))?;
        let order = values(columns).into_iter().map(|it| it.sort(true, true));
        let sorted = self.query(nodes::sort(delta.clone(), order.collect()));
        let batches = sorted.execute().await?.map_ok(Some);
        let (mut runs, rows_max) = (
            EqualRuns::default(),
            self.context.session_config().batch_size(),
        );
        let net = batches.chain(stream::iter([Ok(None)])).map(move |batch| {
            let copies = runs.push(batch?)?.into_iter();
            let copies = copies.flat_map(move |(rows, weights)| copies_of(rows, weights, rows_max));
            Ok::<_, freshet_types::Error>(stream::iter(copies).err_into())
        });
        self.hold_batches(&delta, net.try_flatten().boxed()).await
    }
}

/// The first row of each run of equal rows, with the sum of the run's signs.
type RunWeights = Vec<(u32, i64)>;

/// Adds up the runs of equal rows in a sorted delta.
#[derive(Default)]
struct EqualRuns {
    /// One row of the last run so far, with the run's weight for its sign. It may go on in the next
    /// batch.
    open: Option<RecordBatch>,
}

impl EqualRuns {
    /// Takes the next batch, or `None` at the end, and returns the runs that have ended.
    fn push(
        &mut self,
        batch: Option<RecordBatch>,
    ) -> Result<Option<(RecordBatch, RunWeights)>, ArrowError> {
        let is_last = batch.is_none();
        let parts = Vec::from_iter(self.open.take().into_iter().chain(batch));
        let Some(first) = parts.iter().find(|it| it.num_rows() > 0) else {
            return Ok(None);
        };
        let rows = concat_batches(first.schema_ref(), &parts)?;
        let (signs, columns) = rows.columns().split_last().expect("a delta has a sign");
        let signs = signs.as_primitive::<Int64Type>().values();
        let runs = match columns {
            [] => Vec::from_iter(iter::once(0..rows.num_rows())),
            _ => partition(columns)?.ranges(),
        };
        let weights = runs
            .into_iter()
            .map(|run| (run.start as u32, signs[run].iter().sum()));
        let mut weights: RunWeights = weights.collect();
        if let Some((row, weight)) = weights.pop_if(|_| !is_last) {
            self.open = Some(with_signs(rows.slice(row as usize, 1), vec![weight])?);
        }
        Ok(Some((rows, weights)))
    }
}

/// Repeats each row as many times as its weight says, in batches of a limited size.
fn copies_of(
    rows: RecordBatch,
    weights: RunWeights,
    rows_max: usize,
) -> impl Iterator<Item = Result<RecordBatch, ArrowError>> {
    let mut copies = weights.into_iter().flat_map(|(row, weight)| {
        iter::repeat_n((row, weight.signum()), weight.unsigned_abs() as usize)
    });
    iter::from_fn(move || {
        let (positions, signs): (Vec<_>, Vec<_>) = copies.by_ref().take(rows_max).unzip();
        (!signs.is_empty()).then(|| {
            with_signs(
                take_record_batch(&rows, &UInt32Array::from(positions))?,
                signs,
            )
        })
    })
}

fn with_signs(rows: RecordBatch, signs: Vec<i64>) -> Result<RecordBatch, ArrowError> {
    let (schema, mut columns, _) = rows.into_parts();
    *columns.last_mut().expect("a delta has a sign") = Arc::new(Int64Array::from(signs));
    RecordBatch::try_new(schema, columns)
}
