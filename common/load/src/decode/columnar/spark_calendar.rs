//! Detects Parquet files in which Spark wrote early dates in the Julian calendar.
//!
//! Read in the Gregorian calendar, such a date is up to ten days off, so `0001-01-01` would become
//! `0000-12-30`. Spark itself refuses those dates unless it is told how to read them, and loads
//! refuse them too.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::{cast, min};
use arrow::datatypes::{DataType, Date32Type};
use freshet_types::{Result, bail};
use parquet::file::metadata::{FileMetaData, KeyValue};

/// 1582-10-15, from which the two calendars agree.
const FIRST_GREGORIAN_DAY: i32 = -141_427;
const VERSION_KEY: &str = "org.apache.spark.version";
const LEGACY_KEYS: [&str; 2] = [
    "org.apache.spark.legacyDateTime",
    "org.apache.spark.legacyINT96",
];

/// Whether Spark wrote the file in its legacy calendar. Versions before 3.1 may have done so
/// without marking the file.
pub fn is_legacy(file: &FileMetaData) -> bool {
    let is_old = |version: &str| version.starts_with("2.") || version.starts_with("3.0.");
    let is_sign = |entry: &KeyValue| match entry.key.as_str() {
        VERSION_KEY => entry.value.as_deref().is_some_and(is_old),
        key => LEGACY_KEYS.contains(&key),
    };
    file.key_value_metadata().into_iter().flatten().any(is_sign)
}

pub fn check(batch: &RecordBatch) -> Result<()> {
    for (field, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        if has_early_day(values)? {
            bail!(
                BadValue,
                "Column '{}' has a day before 1582-10-15 in Spark's legacy calendar; write the file \
                 again with Spark 3.1 or later, and the rebase mode CORRECTED",
                field.name()
            );
        }
    }
    Ok(())
}

fn has_early_day(values: &dyn Array) -> Result<bool> {
    let children = match values.data_type() {
        DataType::Date32 | DataType::Timestamp(..) => {
            let days = cast(values, &DataType::Date32)?;
            return Ok(
                min(days.as_primitive::<Date32Type>()).is_some_and(|day| day < FIRST_GREGORIAN_DAY)
            );
        }
        DataType::List(_) => std::slice::from_ref(values.as_list::<i32>().values()),
        DataType::Map(..) => values.as_map().entries().columns(),
        DataType::Struct(_) => values.as_struct().columns(),
        _ => &[],
    };
    (children.iter()).try_fold(false, |found, child| Ok(found || has_early_day(child)?))
}
