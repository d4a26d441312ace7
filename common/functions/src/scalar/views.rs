//! The functions that the planner uses to maintain materialized views.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use freshet_types::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::function::rows::{Nullable, Real, Text};
use crate::function::{BatchCall, SqlFunction};
use crate::value::exact_sum::ExactSum;

pub(super) fn functions() -> Vec<SqlFunction> {
    vec![
        SqlFunction::new("row_hash", 1..=usize::MAX, |_| Ok(DataType::Int64), hash),
        function!("exact_sum_add", |one: Nullable<Text>,
                                    other: Nullable<Text>|
         -> Result<Text> {
            add([one, other])
        }),
        function!("exact_sum_value", |sum: Text| -> Result<Real> {
            sum.parse().and_then(|sum: ExactSum| sum.rounded())
        }),
    ]
}

/// NULL counts as zero.
fn add(texts: [Option<&str>; 2]) -> Result<String> {
    let mut sum = ExactSum::default();
    for text in texts.into_iter().flatten() {
        sum += text.parse()?;
    }
    Ok(sum.to_string())
}

/// The hashes are stored. If they ever change, a view fails to find the rows that it must remove,
/// and rebuilds itself.
fn hash(call: &BatchCall) -> Result<ArrayRef> {
    let mut hashes = vec![0; call.rows];
    for values in &call.arguments {
        let converter = RowConverter::new(vec![SortField::new(values.data_type().clone())])?;
        let encoded = converter.convert_columns(std::slice::from_ref(values))?;
        for (row, hash) in hashes.iter_mut().enumerate() {
            let value = encoded.row(if values.len() == 1 { 0 } else { row });
            *hash = xxh3_64_with_seed(value.as_ref(), *hash);
        }
    }
    let hashes = hashes.into_iter().map(u64::cast_signed);
    Ok(Arc::new(Int64Array::from_iter_values(hashes)))
}
