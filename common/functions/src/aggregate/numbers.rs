//! SUM, AVG, the variances and the bit aggregates.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Float64Array, UInt64Array};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Float64Type, UInt64Type, i256};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, GroupsAccumulator};
use freshet_types::Result;
use freshet_types::schema::DECIMAL_PRECISION_MAX;

use super::state::{
    AccumulatedRows, Finalizer, GroupedAccumulator, MergeableState, STATE_TYPE, SingleAccumulator,
    SlidingFrame, StateWords,
};
use super::{AggregateMethod, SqlAggregate};
use crate::value::conversion::{to_bits, to_exact, to_floats};
use crate::value::numeric::{NumericKind, divide_rounding};

pub(super) fn functions() -> Vec<SqlAggregate> {
    let variance = |sample, root| NumericAggregate::Variance { sample, root };
    let summaries = [
        ("sum", NumericAggregate::Sum),
        ("avg", NumericAggregate::Average),
        ("var_pop variance variance_pop", variance(false, false)),
        ("var_samp variance_samp", variance(true, false)),
        ("stddev_pop stddev std", variance(false, true)),
        ("stddev_samp", variance(true, true)),
        ("bit_and", NumericAggregate::Bits(|bits| !bits.any_clear)),
        ("bit_or", NumericAggregate::Bits(|bits| bits.any_set)),
        ("bit_xor", NumericAggregate::Bits(|bits| bits.odd)),
    ];
    summaries
        .map(|(names, summary)| SqlAggregate::new(names, 1..=1, summary))
        .into()
}

#[derive(Clone, Copy)]
enum NumericAggregate {
    Sum,
    Average,
    Variance { sample: bool, root: bool },
    Bits(fn(&BitCounts) -> u64),
}

/// Evaluates `$body` with `$finish` bound to the [`Finalizer`] for the state type that the call
/// needs. It is a macro because each arm has a different state type.
macro_rules! with_state {
    ($summary:expr, $call:expr, |$finish:ident| $body:expr) => {{
        let input = NumericKind::of($call.expr_fields[0].data_type());
        match *$summary {
            NumericAggregate::Bits(pick) => {
                let $finish: Finalizer<BitCounts> = Box::new(move |states| {
                    Ok(Arc::new(UInt64Array::from_iter_values(
                        states.iter().map(pick),
                    )))
                });
                $body
            }
            NumericAggregate::Variance { sample, root } => {
                let $finish = floats(move |moments: &Moments| moments.variance(sample, root));
                $body
            }
            total if input == NumericKind::Float => {
                let $finish = floats(move |state: &FloatTotal| {
                    state.result(matches!(total, NumericAggregate::Average))
                });
                $body
            }
            total => {
                let $finish = total.exact(input);
                $body
            }
        }
    }};
}

impl NumericAggregate {
    /// A sum of sums must have the same type as a sum, because DataFusion's rewrite of DISTINCT
    /// relies on that.
    fn result_kind(self, input: NumericKind) -> NumericKind {
        match (self, input) {
            (_, NumericKind::Float) | (Self::Sum, NumericKind::LargeInteger) => input,
            (Self::Sum, _) => NumericKind::decimal(DECIMAL_PRECISION_MAX, input.scale()),
            (Self::Average, _) => {
                NumericKind::decimal(input.whole_digits() + 1, input.quotient_scale())
            }
            _ => NumericKind::Float,
        }
    }

    fn exact(self, input: NumericKind) -> Finalizer<ExactTotal> {
        let result = self.result_kind(input);
        let factor = i256::from_i128(10_i128.pow((result.scale() - input.scale()).into()));
        let finish = move |total: &ExactTotal| match self {
            Self::Sum => total.sum().to_i128(),
            _ => divide_rounding(
                total.sum().checked_mul(factor)?,
                i256::from_i128(total.count.into()),
            )?
            .to_i128(),
        };
        Box::new(move |totals| {
            let values = totals.iter().map(|total| {
                (total.count > 0)
                    .then(|| finish(total).ok_or_else(|| result.overflow()))
                    .transpose()
            });
            result.pack(values.collect::<Result<_>>()?)
        })
    }
}

impl AggregateMethod for NumericAggregate {
    fn numeric_input(&self) -> Option<DataType> {
        Some(match self {
            Self::Bits(_) => DataType::UInt64,
            _ => DataType::Float64,
        })
    }

    fn empty_result(&self) -> Option<ScalarValue> {
        match self {
            Self::Bits(pick) => Some(pick(&BitCounts::default()).into()),
            _ => None,
        }
    }

    fn result(&self, arguments: &[FieldRef]) -> Field {
        let data_type = match self {
            Self::Bits(_) => DataType::UInt64,
            _ => self
                .result_kind(NumericKind::of(arguments[0].data_type()))
                .data_type(),
        };
        Field::new("", data_type, true)
    }

    fn state(&self, call: &StateFieldsArgs) -> Vec<DataType> {
        vec![if call.is_distinct {
            DataType::LargeBinary
        } else {
            STATE_TYPE
        }]
    }

    fn accumulator(
        &self,
        call: &AccumulatorArgs,
    ) -> datafusion::common::Result<Box<dyn Accumulator>> {
        Ok(with_state!(self, call, |finish| {
            let rows = if call.is_distinct {
                AccumulatedRows::Distinct(Default::default())
            } else {
                AccumulatedRows::All(Default::default())
            };
            Box::new(SingleAccumulator::new(rows, finish))
        }))
    }

    fn sliding(&self, call: &AccumulatorArgs) -> Option<Box<dyn Accumulator>> {
        Some(with_state!(self, call, |finish| Box::new(
            SingleAccumulator::new(AccumulatedRows::Sliding(SlidingFrame::default()), finish)
        )))
    }

    fn groups(&self, call: &AccumulatorArgs) -> Option<Box<dyn GroupsAccumulator>> {
        Some(with_state!(self, call, |finish| Box::new(
            GroupedAccumulator::new(finish)
        )))
    }
}

fn floats<F>(finish: impl Fn(&F) -> Option<f64> + Send + Sync + 'static) -> Finalizer<F> {
    Box::new(move |states| {
        let values: Float64Array = states.iter().map(&finish).collect();
        if !values.iter().flatten().all(f64::is_finite) {
            return Err(NumericKind::Float.overflow());
        }
        Ok(Arc::new(values))
    })
}

/// A sum that is wide enough never to overflow midway, so the result does not depend on the order
/// of the rows.
#[derive(Clone, Copy, Debug, Default)]
struct ExactTotal {
    low: u128,
    high: i64,
    count: u64,
}

impl ExactTotal {
    fn sum(&self) -> i256 {
        i256::from_parts(self.low, self.high.into())
    }
}

impl MergeableState for ExactTotal {
    type Input = Decimal128Type;

    fn read(values: &ArrayRef) -> Result<Decimal128Array> {
        to_exact(values, NumericKind::of(values.data_type()))
    }

    #[inline]
    fn of(value: i128) -> Self {
        Self {
            low: value as u128,
            high: -i64::from(value < 0),
            count: 1,
        }
    }

    #[inline]
    fn merge(self, other: Self) -> Self {
        let (low, carry) = self.low.overflowing_add(other.low);
        Self {
            low,
            high: self.high + other.high + i64::from(carry),
            count: self.count + other.count,
        }
    }

    fn to_words(self) -> StateWords {
        [
            self.low as u64,
            (self.low >> 64) as u64,
            self.high as u64,
            self.count,
        ]
    }

    fn from_words([low, middle, high, count]: StateWords) -> Self {
        Self {
            low: u128::from(middle) << 64 | u128::from(low),
            high: high as i64,
            count,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct FloatTotal {
    sum: f64,
    count: u64,
}

impl FloatTotal {
    fn result(&self, average: bool) -> Option<f64> {
        (self.count > 0).then(|| {
            if average {
                self.sum / self.count as f64
            } else {
                self.sum
            }
        })
    }
}

impl MergeableState for FloatTotal {
    type Input = Float64Type;

    fn read(values: &ArrayRef) -> Result<Float64Array> {
        to_floats(values)
    }

    #[inline]
    fn of(sum: f64) -> Self {
        Self { sum, count: 1 }
    }

    #[inline]
    fn merge(self, other: Self) -> Self {
        Self {
            sum: self.sum + other.sum,
            count: self.count + other.count,
        }
    }

    fn to_words(self) -> StateWords {
        [self.sum.to_bits(), self.count, 0, 0]
    }

    fn from_words([sum, count, ..]: StateWords) -> Self {
        Self {
            sum: f64::from_bits(sum),
            count,
        }
    }
}

/// The state of a variance. It sums deviations from the mean, which stays accurate where a plain
/// sum of squares would lose its digits to cancellation.
#[derive(Clone, Copy, Debug, Default)]
struct Moments {
    count: f64,
    mean: f64,
    squared_deviations: f64,
}

impl Moments {
    fn variance(&self, sample: bool, root: bool) -> Option<f64> {
        let divisor = self.count - f64::from(sample);
        let variance = (divisor > 0.0).then(|| self.squared_deviations / divisor)?;
        Some(if root { variance.sqrt() } else { variance })
    }
}

impl MergeableState for Moments {
    type Input = Float64Type;

    fn read(values: &ArrayRef) -> Result<Float64Array> {
        to_floats(values)
    }

    fn of(mean: f64) -> Self {
        Self {
            count: 1.0,
            mean,
            squared_deviations: 0.0,
        }
    }

    fn merge(self, other: Self) -> Self {
        if self.count == 0.0 || other.count == 0.0 {
            return if self.count == 0.0 { other } else { self };
        }
        let count = self.count + other.count;
        let gap = other.mean - self.mean;
        let mean = self.mean + gap * other.count / count;
        let between = other.count * gap * (other.mean - mean);
        Self {
            count,
            mean,
            squared_deviations: self.squared_deviations + other.squared_deviations + between,
        }
    }

    fn to_words(self) -> StateWords {
        [self.count, self.mean, self.squared_deviations, 0.0].map(f64::to_bits)
    }

    fn from_words(words: StateWords) -> Self {
        let [count, mean, squared_deviations, _] = words.map(f64::from_bits);
        Self {
            count,
            mean,
            squared_deviations,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct BitCounts {
    any_set: u64,
    any_clear: u64,
    odd: u64,
}

impl MergeableState for BitCounts {
    type Input = UInt64Type;

    fn read(values: &ArrayRef) -> Result<UInt64Array> {
        to_bits(values)
    }

    fn of(bits: u64) -> Self {
        Self {
            any_set: bits,
            any_clear: !bits,
            odd: bits,
        }
    }

    fn merge(self, other: Self) -> Self {
        Self {
            any_set: self.any_set | other.any_set,
            any_clear: self.any_clear | other.any_clear,
            odd: self.odd ^ other.odd,
        }
    }

    fn to_words(self) -> StateWords {
        [self.any_set, self.any_clear, self.odd, 0]
    }

    fn from_words([any_set, any_clear, odd, _]: StateWords) -> Self {
        Self {
            any_set,
            any_clear,
            odd,
        }
    }
}
