//! Column types, columns, and the part of a table's definition that backends need.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};
use chrono::{NaiveDateTime, SubsecRound};
use serde::{Deserialize, Serialize};

use crate::{ColumnId, Error, Result, error};

/// The pseudo-column that a write to a Unique Key table sets in order to delete a row's key.
pub const DELETE_SIGN: &str = "__DORIS_DELETE_SIGN__";

pub const CHAR_BYTES_MAX: u32 = 255;
pub const VARCHAR_BYTES_MAX: u32 = 65_533;
pub const STRING_BYTES_MAX: u32 = 1 << 20;
pub const DECIMAL_PRECISION_MAX: u8 = 38;
pub const DATETIME_PRECISION_MAX: u8 = 6;

/// The largest LARGEINT has 39 digits, one more than `Decimal128` allows.
pub const LARGEINT_TYPE: DataType = DataType::Decimal256(39, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ColumnType {
    Boolean,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    LargeInt,
    Float,
    Double,
    Decimal { precision: u8, scale: u8 },
    Date,
    DateTime { precision: u8 },
    Char { bytes: u32 },
    Varchar { bytes: u32 },
    String,
    Json,
}

impl ColumnType {
    /// The Arrow type that holds this type's values in batches.
    pub fn arrow(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::TinyInt => DataType::Int8,
            Self::SmallInt => DataType::Int16,
            Self::Int => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::LargeInt => LARGEINT_TYPE,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(precision, scale as i8),
            Self::Date => DataType::Date32,
            Self::DateTime { precision: 0 } => DataType::Timestamp(TimeUnit::Second, None),
            Self::DateTime { precision: 1..=3 } => DataType::Timestamp(TimeUnit::Millisecond, None),
            Self::DateTime { .. } => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Char { .. } | Self::Varchar { .. } | Self::String | Self::Json => DataType::Utf8,
        }
    }

    /// The column type that can store values of an Arrow type, if there is one.
    pub fn for_arrow_type(data_type: &DataType) -> Option<Self> {
        Some(match data_type {
            DataType::Boolean => Self::Boolean,
            DataType::Null | DataType::Int8 => Self::TinyInt,
            DataType::Int16 | DataType::UInt8 => Self::SmallInt,
            DataType::Int32 | DataType::UInt16 => Self::Int,
            DataType::Int64 | DataType::UInt32 => Self::BigInt,
            DataType::UInt64 | DataType::Decimal256(_, 0) => Self::LargeInt,
            DataType::Float32 => Self::Float,
            DataType::Float64 => Self::Double,
            DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => {
                Self::Decimal {
                    precision: DECIMAL_PRECISION_MAX.min(*precision),
                    scale: DECIMAL_PRECISION_MAX.min(u8::try_from(*scale).ok()?),
                }
            }
            DataType::Date32 => Self::Date,
            DataType::Timestamp(TimeUnit::Second, _) => Self::DateTime { precision: 0 },
            DataType::Timestamp(TimeUnit::Millisecond, _) => Self::DateTime { precision: 3 },
            DataType::Timestamp(..) => Self::DateTime { precision: 6 },
            DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => Self::String,
            _ => return None,
        })
    }

    /// The longest value of a text type, in UTF-8 bytes.
    pub fn bytes_max(self) -> Option<u32> {
        match self {
            Self::Char { bytes } | Self::Varchar { bytes } => Some(bytes),
            Self::String | Self::Json => Some(STRING_BYTES_MAX),
            _ => None,
        }
    }

    /// The width of an integer type.
    pub fn integer_bits(self) -> Option<u32> {
        match self {
            Self::TinyInt => Some(8),
            Self::SmallInt => Some(16),
            Self::Int => Some(32),
            Self::BigInt => Some(64),
            Self::LargeInt => Some(128),
            _ => None,
        }
    }

    pub fn is_temporal(self) -> bool {
        matches!(self, Self::Date | Self::DateTime { .. })
    }
}

/// Formats the type as `DESC` and `SHOW CREATE TABLE` print it.
impl fmt::Display for ColumnType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean => write!(formatter, "boolean"),
            Self::TinyInt => write!(formatter, "tinyint"),
            Self::SmallInt => write!(formatter, "smallint"),
            Self::Int => write!(formatter, "int"),
            Self::BigInt => write!(formatter, "bigint"),
            Self::LargeInt => write!(formatter, "largeint"),
            Self::Float => write!(formatter, "float"),
            Self::Double => write!(formatter, "double"),
            Self::Decimal { precision, scale } => write!(formatter, "decimal({precision},{scale})"),
            Self::Date => write!(formatter, "date"),
            Self::DateTime { precision: 0 } => write!(formatter, "datetime"),
            Self::DateTime { precision } => write!(formatter, "datetime({precision})"),
            Self::Char { bytes } => write!(formatter, "char({bytes})"),
            Self::Varchar { bytes } => write!(formatter, "varchar({bytes})"),
            Self::String => write!(formatter, "text"),
            Self::Json => write!(formatter, "json"),
        }
    }
}

/// What a write that omits a column stores in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ColumnDefault {
    Null,
    /// Text that converts to the column's type.
    Literal(String),
    CurrentDate,
    CurrentTimestamp {
        precision: u8,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    pub column_type: ColumnType,
    pub nullable: bool,
    pub default: ColumnDefault,
    /// The value, as text, of this column in rows that were written before it was added. It is the
    /// column's default at that moment.
    pub backfill: Option<String>,
    pub comment: String,
    /// True for the column that `function_column.sequence_type` adds, and for the one by which a
    /// materialized view finds its rows.
    pub hidden: bool,
}

impl Column {
    /// A nullable, visible column with no default.
    pub fn new(id: ColumnId, name: impl Into<String>, column_type: ColumnType) -> Self {
        Self {
            id,
            name: name.into(),
            column_type,
            nullable: true,
            default: ColumnDefault::Null,
            backfill: None,
            comment: String::new(),
            hidden: false,
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        is_same_column_name(&self.name, name)
    }

    /// The column's field in staged and stored batches. It is always nullable there, since a row
    /// that deletes a key needs no values for the other columns.
    pub fn stored_field(&self) -> Field {
        Field::new(format!("c{}", self.id), self.column_type.arrow(), true)
    }
}

pub fn missing_default_error(column: &Column) -> Error {
    error!(
        MissingDefault,
        "Column '{}' is NOT NULL and doesn't have a default value", column.name
    )
}

/// A column's default as text, or `None` for NULL. `now` is the value of `CURRENT_TIMESTAMP`.
pub fn default_text(column: &Column, now: NaiveDateTime) -> Option<String> {
    match &column.default {
        ColumnDefault::Null => None,
        ColumnDefault::Literal(text) => Some(text.clone()),
        ColumnDefault::CurrentDate => Some(now.date().to_string()),
        ColumnDefault::CurrentTimestamp { precision } => {
            // Truncate to the column's precision too, or rounding could put the value in the
            // future.
            let digits = match column.column_type {
                ColumnType::DateTime { precision: kept } => kept.min(*precision),
                _ => *precision,
            };
            Some(now.trunc_subsecs(digits.into()).to_string())
        }
    }
}

/// Column names ignore letter case.
pub fn is_same_column_name(one: &str, other: &str) -> bool {
    if one.is_ascii() && other.is_ascii() {
        return one.eq_ignore_ascii_case(other);
    }
    let lower = |text| str::chars(text).flat_map(char::to_lowercase);
    lower(one).eq(lower(other))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KeyModel {
    Unique,
    Duplicate,
}

/// What a table's row binlog keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BinlogRecording {
    Off,
    Records,
    RecordsAndBeforeImages,
}

/// What a backend needs to store and read a table's rows.
///
/// From one schema of a table to the next, columns may be added, dropped or widened to a type that
/// Arrow casts to without loss, recording may be turned on, and a new column may become the
/// sequence column. The keys keep their ids and order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TableSchema {
    pub model: KeyModel,
    /// The key columns come first.
    pub columns: Vec<Column>,
    /// The number of key columns. It is zero for a Duplicate Key table that names no key.
    pub key_count: usize,
    pub sequence: Option<ColumnId>,
    pub recording: BinlogRecording,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<IndexDefinition>,
}

/// A secondary index, which finds rows by the values of its leading columns.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IndexDefinition {
    pub name: String,
    pub columns: Vec<ColumnId>,
    pub comment: String,
    /// Whether the index exists only for as long as some materialized view needs it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_views: bool,
}

impl IndexDefinition {
    pub fn for_views(columns: &[ColumnId]) -> Self {
        let ids = Vec::from_iter(columns.iter().map(ColumnId::to_string));
        Self {
            name: format!("__for_views_{}", ids.join("_")),
            columns: columns.to_vec(),
            comment: "Kept for materialized views".to_owned(),
            is_for_views: true,
        }
    }
}

/// The columns of one index. They identify it on a backend, where its name means nothing.
pub type IndexColumns = Arc<[ColumnId]>;

impl TableSchema {
    pub fn index_columns(&self) -> Arc<[IndexColumns]> {
        let each = self.indexes.iter();
        each.map(|index| index.columns[..].into()).collect()
    }

    /// The indexes that statements can see and name.
    pub fn declared_indexes(&self) -> impl Iterator<Item = &IndexDefinition> {
        self.indexes.iter().filter(|index| !index.is_for_views)
    }

    /// Whether the key or an index finds the rows with given values of these columns, and few more.
    pub fn can_search(&self, columns: &[ColumnId]) -> bool {
        let key = Vec::from_iter(self.keys().iter().map(|key| key.id));
        let are_given = |ids: &[ColumnId]| ids.iter().all(|id| columns.contains(id));
        let leads = |ids: &[ColumnId]| ids.get(..columns.len()).is_some_and(are_given);
        self.model == KeyModel::Unique && are_given(&key)
            || leads(&key)
            || self.indexes.iter().any(|index| leads(&index.columns))
    }

    pub fn keys(&self) -> &[Column] {
        &self.columns[..self.key_count]
    }

    pub fn values(&self) -> &[Column] {
        &self.columns[self.key_count..]
    }

    pub fn visible(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| !column.hidden)
    }

    pub fn position(&self, id: ColumnId) -> Option<usize> {
        // Columns are sorted by id, unless one was moved or was added between others.
        let sorted = self.columns.binary_search_by_key(&id, |column| column.id);
        (sorted.ok()).or_else(|| self.columns.iter().position(|column| column.id == id))
    }

    pub fn column(&self, id: ColumnId) -> Option<&Column> {
        self.position(id).map(|position| &self.columns[position])
    }

    pub fn position_of_name(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.is_named(name))
    }
}

/// The position of the column called `name`. The error for an unknown column mentions `table`.
pub fn column_position(schema: &TableSchema, name: &str, table: &str) -> Result<usize> {
    let position = schema.position_of_name(name);
    position.ok_or_else(|| error!(UnknownColumn, "Unknown column '{name}' in '{table}'"))
}

/// One column of a query's result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResultColumn {
    pub name: String,
    pub origin: Option<Arc<ColumnOrigin>>,
    /// The declared type, if the values come straight from a column or a cast. It says more than
    /// the Arrow type: a VARCHAR's length, a DATETIME's precision, or that text is JSON.
    pub declared: Option<ColumnType>,
    pub data_type: DataType,
    pub nullable: bool,
}

/// The column of a FROM clause that a result column shows unchanged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnOrigin {
    /// This and `table` are empty for a derived table.
    pub database: String,
    pub table: String,
    /// What the query calls the table.
    pub alias: String,
    pub column: String,
}
