//! Builds a column from text, refusing each value that does not fit its type.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanBuilder, Date32Builder, Decimal128Builder, Decimal256Builder, Float32Builder,
    Float64Builder, Int8Builder, Int16Builder, Int32Builder, Int64Builder, PrimitiveBuilder,
    StringBuilder,
};
use arrow::compute::cast;
use arrow::datatypes::{ArrowPrimitiveType, DataType, i256};

use super::text::SECONDS_PER_DAY;
use super::{ConversionError, json, parse};
use crate::schema::{ColumnType, STRING_BYTES_MAX};

/// The dates from 0000-01-01 to 9999-12-31, as days since 1970.
pub(super) const DAYS: RangeInclusive<i32> = -719_528..=2_932_896;

/// Builds one column of a batch. It holds at most 2 GiB of text.
pub struct ColumnBuilder(TypedBuilder);

enum TypedBuilder {
    Boolean(BooleanBuilder),
    TinyInt(Int8Builder),
    SmallInt(Int16Builder),
    Int(Int32Builder),
    BigInt(Int64Builder),
    LargeInt(Decimal256Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    Decimal {
        values: Decimal128Builder,
        scale: u8,
        bound: u128,
    },
    Date(Date32Builder),
    DateTime {
        ticks: Int64Builder,
        precision: u8,
    },
    Text {
        values: StringBuilder,
        bytes_max: usize,
    },
    Json(StringBuilder),
}

impl ColumnBuilder {
    /// Allocates space for `capacity` rows.
    pub fn new(column_type: ColumnType, capacity: usize) -> Self {
        fn primitive<T: ArrowPrimitiveType>(
            data_type: DataType,
            rows: usize,
        ) -> PrimitiveBuilder<T> {
            PrimitiveBuilder::with_capacity(rows).with_data_type(data_type)
        }
        let arrow = column_type.arrow();
        let strings = || StringBuilder::with_capacity(capacity, capacity * 8);
        let text = |bytes: u32| TypedBuilder::Text {
            values: strings(),
            bytes_max: bytes as usize,
        };
        Self(match column_type {
            ColumnType::Boolean => TypedBuilder::Boolean(BooleanBuilder::with_capacity(capacity)),
            ColumnType::TinyInt => TypedBuilder::TinyInt(primitive(arrow, capacity)),
            ColumnType::SmallInt => TypedBuilder::SmallInt(primitive(arrow, capacity)),
            ColumnType::Int => TypedBuilder::Int(primitive(arrow, capacity)),
            ColumnType::BigInt => TypedBuilder::BigInt(primitive(arrow, capacity)),
            ColumnType::LargeInt => TypedBuilder::LargeInt(primitive(arrow, capacity)),
            ColumnType::Float => TypedBuilder::Float(primitive(arrow, capacity)),
            ColumnType::Double => TypedBuilder::Double(primitive(arrow, capacity)),
            ColumnType::Decimal { precision, scale } => TypedBuilder::Decimal {
                values: primitive(arrow, capacity),
                scale,
                bound: 10_u128.pow(precision.into()),
            },
            ColumnType::Date => TypedBuilder::Date(primitive(arrow, capacity)),
            ColumnType::DateTime { precision } => TypedBuilder::DateTime {
                ticks: Int64Builder::with_capacity(capacity),
                precision,
            },
            ColumnType::Char { bytes } | ColumnType::Varchar { bytes } => text(bytes),
            ColumnType::String => text(STRING_BYTES_MAX),
            ColumnType::Json => TypedBuilder::Json(strings()),
        })
    }

    /// Parses `text` and appends its value. On an error, nothing is appended.
    pub fn push_text(&mut self, text: &str) -> Result<(), ConversionError> {
        match &mut self.0 {
            TypedBuilder::Boolean(values) => values.append_value(parse_boolean(text)?),
            TypedBuilder::TinyInt(values) => values.append_value(parse_exact(text, 0)?),
            TypedBuilder::SmallInt(values) => values.append_value(parse_exact(text, 0)?),
            TypedBuilder::Int(values) => values.append_value(parse_exact(text, 0)?),
            TypedBuilder::BigInt(values) => values.append_value(parse_exact(text, 0)?),
            TypedBuilder::LargeInt(values) => {
                values.append_value(i256::from_i128(parse_exact(text, 0)?))
            }
            TypedBuilder::Float(values) => values.append_value(parse_float(text)?),
            TypedBuilder::Double(values) => values.append_value(parse_float(text)?),
            TypedBuilder::Decimal {
                values,
                scale,
                bound,
            } => {
                let value: i128 = parse_exact(text, *scale)?;
                if value.unsigned_abs() >= *bound {
                    return Err(ConversionError::OutOfRange);
                }
                values.append_value(value);
            }
            TypedBuilder::Date(values) => values.append_value(
                parse::date(text)
                    .ok_or(ConversionError::BadTime)?
                    .to_epoch_days(),
            ),
            TypedBuilder::DateTime { ticks, precision } => {
                let moment = parse::datetime(text)
                    .ok_or(ConversionError::BadTime)?
                    .and_utc();
                let rounded = round_to_ticks(
                    moment.timestamp(),
                    moment.timestamp_subsec_nanos(),
                    *precision,
                );
                ticks.append_value(rounded.ok_or(ConversionError::OutOfRange)?);
            }
            TypedBuilder::Text { values, bytes_max } => {
                values.append_value(check_length(text, *bytes_max)?)
            }
            TypedBuilder::Json(values) => {
                let bytes_max = STRING_BYTES_MAX as usize;
                let normal = json::normalize(check_length(text, bytes_max)?)
                    .ok_or(ConversionError::BadJson)?;
                values.append_value(check_length(&normal, bytes_max)?);
            }
        }
        Ok(())
    }

    pub fn push_null(&mut self) {
        match &mut self.0 {
            TypedBuilder::Boolean(values) => values.append_null(),
            TypedBuilder::TinyInt(values) => values.append_null(),
            TypedBuilder::SmallInt(values) => values.append_null(),
            TypedBuilder::Int(values) => values.append_null(),
            TypedBuilder::BigInt(values) | TypedBuilder::DateTime { ticks: values, .. } => {
                values.append_null()
            }
            TypedBuilder::LargeInt(values) => values.append_null(),
            TypedBuilder::Float(values) => values.append_null(),
            TypedBuilder::Double(values) => values.append_null(),
            TypedBuilder::Decimal { values, .. } => values.append_null(),
            TypedBuilder::Date(values) => values.append_null(),
            TypedBuilder::Text { values, .. } | TypedBuilder::Json(values) => values.append_null(),
        }
    }

    /// The values so far, in the column's Arrow type. The builder is left empty.
    pub fn finish(&mut self) -> ArrayRef {
        match &mut self.0 {
            TypedBuilder::Boolean(values) => Arc::new(values.finish()),
            TypedBuilder::TinyInt(values) => Arc::new(values.finish()),
            TypedBuilder::SmallInt(values) => Arc::new(values.finish()),
            TypedBuilder::Int(values) => Arc::new(values.finish()),
            TypedBuilder::BigInt(values) => Arc::new(values.finish()),
            TypedBuilder::LargeInt(values) => Arc::new(values.finish()),
            TypedBuilder::Float(values) => Arc::new(values.finish()),
            TypedBuilder::Double(values) => Arc::new(values.finish()),
            TypedBuilder::Decimal { values, .. } => Arc::new(values.finish()),
            TypedBuilder::Date(values) => Arc::new(values.finish()),
            TypedBuilder::DateTime { ticks, precision } => {
                let column_type = ColumnType::DateTime {
                    precision: *precision,
                };
                cast(&ticks.finish(), &column_type.arrow()).expect("timestamps are 64-bit integers")
            }
            TypedBuilder::Text { values, .. } | TypedBuilder::Json(values) => {
                Arc::new(values.finish())
            }
        }
    }
}

/// Rounds a time to `precision` fractional digits, and returns it in the Arrow unit of a DATETIME
/// with that precision. Returns `None` if it falls outside the years 0000 to 9999.
#[inline]
pub(super) fn round_to_ticks(seconds: i64, nanoseconds: u32, precision: u8) -> Option<i64> {
    let unit_digits = u32::from(precision).next_multiple_of(3);
    let step = 10_u32.pow(9 - u32::from(precision));
    let fraction = (nanoseconds + step / 2) / step * step / 10_u32.pow(9 - unit_digits);
    let per_second = 10_i64.pow(unit_digits);
    let ticks = seconds
        .checked_mul(per_second)?
        .checked_add(fraction.into())?;
    let day = i32::try_from(ticks.div_euclid(per_second * SECONDS_PER_DAY)).ok()?;
    DAYS.contains(&day).then_some(ticks)
}

fn parse_boolean(text: &str) -> Result<bool, ConversionError> {
    match text.trim_ascii() {
        word if word == "1" || word.eq_ignore_ascii_case("true") => Ok(true),
        word if word == "0" || word.eq_ignore_ascii_case("false") => Ok(false),
        number => match parse_float::<f64>(number)? {
            1.0 => Ok(true),
            0.0 => Ok(false),
            _ => Err(ConversionError::OutOfRange),
        },
    }
}

#[inline]
fn parse_exact<T: TryFrom<i128>>(text: &str, scale: u8) -> Result<T, ConversionError> {
    let value = match parse::short_decimal(text, scale) {
        Some(value) => value.into(),
        None => parse::scaled(text, scale.into())?
            .to_i128()
            .ok_or(ConversionError::OutOfRange)?,
    };
    T::try_from(value).map_err(|_| ConversionError::OutOfRange)
}

fn parse_float<T: FromStr + Into<f64> + Copy>(text: &str) -> Result<T, ConversionError> {
    match text.trim_ascii().parse::<T>() {
        Ok(value) if value.into().is_finite() => Ok(value),
        // Rust also reads the words `inf` and `nan`, which are not numbers in SQL.
        Ok(_) if text.bytes().any(|byte| byte.is_ascii_digit()) => Err(ConversionError::OutOfRange),
        _ => Err(ConversionError::BadValue),
    }
}

#[inline]
fn check_length(text: &str, bytes_max: usize) -> Result<&str, ConversionError> {
    if text.len() <= bytes_max {
        Ok(text)
    } else {
        Err(ConversionError::TooLong)
    }
}
