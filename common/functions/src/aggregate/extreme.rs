//! MAX_BY and MIN_BY, which return their first argument from a row where the second is greatest or
//! least.

use arrow::array::{Array, ArrayRef, make_comparator};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Accumulator;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};

use super::{AggregateMethod, SqlAggregate};

pub(super) fn functions() -> Vec<SqlAggregate> {
    let extreme = |name, descending| {
        SqlAggregate::new(
            name,
            2..=2,
            ExtremeBy(SortOptions {
                descending,
                nulls_first: false,
            }),
        )
    };
    vec![extreme("max_by", true), extreme("min_by", false)]
}

struct ExtremeBy(SortOptions);

impl AggregateMethod for ExtremeBy {
    fn result(&self, arguments: &[FieldRef]) -> Field {
        Field::clone(&arguments[0]).with_nullable(true)
    }

    fn state(&self, call: &StateFieldsArgs) -> Vec<DataType> {
        call.input_fields
            .iter()
            .map(|field| field.data_type().clone())
            .collect()
    }

    fn accumulator(&self, call: &AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let null = |index: usize| ScalarValue::try_from(call.expr_fields[index].data_type());
        Ok(Box::new(ExtremeRow {
            order: self.0,
            value: null(0)?,
            key: null(1)?,
        }))
    }
}

/// The row that sorts first so far. Rows with a NULL key are ignored.
#[derive(Debug)]
struct ExtremeRow {
    order: SortOptions,
    value: ScalarValue,
    key: ScalarValue,
}

impl Accumulator for ExtremeRow {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let (values, keys) = (&columns[0], &columns[1]);
        if keys.logical_null_count() == keys.len() {
            return Ok(());
        }
        let compare = make_comparator(keys, keys, self.order)?;
        let best = (0..keys.len())
            .min_by(|left, right| compare(*left, *right))
            .expect("a key is not NULL");
        if make_comparator(keys, &self.key.to_array()?, self.order)?(best, 0).is_lt() {
            self.value = ScalarValue::try_from_array(values, best)?;
            self.key = ScalarValue::try_from_array(keys, best)?;
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.value.clone(), self.key.clone()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.value.clone())
    }

    fn size(&self) -> usize {
        self.value.size() + self.key.size()
    }
}
