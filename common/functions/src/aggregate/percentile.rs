//! MEDIAN and the percentiles. They are exact, so each group keeps all of its values.

use std::cmp::Ordering;
use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Accumulator;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::physical_expr::expressions::Literal;
use freshet_types::error;

use super::{AggregateMethod, SqlAggregate};
use crate::external;
use crate::value::conversion::to_floats;

pub(super) fn functions() -> Vec<SqlAggregate> {
    vec![
        SqlAggregate::new("median", 1..=1, Percentile::Continuous),
        SqlAggregate::new("percentile_cont percentile", 2..=2, Percentile::Continuous),
        // In Doris, the third argument trades accuracy for memory. Our result is always exact.
        SqlAggregate::new("percentile_approx", 2..=3, Percentile::Continuous),
        // A third argument says whether the values are in descending order.
        SqlAggregate::new("percentile_disc", 2..=3, Percentile::Discrete),
    ]
}

#[derive(Clone, Copy)]
enum Percentile {
    /// Interpolates a DOUBLE between the two nearest values.
    Continuous,
    /// Picks the first value at or past the fraction.
    Discrete,
}

impl Percentile {
    fn data_type(self, arguments: &[FieldRef]) -> DataType {
        match self {
            Self::Continuous => DataType::Float64,
            Self::Discrete => arguments[0].data_type().clone(),
        }
    }
}

impl AggregateMethod for Percentile {
    fn result(&self, arguments: &[FieldRef]) -> Field {
        Field::new("", self.data_type(arguments), true)
    }

    fn state(&self, call: &StateFieldsArgs) -> Vec<DataType> {
        vec![DataType::new_list(self.data_type(call.input_fields), true)]
    }

    fn numeric_input(&self) -> Option<DataType> {
        matches!(self, Self::Continuous).then_some(DataType::Float64)
    }

    fn accumulator(&self, call: &AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let constant = |index: usize| {
            let literal = call.exprs[index].downcast_ref::<Literal>()?;
            let number = to_floats(&literal.value().to_array().ok()?).ok()?;
            number.iter().next()?
        };
        let fraction = match call.exprs.len() {
            1 => Some(0.5),
            _ => constant(1).filter(|fraction| (0.0..=1.0).contains(fraction)),
        };
        let options = PercentileOptions {
            fraction: fraction.ok_or_else(|| {
                external(error!(
                    FunctionArguments,
                    "A percentile takes a constant from 0 to 1"
                ))
            })?,
            descending: call.exprs.len() == 3 && constant(2) == Some(1.0),
            distinct: call.is_distinct,
            data_type: self.data_type(call.expr_fields),
        };
        Ok(match self {
            Self::Continuous => Box::new(PercentileAccumulator::<f64>::new(options)),
            Self::Discrete => Box::new(PercentileAccumulator::<ScalarValue>::new(options)),
        })
    }

    fn sliding(&self, call: &AccumulatorArgs) -> Option<Box<dyn Accumulator>> {
        self.accumulator(call).ok()
    }
}

#[derive(Debug)]
struct PercentileOptions {
    fraction: f64,
    descending: bool,
    distinct: bool,
    data_type: DataType,
}

/// Defines how one kind of percentile stores its values and picks the result among them.
trait PercentileValue: Debug + PartialOrd + Send + Sync + Sized + 'static {
    /// Reads the array's values, leaving out NULLs.
    fn read(array: &ArrayRef) -> Result<Vec<Self>>;
    fn write(values: &[Self], data_type: &DataType) -> Result<ArrayRef>;
    fn bytes(&self) -> usize;
    /// Picks the percentile. `sorted` must not be empty.
    fn pick(sorted: &[Self], options: &PercentileOptions) -> ScalarValue;

    fn order(&self, other: &Self) -> Ordering {
        self.partial_cmp(other).unwrap_or(Ordering::Equal)
    }
}

impl PercentileValue for f64 {
    fn read(array: &ArrayRef) -> Result<Vec<Self>> {
        let numbers = to_floats(array).map_err(external)?;
        Ok(numbers.iter().flatten().collect())
    }

    fn write(values: &[Self], _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(Float64Array::from(values.to_vec())))
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    fn pick(sorted: &[Self], options: &PercentileOptions) -> ScalarValue {
        let place = options.fraction * (sorted.len() - 1) as f64;
        let (low, high) = (sorted[place as usize], sorted[place.ceil() as usize]);
        // Work with halves, because the gap between two large values could overflow.
        let half = low / 2.0 + (high / 2.0 - low / 2.0) * place.fract();
        (2.0 * half).into()
    }
}

impl PercentileValue for ScalarValue {
    fn read(array: &ArrayRef) -> Result<Vec<Self>> {
        let values = (0..array.len()).map(|row| Self::try_from_array(array, row));
        values
            .filter(|value| !value.as_ref().is_ok_and(Self::is_null))
            .collect()
    }

    fn write(values: &[Self], data_type: &DataType) -> Result<ArrayRef> {
        match values {
            [] => Ok(arrow::array::new_empty_array(data_type)),
            _ => Self::iter_to_array(values.iter().cloned()),
        }
    }

    fn bytes(&self) -> usize {
        self.size()
    }

    fn pick(sorted: &[Self], options: &PercentileOptions) -> ScalarValue {
        // The product can land just above a whole number, as 0.07 * 100 does, which would make the
        // rank one too high.
        let count = sorted.len() as f64;
        let rank = (options.fraction * count).ceil();
        let is_past = (rank - 1.0) / count >= options.fraction;
        let index = (rank as usize).saturating_sub(1 + usize::from(is_past));
        match options.descending {
            true => sorted[sorted.len() - 1 - index].clone(),
            false => sorted[index].clone(),
        }
    }
}

#[derive(Debug)]
struct PercentileAccumulator<T> {
    options: PercentileOptions,
    values: Vec<T>,
    /// Avoids sorting again when a window asks for a result at each row and nothing has changed.
    is_sorted: bool,
    bytes: usize,
}

impl<T: PercentileValue> PercentileAccumulator<T> {
    fn new(options: PercentileOptions) -> Self {
        Self {
            options,
            values: Vec::new(),
            is_sorted: false,
            bytes: 0,
        }
    }

    fn sort(&mut self) {
        if !std::mem::replace(&mut self.is_sorted, true) {
            self.values.sort_by(T::order);
            if self.options.distinct {
                self.values.dedup();
            }
        }
    }
}

impl<T: PercentileValue> Accumulator for PercentileAccumulator<T> {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let values = T::read(&columns[0])?;
        self.bytes += values.iter().map(T::bytes).sum::<usize>();
        for value in values {
            // A sliding frame gains one row at a time, and inserting it in order costs less than
            // sorting again.
            if self.is_sorted && columns[0].len() == 1 && !self.options.distinct {
                let index = self.values.partition_point(|it| it.order(&value).is_lt());
                self.values.insert(index, value);
            } else {
                self.values.push(value);
                self.is_sorted = false;
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.sort();
        for value in T::read(&columns[0])? {
            let index = self.values.partition_point(|it| it.order(&value).is_lt());
            self.bytes -= self.values.remove(index).bytes();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = T::write(&self.values, &self.options.data_type)?;
        Ok(vec![
            SingleRowListArrayBuilder::new(values).build_list_scalar(),
        ])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let mut lists = states[0].as_list::<i32>().iter().flatten();
        lists.try_for_each(|values| self.update_batch(&[values]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.sort();
        match self.values.is_empty() {
            true => ScalarValue::try_from(&self.options.data_type),
            false => Ok(T::pick(&self.values, &self.options)),
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + self.bytes
            + (self.values.capacity() - self.values.len()) * size_of::<T>()
    }
}
