//! A sum of DOUBLEs with no rounding. A materialized view keeps one for each SUM, so that taking a
//! value out again leaves no trace of it.

use std::fmt;
use std::ops::AddAssign;
use std::str::FromStr;

use freshet_types::{Error, ErrorKind, Result};
use num_bigint::BigInt;
use num_traits::float::FloatCore;
use num_traits::{ToPrimitive, Zero};

use super::numeric::NumericKind;

/// More bits than a DOUBLE has, so that cutting a mantissa down to these does not change how it is
/// rounded.
const ROUNDED_BITS: u64 = 64;

/// The number `mantissa * 2^exponent`. Its text is stored, and is the same for equal sums.
#[derive(Clone, Debug, Default)]
pub struct ExactSum {
    mantissa: BigInt,
    exponent: i32,
}

impl ExactSum {
    pub fn of(value: f64) -> Self {
        let (mantissa, exponent, sign) = value.integer_decode();
        Self {
            mantissa: (mantissa as i64 * i64::from(sign)).into(),
            exponent: exponent.into(),
        }
    }

    /// Returns the nearest DOUBLE.
    pub fn rounded(&self) -> Result<f64> {
        let cut = self.mantissa.bits().saturating_sub(ROUNDED_BITS);
        let mut kept = self.mantissa.magnitude() >> cut;
        // The last bit records that something was cut off, which decides an apparent tie.
        if self.mantissa.trailing_zeros().is_some_and(|it| it < cut) {
            kept.set_bit(0, true);
        }
        let kept = BigInt::from_biguint(self.mantissa.sign(), kept).to_f64();
        // The power of two may be out of a DOUBLE's range, though the result is not.
        let exponent = self.exponent + cut as i32;
        let factors = [exponent / 2, exponent - exponent / 2].map(|it| 2_f64.powi(it));
        let value = kept.map(|kept| kept * factors[0] * factors[1]);
        (value.filter(|it| it.is_finite())).ok_or_else(|| NumericKind::Float.overflow())
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.mantissa.bits() as usize / 8
    }
}

impl AddAssign for ExactSum {
    fn add_assign(&mut self, mut other: Self) {
        if other.mantissa.is_zero() {
            return;
        }
        if self.mantissa.is_zero() || other.exponent < self.exponent {
            std::mem::swap(self, &mut other);
        }
        if !other.mantissa.is_zero() {
            self.mantissa += other.mantissa << (other.exponent - self.exponent);
        }
    }
}

impl fmt::Display for ExactSum {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mantissa.trailing_zeros() {
            None => write!(formatter, "0p0"),
            Some(zeros) => {
                let exponent = self.exponent + zeros as i32;
                write!(formatter, "{:x}p{exponent}", &self.mantissa >> zeros)
            }
        }
    }
}

impl FromStr for ExactSum {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.split_once('p').and_then(|(mantissa, exponent)| {
            Some(Self {
                mantissa: BigInt::parse_bytes(mantissa.as_bytes(), 16)?,
                exponent: exponent.parse().ok()?,
            })
        });
        parsed.ok_or_else(|| Error::new(ErrorKind::Invalid, "A view's stored sum is malformed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: &[f64]) -> Result<f64> {
        let mut sum = ExactSum::default();
        for value in values {
            sum += ExactSum::of(*value);
            sum = sum.to_string().parse()?;
        }
        sum.rounded()
    }

    #[test]
    fn a_value_that_is_taken_out_leaves_no_trace() {
        for small in [0.0, -0.1, 1.0, 5e-324, f64::MIN_POSITIVE, f64::MAX] {
            for large in [1e16, -1e300, f64::MAX, 1e-310] {
                assert_eq!(sum(&[large, small, large, -large, -large]), Ok(small));
            }
        }
    }

    #[test]
    fn the_sum_is_rounded_once() {
        let even = 2_f64.powi(53);
        assert_eq!(sum(&[even, 1.0]), Ok(even));
        assert_eq!(sum(&[-even, -1.0, -1e-300]), Ok(-even - 2.0));
        assert_eq!(sum(&[0.1; 10]), Ok(1.0));
        assert!(sum(&[f64::MAX, f64::MAX]).is_err());
    }
}
