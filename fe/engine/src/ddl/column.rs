//! The rules for columns, which CREATE TABLE and ALTER TABLE share.

use freshet_syntax::ColumnDefinition;
use freshet_types::schema::{
    BinlogRecording, Column, ColumnDefault, ColumnType, DELETE_SIGN, TableSchema,
};
use freshet_types::{ColumnId, Result, bail, error, value};
use itertools::Itertools;

use crate::catalog::{COMMIT_TSO, ROW_HASH, ROW_LSN, ROW_TABLET, ROW_TSO, SEQUENCE_COLUMN};

const NAME_CHARS_MAX: usize = 256;

const HIDDEN_NAMES: [&str; 7] = [
    DELETE_SIGN,
    SEQUENCE_COLUMN,
    COMMIT_TSO,
    ROW_TABLET,
    ROW_TSO,
    ROW_LSN,
    ROW_HASH,
];
/// Reads of a binlog or a stream add columns whose names start like this.
const RECORD_PREFIXES: [&str; 2] = ["__DORIS_", "__BEFORE__"];

pub fn new_column(id: ColumnId, definition: &ColumnDefinition) -> Result<Column> {
    let column = Column {
        nullable: definition.nullable,
        default: definition.default.clone(),
        comment: definition.comment.clone(),
        ..Column::new(id, &definition.name, definition.column_type)
    };
    let refuse = |cause| {
        error!(
            BadDefault,
            "Invalid default value for '{}': {cause}", column.name
        )
    };
    match &column.default {
        ColumnDefault::Null => {}
        ColumnDefault::Literal(text) => {
            let mut builder = value::ColumnBuilder::new(column.column_type, 1);
            let converted = builder.push_text(text);
            converted
                .map_err(|cause| refuse(cause.type_error(column.column_type, text).message))?;
        }
        _ if column.column_type.is_temporal() => {}
        _ => {
            return Err(refuse(
                "only a DATE or DATETIME can default to the current time".to_owned(),
            ));
        }
    }
    Ok(column)
}

/// Checks a table's columns as a whole.
pub fn check_columns(schema: &TableSchema, columns_max: usize) -> Result<()> {
    if schema.visible().count() > columns_max {
        bail!(
            LimitExceeded,
            "Too many columns: the limit is {columns_max} ('columns_max')"
        );
    }
    if let Some(column) = schema
        .visible()
        .duplicates_by(|column| column.name.to_lowercase())
        .next()
    {
        bail!(
            DuplicateColumn,
            "Duplicate column name '{}': it already exists",
            column.name
        );
    }
    for Column { name, .. } in schema.visible() {
        if name.trim().is_empty() || name.chars().count() > NAME_CHARS_MAX {
            bail!(
                Invalid,
                "Incorrect column name '{name}': it must have 1 to {NAME_CHARS_MAX} characters"
            );
        }
        let upper = name.to_uppercase();
        let has_record_prefix = RECORD_PREFIXES
            .iter()
            .any(|prefix| upper.starts_with(prefix));
        if HIDDEN_NAMES.contains(&&*upper)
            || has_record_prefix && schema.recording != BinlogRecording::Off
        {
            bail!(
                Invalid,
                "Column name '{name}' is reserved for a hidden column"
            );
        }
    }
    Ok(())
}

/// A materialized view is exempt, since its key is whatever its query groups by.
pub fn check_key_types(schema: &TableSchema) -> Result<()> {
    for key in schema.keys() {
        use ColumnType::{Double, Float, Json, String};
        if matches!(key.column_type, Float | Double | String | Json) {
            bail!(
                Invalid,
                "Key column '{}' cannot be {}: a key is never FLOAT, DOUBLE, STRING or JSON",
                key.name,
                key.column_type
            );
        }
    }
    Ok(())
}

/// Whether every value of type `from` is also a value of type `to`.
pub fn widens(from: ColumnType, to: ColumnType) -> bool {
    use ColumnType::*;
    match (from, to) {
        _ if from == to => true,
        (TinyInt | SmallInt, Float) | (TinyInt | SmallInt | Int | Float, Double) => true,
        (Date, DateTime { .. }) => true,
        (DateTime { precision: from }, DateTime { precision: to }) => from <= to,
        (Char { .. }, Char { .. }) | (Char { .. } | Varchar { .. }, Varchar { .. } | String) => {
            from.bytes_max() <= to.bytes_max()
        }
        (
            Decimal { precision, scale },
            Decimal {
                precision: wider,
                scale: finer,
            },
        ) => scale <= finer && precision - scale <= wider - finer,
        (_, Decimal { precision, scale }) => from.integer_bits().is_some_and(|bits| {
            let digits = (1_u128 << (bits - 1)).ilog10() + 1;
            digits <= u32::from(precision - scale)
        }),
        _ => from
            .integer_bits()
            .zip(to.integer_bits())
            .is_some_and(|(from, to)| from <= to),
    }
}
