//! Chooses the Arrow types that a Parquet file's columns are read as.
//!
//! A writer may store an Arrow schema in the footer. It is used only for what Parquet's own types
//! cannot express, since its layouts, such as dictionaries, would only make reading slower.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use freshet_types::{Result, bail};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::FileMetaData;
use parquet::schema::types;
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor};

use super::UUID_EXTENSION;

pub fn schema(file: &FileMetaData) -> Result<Schema, ParquetError> {
    let columns = file.schema_descr();
    let inferred = parquet_to_arrow_schema(columns, None)?;
    let mut written = Vec::new();
    // The stored Arrow schema is optional, so one that the library cannot parse is ignored.
    if let Ok(schema) = parquet_to_arrow_schema(columns, file.key_value_metadata()) {
        for field in schema.fields() {
            map_leaves(field, &mut |leaf| {
                written.push(leaf.clone());
                leaf.clone()
            });
        }
    }
    let (mut columns, mut written) = (columns.columns().iter(), written.into_iter());
    let mut refine = |leaf: &Field| match columns.next() {
        Some(column) => refine_leaf(leaf, column, written.next()),
        None => leaf.clone(),
    };
    let fields = inferred.fields().iter().map(|field| {
        let field = map_leaves(field, &mut refine);
        // With view types, rows that share a dictionary's value do not each get a copy of it.
        Field::clone(&field).with_data_type(match field.data_type() {
            DataType::Utf8 => DataType::Utf8View,
            DataType::Binary => DataType::BinaryView,
            other => other.clone(),
        })
    });
    Ok(Schema::new(fields.collect::<Vec<_>>()))
}

/// Refuses a column that the library would read wrongly.
pub fn check(schema: &SchemaDescriptor, columns: &[usize]) -> Result<()> {
    for column in columns
        .iter()
        .map(|at| &schema.root_schema().get_fields()[*at])
    {
        if let Some(kind) = unsupported_type(column) {
            bail!(
                Unsupported,
                "Column '{}' holds a Parquet {kind}, which is not supported; write it as another \
                 type, such as text",
                column.name()
            );
        }
    }
    Ok(())
}

fn unsupported_type(field: &types::Type) -> Option<&'static str> {
    let info = field.get_basic_info();
    match (info.converted_type(), info.logical_type_ref()) {
        // The library drops either the months, or the days and the time.
        (ConvertedType::INTERVAL, _) => Some("INTERVAL"),
        // The library returns the binary encoding instead of the value.
        (_, Some(LogicalType::Variant { .. })) => Some("VARIANT"),
        _ if field.is_group() => field
            .get_fields()
            .iter()
            .find_map(|it| unsupported_type(it)),
        _ => None,
    }
}

fn refine_leaf(leaf: &Field, column: &ColumnDescriptor, written: Option<Field>) -> Field {
    let leaf = leaf.clone();
    if column.physical_type() == Type::INT96 {
        // The library would choose nanoseconds, which wrap around outside the years 1677 to 2262.
        return leaf.with_data_type(DataType::Timestamp(TimeUnit::Microsecond, None));
    }
    if column.logical_type_ref() == Some(&LogicalType::Uuid) {
        return leaf.with_metadata([(UUID_EXTENSION.0.into(), UUID_EXTENSION.1.into())].into());
    }
    let Some(written) = written else {
        return leaf;
    };
    // Parquet stores a duration, or a time in whole seconds, as a bare integer.
    let leaf = match written.data_type().is_temporal() && leaf.data_type().is_integer() {
        true => leaf.with_data_type(written.data_type().clone()),
        false => leaf,
    };
    leaf.with_metadata(written.metadata().clone())
}

/// Applies `map` to the leaf fields, in the order of the file's columns.
fn map_leaves(field: &FieldRef, map: &mut dyn FnMut(&Field) -> Field) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        Struct(members) => Struct(members.iter().map(|it| map_leaves(it, map)).collect()),
        Map(entry, is_sorted) => Map(map_leaves(entry, map), *is_sorted),
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item) => List(map_leaves(item, map)),
        _ => return Arc::new(map(field)),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}
