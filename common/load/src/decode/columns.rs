//! Batches of typed columns, from Parquet or Arrow. Fields are matched by name.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, NullArray, RecordBatch, StringArray};
use arrow::compute::{cast, max};
use arrow::datatypes::{DataType, Field, Int32Type, Int64Type, Schema, TimeUnit};
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, make_encoder};
use chrono::DateTime;
use freshet_common::value::repeat;
use freshet_common::{Result, TimeZone, bail, error};
use itertools::Itertools;

use super::cells::Cells;
use super::rows::{Batch, Mapper};
use super::{PIECE_BYTES_MAX, Place};
use crate::Slot;

/// The positions in `schema` of the columns that the load uses, in order.
pub fn wanted(schema: &Schema, fields: &[Slot]) -> Result<Vec<usize>> {
    let (mut wanted, mut is_matched) = (Vec::new(), false);
    for slot in fields {
        let (name, columns) = (&slot.column.name, schema.fields().iter());
        let found = columns.positions(|column| slot.column.is_named(column.name()));
        let Ok(found) = found.at_most_one() else {
            bail!(
                AmbiguousColumn,
                "The file has several columns named '{name}'"
            );
        };
        is_matched |= found.is_some();
        wanted.extend(found.filter(|_| slot.is_used()));
    }
    if !is_matched {
        let names = schema
            .fields()
            .iter()
            .map(|column| column.name())
            .join(", ");
        bail!(
            UnknownColumn,
            "None of the file's columns is one of the load's. It has: {names:.500}"
        );
    }
    Ok(wanted.into_iter().sorted().dedup().collect())
}

/// Cuts a batch into slices that stay small when each row gets its own copy of its values.
pub fn slices(batch: &RecordBatch, rows_max: usize) -> impl Iterator<Item = RecordBatch> {
    let rows = batch.num_rows();
    let row_bytes: usize = batch
        .columns()
        .iter()
        .map(|column| value_bytes(column))
        .sum();
    let step = (PIECE_BYTES_MAX / row_bytes.max(1)).clamp(1, rows_max);
    (0..rows)
        .step_by(step)
        .map(move |start| batch.slice(start, step.min(rows - start)))
}

/// The longest value if rows share their values, or else the average.
fn value_bytes(array: &dyn Array) -> usize {
    let longest = |values: &dyn Array| {
        let lengths = arrow::compute::kernels::length::length(values).ok()?;
        let lengths = cast(&lengths, &DataType::Int32).ok()?;
        usize::try_from(max(lengths.as_primitive::<Int32Type>())?).ok()
    };
    let shared = match array.data_type() {
        DataType::Utf8View | DataType::BinaryView => longest(array),
        DataType::Dictionary(..) => longest(array.as_any_dictionary().values()),
        DataType::RunEndEncoded(..) => longest(array.as_any_ree().values()),
        _ => None,
    };
    shared.unwrap_or(array.get_buffer_memory_size().min(PIECE_BYTES_MAX << 4) / array.len().max(1))
}

pub fn decode(batch: &RecordBatch, first_row: u64, mapper: &Mapper) -> Result<Batch> {
    let (rows, zone) = (batch.num_rows(), mapper.mapping.time_zone.parse()?);
    let (mut cells, mut fields) = (Cells::idle(mapper), Vec::<ArrayRef>::new());
    for (index, slot) in mapper.mapping.fields().iter().enumerate() {
        let mut columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let found = columns.find(|(field, _)| slot.column.is_named(field.name()));
        let plain = found.map(|(_, values)| plain(values, zone)).transpose();
        let name = &slot.column.name;
        let plain =
            plain.map_err(|cause| error!(BadValue, "Column '{name}' cannot be read: {cause}"));
        fields.push(match plain? {
            _ if !slot.is_used() => Arc::new(NullArray::new(rows)),
            None => repeat(slot.default.as_deref(), slot.column.column_type, rows)?,
            Some(values) if *values.data_type() == DataType::LargeBinary => {
                cells.open(index, rows);
                for (row, bytes) in values.as_binary::<i64>().iter().enumerate() {
                    match bytes.map(str::from_utf8) {
                        None => cells.push_null(index),
                        Some(Ok(text)) => cells.push_text(row, index, text),
                        Some(Err(_)) => cells.push_undecodable(row, index),
                    }
                }
                cells.close(index, rows)
            }
            Some(values) => mapper.fit(&values, index, &mut cells)?,
        });
    }
    let places: Vec<_> = (first_row..).take(rows).map(Place::Row).collect();
    mapper.finish(fields, cells, &places)
}

/// The values in a type that converts as SQL's do, or as `LargeBinary`.
fn plain(values: &ArrayRef, zone: TimeZone) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    match values.data_type() {
        Dictionary(_, inner) => plain(&cast(values, inner)?, zone),
        RunEndEncoded(_, inner) => plain(&cast(values, inner.data_type())?, zone),
        Binary | BinaryView | FixedSizeBinary(_) => cast(values, &LargeBinary),
        Timestamp(unit, Some(_)) => local_times(values, *unit, zone),
        nested if nested.is_nested() => as_json(values),
        _ => Ok(values.clone()),
    }
}

/// Instants, as a clock in `zone` shows them.
fn local_times(values: &ArrayRef, unit: TimeUnit, zone: TimeZone) -> Result<ArrayRef, ArrowError> {
    let per_second = match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    };
    // One that is centuries beyond any column's range stays as it is, to be refused.
    let shift = |ticks: i64| {
        let seconds = ticks.div_euclid(per_second);
        let instant = DateTime::from_timestamp(seconds, 0).filter(|_| seconds.abs() < 1 << 39)?;
        ticks.checked_add((zone.local(instant).and_utc().timestamp() - seconds) * per_second)
    };
    let ticks = cast(values, &DataType::Int64)?;
    let ticks = ticks.as_primitive::<Int64Type>();
    let local: Int64Array = ticks.unary(|ticks| shift(ticks).unwrap_or(ticks));
    cast(&local, &DataType::Timestamp(unit, None))
}

/// Lists, structs and maps, as JSON text.
fn as_json(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let field = Arc::new(Field::new("", values.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(&field, values, &options)?;
    let text = |row| {
        (!encoder.is_null(row)).then(|| {
            let mut bytes = Vec::new();
            encoder.encode(row, &mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        })
    };
    Ok(Arc::new(StringArray::from_iter(
        (0..values.len()).map(text),
    )))
}
