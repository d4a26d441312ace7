//! Converts an array of any type, such as a query's result, to a column's type.
//!
//! The rule is that a value converts as its text would. Common pairs of types have a vectorised
//! fast path. If that meets a value that does not fit, the slow path through text finds and reports
//! it.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Date32Array, Int64Array, UInt32Array, new_null_array,
};
use arrow::compute::{CastOptions, cast, cast_with_options, max, min, take};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int64Type,
};

use super::builder::{DAYS, round_to_ticks};
use super::text::{SECONDS_PER_DAY, ticks_per_second};
use super::{ColumnBuilder, TextFormatter};
use crate::schema::{Column, ColumnType};
use crate::{Error, Result, bail};

/// Converts the values to the column's type, or fails with the error of the first that does not
/// fit. NULL always fits: the caller checks NOT NULL.
pub fn convert(array: &ArrayRef, column: &Column) -> Result<ArrayRef> {
    if array.logical_null_count() == array.len() {
        return Ok(new_null_array(&column.column_type.arrow(), array.len()));
    }
    match fast_path(array, column.column_type) {
        Some(converted) => Ok(converted),
        None => through_text(array, column),
    }
}

/// A column of `rows` copies of the value that `text` stands for, or of NULL.
pub fn repeat(text: Option<&str>, column_type: ColumnType, rows: usize) -> Result<ArrayRef> {
    let Some(text) = text else {
        return Ok(new_null_array(&column_type.arrow(), rows));
    };
    let mut builder = ColumnBuilder::new(column_type, 1);
    builder
        .push_text(text)
        .map_err(|cause| cause.type_error(column_type, text))?;
    let value = builder.finish();
    if let Some(strings) = value.as_string_opt::<i32>()
        && i32::try_from(strings.value(0).len().saturating_mul(rows)).is_err()
    {
        bail!(
            LimitExceeded,
            "{rows} copies of a value of {} bytes exceed the 2 GiB that a batch holds",
            text.len()
        );
    }
    Ok(take(&value, &UInt32Array::from_value(0, rows), None)?)
}

pub(super) fn through_text(array: &ArrayRef, column: &Column) -> Result<ArrayRef> {
    // As JSON, a boolean is `true` or `false`, and not 1 or 0.
    let array = match (array.data_type(), column.column_type) {
        (DataType::Boolean, ColumnType::Json) => &cast(array, &DataType::Utf8)?,
        _ => array,
    };
    let formatter = TextFormatter::new(array, None).map_err(|error| {
        Error::new(error.kind, format!("{error}, for column '{}'", column.name))
    })?;
    let nulls = array.logical_nulls();
    let mut builder = ColumnBuilder::new(column.column_type, array.len());
    let mut text = String::new();
    for row in 0..array.len() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            builder.push_null();
        } else {
            text.clear();
            formatter.write(row, &mut text);
            builder
                .push_text(&text)
                .map_err(|cause| cause.error(column, &text))?;
        }
    }
    Ok(builder.finish())
}

fn fast_path(array: &ArrayRef, target: ColumnType) -> Option<ArrayRef> {
    use DataType::{Boolean, Date32, Decimal128, Decimal256, LargeUtf8, Timestamp, Utf8, Utf8View};

    let source = array.data_type();
    let whole = source.is_integer() || matches!(source, Decimal128(_, 0));
    let castable = match (target, source) {
        (ColumnType::Date | ColumnType::DateTime { .. }, Timestamp(unit, _)) => {
            return from_timestamps(array, ticks_per_second(*unit), target);
        }
        // Arrow's cast of this type to a narrower integer can drop high bits without an error.
        (_, Decimal256(_, scale)) => target == ColumnType::LargeInt && *scale == 0,
        (ColumnType::Boolean, Boolean) | (ColumnType::Date, Date32) => true,
        (ColumnType::Float | ColumnType::Double, _) => source.is_integer() || source.is_floating(),
        (ColumnType::Decimal { .. }, _) => whole || matches!(source, Decimal128(..)),
        (ColumnType::Json, _) => false,
        (_, Utf8 | LargeUtf8 | Utf8View) => target.bytes_max().is_some(),
        _ => whole && target.integer_bits().is_some(),
    };
    // Arrow trusts a decimal's precision when it casts, and arithmetic may have outgrown it.
    if !castable || !within_precision(array) {
        return None;
    }
    let strict = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let converted = cast_with_options(array, &target.arrow(), &strict).ok()?;
    fits(&converted, target).then_some(converted)
}

fn within_precision(array: &ArrayRef) -> bool {
    match *array.data_type() {
        DataType::Decimal128(precision, _) => array
            .as_primitive::<Decimal128Type>()
            .validate_decimal_precision(precision)
            .is_ok(),
        DataType::Decimal256(precision, _) => array
            .as_primitive::<Decimal256Type>()
            .validate_decimal_precision(precision)
            .is_ok(),
        _ => true,
    }
}

/// Checks the limits that a column type has beyond those of its Arrow type.
fn fits(array: &ArrayRef, target: ColumnType) -> bool {
    match target {
        ColumnType::LargeInt => {
            let values = array.as_primitive::<Decimal256Type>();
            values
                .iter()
                .flatten()
                .all(|value| value.to_i128().is_some())
        }
        ColumnType::Float => array
            .as_primitive::<Float32Type>()
            .iter()
            .flatten()
            .all(f32::is_finite),
        ColumnType::Double => array
            .as_primitive::<Float64Type>()
            .iter()
            .flatten()
            .all(f64::is_finite),
        ColumnType::Date => {
            let days = array.as_primitive::<Date32Type>();
            [min(days), max(days)]
                .iter()
                .flatten()
                .all(|day| DAYS.contains(day))
        }
        _ => target.bytes_max().is_none_or(|bytes_max| {
            let mut lengths = array.as_string::<i32>().offsets().lengths();
            lengths.all(|length| length <= bytes_max as usize)
        }),
    }
}

fn from_timestamps(array: &ArrayRef, per_second: i64, target: ColumnType) -> Option<ArrayRef> {
    let ticks = cast(array, &DataType::Int64).ok()?;
    let ticks = ticks.as_primitive::<Int64Type>();
    let ColumnType::DateTime { precision } = target else {
        let day = |tick: i64| i32::try_from(tick.div_euclid(per_second * SECONDS_PER_DAY));
        let days: Date32Array = ticks.try_unary(day).ok()?;
        let days: ArrayRef = Arc::new(days);
        return fits(&days, target).then_some(days);
    };
    let round = |tick: i64| {
        let nanoseconds = tick.rem_euclid(per_second) * (1_000_000_000 / per_second);
        round_to_ticks(tick.div_euclid(per_second), nanoseconds as u32, precision)
    };
    if *array.data_type() == target.arrow() && per_second == 10_i64.pow(precision.into()) {
        let in_range = [min(ticks), max(ticks)]
            .into_iter()
            .flatten()
            .all(|tick| round(tick).is_some());
        return in_range.then(|| array.clone());
    }
    let rounded: Int64Array = ticks.try_unary(|tick| round(tick).ok_or(())).ok()?;
    cast(&rounded, &target.arrow()).ok()
}
