//! The aggregate that gives an [`ExactSum`] as text. SQL cannot call it by name.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Accumulator;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};

use super::{AggregateMethod, SqlAggregate};
use crate::external;
use crate::value::conversion::to_floats;
use crate::value::exact_sum::ExactSum;

pub(super) fn function() -> SqlAggregate {
    SqlAggregate::new("exact_sum", 1..=1, ExactSumAccumulator::default())
}

#[derive(Debug, Default)]
struct ExactSumAccumulator(ExactSum);

impl AggregateMethod for ExactSumAccumulator {
    fn result(&self, _: &[FieldRef]) -> Field {
        Field::new("", DataType::Utf8, true)
    }

    fn state(&self, _: &StateFieldsArgs) -> Vec<DataType> {
        vec![DataType::Utf8]
    }

    fn accumulator(&self, _: &AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Self::default()))
    }
}

impl Accumulator for ExactSumAccumulator {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in to_floats(&values[0]).map_err(external)?.iter().flatten() {
            self.0 += ExactSum::of(value);
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for text in states[0].as_string::<i32>().iter().flatten() {
            self.0 += text.parse().map_err(external)?;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.to_string().into())
    }

    fn size(&self) -> usize {
        self.0.bytes()
    }
}
