//! Converts lists, structs and maps from Parquet or Arrow to JSON text.
//!
//! Arrow's encoder does the work, except for the types that it would refuse or change. A value that
//! has no JSON form makes its row's text invalid JSON, so only that row is refused.

use std::sync::Arc;

use arrow::array::{Array, AsArray, LargeBinaryArray, LargeBinaryBuilder, MapArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};

use super::binary_as_text;

type Result<T> = std::result::Result<T, ArrowError>;

pub fn to_json(field: &FieldRef, values: &dyn Array) -> Result<LargeBinaryArray> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let options = options.with_encoder_factory(Arc::new(EncoderOverrides));
    let mut encoder = make_encoder(field, values, &options)?;
    Ok(encode_each(values, |row, out| encoder.encode(row, out)))
}

#[derive(Debug)]
struct EncoderOverrides;

impl EncoderFactory for EncoderOverrides {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        values: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>> {
        use DataType::*;
        let encoded = match values.data_type() {
            // The library overlooks a NULL among a dictionary's values.
            Dictionary(_, inner) => to_json(field, &cast(values, inner)?)?,
            // The library would write bytes as hex digits.
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => {
                let texts = cast(&binary_as_text(item_field(field), values)?, &LargeBinary)?;
                let texts = texts.as_binary::<i64>();
                encode_each(values, |row, out| write_string(texts.value(row), out))
            }
            // The library accepts only strings as keys.
            Map(..) => encode_maps(values.as_map())?,
            // The library would write `null` for NaN and infinity.
            Float16 | Float32 | Float64 => {
                let floats = cast(values, &Float64)?;
                let floats = floats.as_primitive::<Float64Type>();
                if floats.iter().flatten().all(f64::is_finite) {
                    return Ok(None);
                }
                encode_each(values, |row, out| {
                    out.extend(format!("{:?}", floats.value(row)).bytes())
                })
            }
            _ => return Ok(None),
        };
        let nulls = encoded.nulls().cloned();
        Ok(Some(NullableEncoder::new(
            Box::new(Preencoded(encoded)),
            nulls,
        )))
    }
}

/// Returns the field of a list's items, because the library passes the list's own field with them.
fn item_field(field: &FieldRef) -> &FieldRef {
    use DataType::*;
    match field.data_type() {
        List(item) | LargeList(item) | FixedSizeList(item, _) => item_field(item),
        _ => field,
    }
}

struct Preencoded(LargeBinaryArray);

impl Encoder for Preencoded {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0.value(row));
    }
}

fn encode_maps(maps: &MapArray) -> Result<LargeBinaryArray> {
    // A slice of a map array still holds all the entries, so encode only those in the slice.
    let offsets = maps.value_offsets();
    let (first, end) = (offsets[0], offsets[maps.len()]);
    let entries = maps.entries().slice(first as usize, (end - first) as usize);
    let keys = to_json(&entries.fields()[0], entries.column(0))?;
    let values = to_json(&entries.fields()[1], entries.column(1))?;
    Ok(encode_each(maps, |row, out| {
        out.push(b'{');
        for entry in offsets[row]..offsets[row + 1] {
            if entry > offsets[row] {
                out.push(b',');
            }
            let entry = (entry - first) as usize;
            match keys.value(entry) {
                string @ [b'"', ..] => out.extend_from_slice(string),
                other => write_string(other, out),
            }
            out.push(b':');
            out.extend_from_slice(match values.is_null(entry) {
                true => b"null",
                false => values.value(entry),
            });
        }
        out.push(b'}');
    }))
}

fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    match str::from_utf8(bytes) {
        Ok(text) => serde_json::to_writer(out, text).expect("writing to memory cannot fail"),
        Err(_) => out.extend_from_slice(bytes),
    }
}

fn encode_each(
    values: &dyn Array,
    mut encode: impl FnMut(usize, &mut Vec<u8>),
) -> LargeBinaryArray {
    let (nulls, mut texts, mut text) = (
        values.logical_nulls(),
        LargeBinaryBuilder::new(),
        Vec::new(),
    );
    for row in 0..values.len() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            texts.append_null();
        } else {
            text.clear();
            encode(row, &mut text);
            texts.append_value(&text);
        }
    }
    texts.finish()
}
