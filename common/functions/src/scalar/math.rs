//! Mathematical functions. An argument outside a function's domain gives NULL.

use std::f64::consts::PI;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use freshet_types::{Result, bail};

use crate::function::check::CheckRule;
use crate::function::rows::{Int, Real};
use crate::function::{BatchCall, PlannedCall, SqlFunction};
use crate::value::conversion::{to_exact, to_integers};
use crate::value::numeric::{NumericKind, divide_rounding};
use crate::value::position;

pub(crate) fn functions() -> Vec<SqlFunction> {
    let real =
        |names, compute: fn(f64) -> f64| function!(names, |value: Real| -> Real { compute(value) });
    vec![
        real("sqrt", f64::sqrt),
        real("exp", f64::exp),
        real("ln", |value| positive(value).ln()),
        real("log2", |value| positive(value).log2()),
        real("log10", |value| positive(value).log10()),
        real("sin", f64::sin),
        real("cos", f64::cos),
        real("tan", f64::tan),
        real("cot", |value| 1.0 / value.tan()),
        real("asin", f64::asin),
        real("acos", f64::acos),
        real("degrees", f64::to_degrees),
        real("radians", f64::to_radians),
        function!("atan atan2", |y: Real, x: Option<Real>| -> Real {
            x.map_or(y.atan(), |x| y.atan2(x))
        }),
        function!("pow power", |base: Real, exponent: Real| -> Real {
            base.powf(exponent)
        }),
        function!("log", |first: Real, second: Option<Real>| -> Option<Real> {
            match second {
                None => Some(positive(first).ln()),
                Some(value) => (first != 1.0).then(|| positive(value).ln() / positive(first).ln()),
            }
        }),
        function!("pi", || -> Real { PI }),
        function!("sign", |value: Real| -> Int {
            i64::from(value > 0.0) - i64::from(value < 0.0)
        }),
        SqlFunction::new("rand random", 0..=1, rand_type, |call| {
            rows!(call, || -> Real { rand::random::<f64>() })
        })
        .volatile(),
        Rounding::Nearest.function("round"),
        Rounding::TowardZero.function("truncate"),
        Rounding::Up.function("ceil ceiling"),
        Rounding::Down.function("floor"),
    ]
}

fn positive(value: f64) -> f64 {
    if value > 0.0 { value } else { f64::NAN }
}

fn rand_type(call: &PlannedCall) -> Result<DataType> {
    if call.count() > 0 {
        // A seed should give each row a repeatable value, but rows arrive in no fixed order.
        bail!(Unsupported, "RAND with a seed is not supported");
    }
    Ok(DataType::Float64)
}

#[derive(Clone, Copy)]
enum Rounding {
    Nearest,
    TowardZero,
    Up,
    Down,
}

impl Rounding {
    fn function(self, names: &str) -> SqlFunction {
        let arity = match self {
            Self::Nearest => 1..=2,
            Self::TowardZero => 2..=2,
            Self::Up | Self::Down => 1..=1,
        };
        SqlFunction::new(
            names,
            arity,
            move |call| Ok(self.result(call).data_type()),
            move |call| self.evaluate(call),
        )
        .converting(&[(0, CheckRule::Double), (1, CheckRule::Integer)])
    }

    fn result(self, call: &PlannedCall) -> NumericKind {
        let kind = NumericKind::of(call.data_type(0));
        if !matches!(kind, NumericKind::Decimal { .. }) {
            return kind;
        }
        // Rounding may carry into one more digit.
        let whole = kind.whole_digits() + 1;
        match call.integer(1) {
            _ if matches!(self, Self::Up | Self::Down) && whole < 19 => NumericKind::BIGINT,
            _ if call.count() == 1 => NumericKind::decimal(whole, 0),
            Some(digits) => NumericKind::decimal(whole, digits.clamp(0, kind.scale().into()) as u8),
            None => NumericKind::decimal(whole, kind.scale()),
        }
    }

    fn evaluate(self, call: &BatchCall) -> Result<ArrayRef> {
        let kind = NumericKind::of(call.arguments[0].data_type());
        if kind == NumericKind::Float {
            return rows!(call, |value: Real, digits: Option<Int>| -> Real {
                self.float(value, digits.unwrap_or(0))
            });
        }
        let result = NumericKind::of(call.returns);
        let values = to_exact(&call.arguments[0], kind)?;
        let digits = call
            .arguments
            .get(1)
            .map_or(Ok(vec![0].into()), to_integers)?;
        let rounded = (0..call.rows).map(|row| {
            let (Some(value), Some(place)) = (position(&values, row), position(&digits, row))
            else {
                return Ok(None);
            };
            let digits = digits.value(place).clamp(-40, kind.scale().into());
            let rounded = self.exact(
                values.value(value),
                (i64::from(kind.scale()) - digits) as u32,
            );
            let padding = 10_i128.checked_pow((i64::from(result.scale()) - digits).max(0) as u32);
            let padded = if rounded == 0 {
                Some(0)
            } else {
                padding.and_then(|padding| rounded.checked_mul(padding))
            };
            padded.map(Some).ok_or_else(|| result.overflow())
        });
        result.pack(rounded.collect::<Result<_>>()?)
    }

    /// Rounds away the last `dropped` digits of a scaled integer.
    fn exact(self, value: i128, dropped: u32) -> i128 {
        let Some(factor) = 10_i128.checked_pow(dropped) else {
            return 0;
        };
        match self {
            Self::Nearest => divide_rounding(value, factor).expect("the factor is positive"),
            Self::TowardZero => value / factor,
            Self::Up => value.div_euclid(factor) + i128::from(value % factor != 0),
            Self::Down => value.div_euclid(factor),
        }
    }

    fn float(self, value: f64, digits: i64) -> f64 {
        let whole = match self {
            Self::Nearest => f64::round_ties_even,
            Self::TowardZero => f64::trunc,
            Self::Up => f64::ceil,
            Self::Down => f64::floor,
        };
        let factor = 10_f64.powi(digits.unsigned_abs().min(400) as i32);
        match digits {
            ..0 if factor.is_infinite() => 0.0,
            ..0 => whole(value / factor) * factor,
            _ if (value * factor).is_finite() => whole(value * factor) / factor,
            _ => value,
        }
    }
}
