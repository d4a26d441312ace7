//! Arithmetic and bit operators. An integer or decimal result that does not fit is an error and
//! never wraps around. A zero divisor gives NULL.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, BooleanArray, Decimal128Array, Float64Array, Int64Array,
    PrimitiveArray,
};
use arrow::buffer::NullBuffer;
use arrow::compute::try_binary;
use arrow::datatypes::{ArrowPrimitiveType, Float64Type, i256};
use arrow::error::ArrowError;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, lit};
use freshet_types::Result;
use freshet_types::value::to_text;

use crate::call;
use crate::function::check::{ArgumentCheck, CheckRule};
use crate::function::rows::{Bits, Int};
use crate::function::{BatchCall, SqlFunction, wrong_count};
use crate::value::conversion::{to_bigints, to_exact, to_floats};
use crate::value::numeric::{NumericKind, divide_rounding};
use crate::value::operator::ArithmeticOperator::*;
use crate::value::operator::{ArithmeticOperator, NUMERIC};

/// `arithmetic_chain('add divide', a, b, c)` computes `(a + b) / c`.
const CHAIN: &str = "arithmetic_chain";

/// Builds `left operator right`, for operands of any type.
pub fn arithmetic(operator: ArithmeticOperator, left: Expr, right: Expr) -> Expr {
    call(
        operator.name(),
        vec![widen_literal(left), widen_literal(right)],
    )
}

/// Applies numeric operators from left to right in one call, so that a long chain is not a deep
/// tree.
pub fn arithmetic_chain(
    first: Expr,
    steps: impl Iterator<Item = (ArithmeticOperator, Expr)>,
) -> Expr {
    let (names, operands): (Vec<_>, Vec<_>) = steps
        .map(|(operator, operand)| (operator.name(), operand))
        .unzip();
    let operands = [first].into_iter().chain(operands).map(widen_literal);
    call(
        CHAIN,
        [lit(names.join(" "))].into_iter().chain(operands).collect(),
    )
}

/// Builds `-value`. A literal stays a literal, so that `ROUND(x, -1)` has a constant number of
/// digits.
pub fn negate(value: Expr) -> Expr {
    let value = widen_literal(value);
    let number = value
        .as_literal()
        .filter(|literal| literal.data_type().is_numeric());
    match number.and_then(|number| number.arithmetic_negate().ok()) {
        Some(negated) => lit(negated),
        None => call("negative", vec![value]),
    }
}

/// Builds `~value`.
pub fn bit_not(value: Expr) -> Expr {
    call("bitnot", vec![value])
}

/// Turns an unsigned literal into a LARGEINT, since a literal is unsigned only when it is too large
/// for a BIGINT. Other unsigned values, such as row numbers, are computed as BIGINTs.
fn widen_literal(operand: Expr) -> Expr {
    match operand {
        Expr::Literal(ScalarValue::UInt64(Some(value)), _) => lit(ScalarValue::Decimal256(
            Some(i256::from_i128(value.into())),
            39,
            0,
        )),
        other => other,
    }
}

pub(crate) fn functions() -> Vec<SqlFunction> {
    let numeric = NUMERIC.map(|operator| {
        SqlFunction::new(
            operator.name(),
            2..=2,
            move |call| {
                let [left, right] = [0, 1].map(|index| NumericKind::of(call.data_type(index)));
                Ok(operator.result(left, right).data_type())
            },
            move |call| operator.evaluate(&call.arguments[0], &call.arguments[1]),
        )
        .checked_by(move |_| {
            let mut checks = vec![CheckRule::Double.on(0), CheckRule::Double.on(1)];
            checks.extend(
                operator
                    .divides()
                    .then(|| ArgumentCheck::new(CheckRule::Division, 0..2)),
            );
            checks
        })
    });
    let shift = |places: u64| u32::try_from(places).unwrap_or(u32::MAX);
    let others = [
        chain(),
        unary("negative", |value| -value, i128::checked_neg),
        unary("abs", f64::abs, i128::checked_abs),
        function!(BitAnd.name(), |left: Bits, right: Bits| -> Bits {
            left & right
        }),
        function!(BitOr.name(), |left: Bits, right: Bits| -> Bits {
            left | right
        }),
        function!(BitXor.name(), |left: Bits, right: Bits| -> Bits {
            left ^ right
        }),
        function!(ShiftLeft.name(), |bits: Bits, places: Bits| -> Bits {
            bits.unbounded_shl(shift(places))
        }),
        function!(ShiftRight.name(), |bits: Bits, places: Bits| -> Bits {
            bits.unbounded_shr(shift(places))
        }),
        function!("bitnot", |bits: Bits| -> Bits { !bits }),
        function!("bit_count", |bits: Bits| -> Int {
            bits.count_ones().into()
        }),
    ];
    numeric.into_iter().chain(others).collect()
}

fn chain() -> SqlFunction {
    let operators = |names: Option<&str>, operands: usize| -> Result<Vec<ArithmeticOperator>> {
        let named = |name| NUMERIC.into_iter().find(|one| one.name() == name);
        let operators = names.and_then(|names| names.split(' ').map(named).collect());
        operators
            .filter(|operators: &Vec<_>| operators.len() + 1 == operands)
            .map_or_else(|| wrong_count(CHAIN), Ok)
    };
    SqlFunction::new(
        CHAIN,
        3..=usize::MAX,
        move |call| {
            let steps = operators(call.text(0), call.count() - 1)?.into_iter();
            let result =
                steps
                    .zip(2..)
                    .fold(call.data_type(1).clone(), |left, (operator, index)| {
                        let right = NumericKind::of(call.data_type(index));
                        operator.result(NumericKind::of(&left), right).data_type()
                    });
            Ok(result)
        },
        move |call| {
            let names = to_text(&call.arguments[0])?;
            let steps = operators(names.iter().next().flatten(), call.arguments.len() - 1)?;
            let mut steps = steps.into_iter().zip(&call.arguments[2..]);
            steps.try_fold(call.arguments[1].clone(), |left, (operator, right)| {
                operator.evaluate(&left, right)
            })
        },
    )
    .checked_by(|call| {
        let operands = (1..call.count()).map(|index| CheckRule::Double.on(index));
        let divisions = ArgumentCheck::new(CheckRule::ChainedDivision, 0..call.count());
        operands.chain([divisions]).collect()
    })
}

/// Builds a function whose result is the same kind of number as its argument.
fn unary(name: &str, float: fn(f64) -> f64, exact: fn(i128) -> Option<i128>) -> SqlFunction {
    let kernel = move |call: &BatchCall| -> Result<ArrayRef> {
        let values = &call.arguments[0];
        match NumericKind::of(call.returns) {
            NumericKind::Float => Ok(Arc::new(to_floats(values)?.unary::<_, Float64Type>(float))),
            result => {
                let values = to_exact(values, result)?;
                result
                    .pack(values.try_unary(|value| exact(value).ok_or_else(|| result.overflow()))?)
            }
        }
    };
    SqlFunction::new(
        name,
        1..=1,
        |call| Ok(NumericKind::of(call.data_type(0)).data_type()),
        kernel,
    )
    .converting(&[(0, CheckRule::Double)])
}

impl ArithmeticOperator {
    fn result(self, left: NumericKind, right: NumericKind) -> NumericKind {
        let either = |kind| left == kind || right == kind;
        let decimal = [left, right]
            .iter()
            .any(|side| matches!(side, NumericKind::Decimal { .. }));
        let whole = left.whole_digits().max(right.whole_digits());
        let scale = left.scale().max(right.scale());
        match self {
            IntegerDivide if either(NumericKind::LargeInteger) => NumericKind::LargeInteger,
            IntegerDivide => NumericKind::BIGINT,
            _ if either(NumericKind::Float) => NumericKind::Float,
            Divide => {
                NumericKind::decimal(left.whole_digits() + right.scale(), left.quotient_scale())
            }
            Multiply if decimal => NumericKind::decimal(
                left.whole_digits() + right.whole_digits(),
                left.scale_plus(right.scale()).max(scale),
            ),
            Modulo if decimal => NumericKind::decimal(whole, scale),
            _ if decimal => NumericKind::decimal(whole + 1, scale),
            _ if either(NumericKind::LargeInteger) => NumericKind::LargeInteger,
            _ => NumericKind::BIGINT,
        }
    }

    fn evaluate(self, left: &ArrayRef, right: &ArrayRef) -> Result<ArrayRef> {
        let kinds = [left, right].map(|side| NumericKind::of(side.data_type()));
        let result = self.result(kinds[0], kinds[1]);
        match kinds {
            [NumericKind::Float, _] | [_, NumericKind::Float] => {
                let floats = self.on_floats(to_floats(left)?, to_floats(right)?, result)?;
                if self == IntegerDivide {
                    result.pack(to_exact(&floats, result)?)
                } else {
                    Ok(floats)
                }
            }
            [NumericKind::Integer { .. }, NumericKind::Integer { .. }] if self != Divide => {
                self.on_bigints(to_bigints(left)?, to_bigints(right)?, result)
            }
            _ => {
                let exponents = self.exponents(kinds[0].scale(), kinds[1].scale(), result.scale());
                let (left, right) = (to_exact(left, kinds[0])?, to_exact(right, kinds[1])?);
                if let Some(values) = self.on_small_decimals(&left, &right, exponents) {
                    return result.pack(values);
                }
                let narrow = powers_of_ten::<i128>(exponents);
                let wide = powers_of_ten::<i256>(exponents);
                result.pack(self.zip(left, right, result, |left, right| {
                    narrow
                        .and_then(|factors| self.on_scaled(left, right, factors))
                        .or_else(|| {
                            self.on_scaled(i256::from_i128(left), i256::from_i128(right), wide?)?
                                .to_i128()
                        })
                })?)
            }
        }
    }

    fn on_floats(
        self,
        left: Float64Array,
        right: Float64Array,
        result: NumericKind,
    ) -> Result<ArrayRef> {
        let finite = |value: f64| value.is_finite().then_some(value);
        Ok(Arc::new(match self {
            Add => self.zip(left, right, result, |left, right| finite(left + right)),
            Subtract => self.zip(left, right, result, |left, right| finite(left - right)),
            Multiply => self.zip(left, right, result, |left, right| finite(left * right)),
            Divide => self.zip(left, right, result, |left, right| finite(left / right)),
            IntegerDivide => self.zip(left, right, result, |left, right| {
                finite((left / right).trunc())
            }),
            _ => self.zip(left, right, result, |left, right| finite(left % right)),
        }?))
    }

    fn on_bigints(
        self,
        left: Int64Array,
        right: Int64Array,
        result: NumericKind,
    ) -> Result<ArrayRef> {
        Ok(Arc::new(match self {
            Add => self.zip(left, right, result, i64::checked_add),
            Subtract => self.zip(left, right, result, i64::checked_sub),
            Multiply => self.zip(left, right, result, i64::checked_mul),
            IntegerDivide => self.zip(left, right, result, i64::checked_div),
            _ => self.zip(left, right, result, |left, right| {
                Some(left.wrapping_rem(right))
            }),
        }?))
    }

    /// Adds, subtracts or multiplies scaled integers if they all fit in 64 bits, as most do. No
    /// result can then overflow 128 bits, so none has to be checked.
    fn on_small_decimals(
        self,
        left: &Decimal128Array,
        right: &Decimal128Array,
        exponents: [u8; 2],
    ) -> Option<Decimal128Array> {
        let [up_left, up_right] = powers_of_ten::<i64>(exponents)?.map(i128::from);
        match self {
            Add => zip_small(left, right, |left, right| left * up_left + right * up_right),
            Subtract => zip_small(left, right, |left, right| left * up_left - right * up_right),
            Multiply if exponents == [0, 0] => zip_small(left, right, |left, right| left * right),
            _ => None,
        }
    }

    /// Returns the exponents of the factors that [`Self::on_scaled`] needs, given the scales of the
    /// operands and the result.
    fn exponents(self, left: u8, right: u8, result: u8) -> [u8; 2] {
        match self {
            Multiply => [0, left + right - result],
            Divide => [result + right - left, 0],
            _ => [right.saturating_sub(left), left.saturating_sub(right)],
        }
    }

    /// Computes on scaled integers. `factors` align the operands' scales. For a product, the second
    /// factor drops the surplus digits instead.
    #[inline]
    fn on_scaled<T: ArrowNativeTypeOp>(self, left: T, right: T, factors: [T; 2]) -> Option<T> {
        let scale = |value: T, factor: T| {
            if factor == T::ONE {
                Some(value)
            } else {
                value.mul_checked(factor).ok()
            }
        };
        if self == Multiply {
            let product = left.mul_checked(right).ok()?;
            return if factors[1] == T::ONE {
                Some(product)
            } else {
                divide_rounding(product, factors[1])
            };
        }
        let (left, right) = (scale(left, factors[0])?, scale(right, factors[1])?);
        match self {
            Add => left.add_checked(right).ok(),
            Subtract => left.sub_checked(right).ok(),
            Divide => divide_rounding(left, right),
            IntegerDivide => left.div_checked(right).ok(),
            _ => left.mod_checked(right).ok(),
        }
    }

    /// Applies `compute` to each pair of values. It returns `None` to report an overflow.
    fn zip<T: ArrowPrimitiveType>(
        self,
        left: PrimitiveArray<T>,
        mut right: PrimitiveArray<T>,
        result: NumericKind,
        compute: impl Fn(T::Native, T::Native) -> Option<T::Native>,
    ) -> Result<PrimitiveArray<T>> {
        if self.divides() {
            let (usable, _) =
                BooleanArray::from_unary(&right, |divisor| !divisor.is_zero()).into_parts();
            let nulls = NullBuffer::union(right.nulls(), Some(&usable.into()));
            right = PrimitiveArray::new(right.values().clone(), nulls);
        }
        let checked = |left, right| {
            compute(left, right).ok_or_else(|| ArrowError::ArithmeticOverflow(String::new()))
        };
        let values = match (left.len(), right.len()) {
            (1, rows) if left.is_null(0) => Ok(PrimitiveArray::new_null(rows)),
            (rows, 1) if right.is_null(0) => Ok(PrimitiveArray::new_null(rows)),
            (1, _) => right.try_unary(|right| checked(left.value(0), right)),
            (_, 1) => left.try_unary(|left| checked(left, right.value(0))),
            _ => try_binary(&left, &right, checked),
        };
        values.map_err(|_| result.overflow())
    }
}

/// Applies `compute` to each pair of values. Returns `None` if any needs over 64 bits, or if one
/// side is a NULL constant.
fn zip_small(
    left: &Decimal128Array,
    right: &Decimal128Array,
    compute: impl Fn(i128, i128) -> i128,
) -> Option<Decimal128Array> {
    let mut lost_bits = 0;
    let mut apply = |left: i128, right: i128| {
        let (small_left, small_right) = (i128::from(left as i64), i128::from(right as i64));
        lost_bits |= (left ^ small_left) | (right ^ small_right);
        compute(small_left, small_right)
    };
    let (values, nulls): (Vec<_>, _) = match (&left.values()[..], &right.values()[..]) {
        (lefts, rights) if lefts.len() == rights.len() => {
            let values = lefts
                .iter()
                .zip(rights)
                .map(|(left, right)| apply(*left, *right));
            (
                values.collect(),
                NullBuffer::union(left.nulls(), right.nulls()),
            )
        }
        ([only], rights) if left.is_valid(0) => (
            rights.iter().map(|it| apply(*only, *it)).collect(),
            right.nulls().cloned(),
        ),
        (lefts, [only]) if right.is_valid(0) => (
            lefts.iter().map(|it| apply(*it, *only)).collect(),
            left.nulls().cloned(),
        ),
        _ => return None,
    };
    (lost_bits == 0).then(|| Decimal128Array::new(values.into(), nulls))
}

fn powers_of_ten<T: ArrowNativeTypeOp>(exponents: [u8; 2]) -> Option<[T; 2]> {
    let ten = (0..10).fold(T::ZERO, |sum, _| sum.add_wrapping(T::ONE));
    let [left, right] = exponents.map(|exponent| ten.pow_checked(exponent.into()).ok());
    Some([left?, right?])
}
