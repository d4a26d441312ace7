//! Binds CAST and CONVERT.

use arrow::datatypes::DataType as ArrowType;
use freshet_functions::convert;
use freshet_types::schema::ColumnType;
use sqlparser::ast::DataType;

use crate::error::{Result, unsupported};
use crate::typed::TypedExpr;

pub fn cast(value: TypedExpr, target: &DataType) -> Result<TypedExpr> {
    let declared = match target {
        DataType::Unsigned | DataType::UnsignedInteger => {
            return value.map(|value| convert(value, &ArrowType::UInt64));
        }
        // Text already compares by bytes, so BINARY needs no type of its own.
        DataType::Binary(None) => ColumnType::String,
        other => freshet_syntax::cast_target_type(other)?,
    };
    Ok(TypedExpr {
        // The length is dropped, since it counts characters in a cast but bytes in a column type.
        declared: Some(match declared {
            ColumnType::Char { .. } | ColumnType::Varchar { .. } => ColumnType::String,
            other => other,
        }),
        ..value.map(|value| freshet_functions::cast(value, declared))?
    })
}

pub fn to_character_set(value: TypedExpr, name: &str) -> Result<TypedExpr> {
    match name.to_ascii_lowercase().as_str() {
        "utf8" | "utf8mb3" | "utf8mb4" => value.map(|value| convert(value, &ArrowType::Utf8)),
        _ => unsupported(format_args!("The character set {name}")),
    }
}
