//! Parses column definitions and types.

use std::ops::RangeInclusive;

use freshet_types::schema::{
    CHAR_BYTES_MAX, ColumnDefault, ColumnType, DATETIME_PRECISION_MAX, DECIMAL_PRECISION_MAX,
    VARCHAR_BYTES_MAX,
};
use freshet_types::{Error, ErrorKind, Result, bail};

use crate::ColumnDefinition;
use crate::error::unsupported;
use crate::lexer::TokenKind;
use crate::parser::Parser;

const DECIMAL_SCALE_DEFAULT: u8 = 9;
const FLOAT_MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS;
const DOUBLE_MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS;
const DISPLAY_WIDTH_MAX: u32 = 255;

#[rustfmt::skip]
const UNSUPPORTED_OPTIONS: &[&str] = &[
    "AS", "AUTO_INCREMENT", "BITMAP_UNION", "CHARACTER SET", "CHARSET", "CHECK", "COLLATE",
    "GENERATED", "GENERIC", "HLL_UNION", "KEY", "MAX", "MIN", "ON UPDATE", "PRIMARY KEY",
    "QUANTILE_UNION", "REFERENCES", "REPLACE", "REPLACE_IF_NOT_NULL", "SUM", "UNIQUE",
];

impl Parser<'_> {
    /// Parses a column definition. Also returns whether it has `key_mark`, the phrase that marks a
    /// key column in this statement.
    pub(super) fn column_definition(&mut self, key_mark: &str) -> Result<(ColumnDefinition, bool)> {
        let name = self.identifier()?;
        let column_type = self.column_type().map_err(|error| match error.kind {
            ErrorKind::Syntax => error,
            kind => Error::new(kind, format!("Column '{name}': {error}")),
        })?;
        let (mut nullable, mut default, mut comment, mut is_key) = (None, None, None, false);
        loop {
            if nullable.is_none() && (self.at("NULL") || self.at("NOT NULL")) {
                nullable = self.eat_choice(&[("NULL", true), ("NOT NULL", false)]);
            } else if default.is_none() && self.eat("DEFAULT") {
                default = Some(self.column_default()?);
            } else if comment.is_none() && self.eat("COMMENT") {
                comment = Some(self.string()?);
            } else if !is_key && self.eat(key_mark) {
                is_key = true;
            } else {
                break;
            }
        }
        self.refuse("The column option", UNSUPPORTED_OPTIONS)?;
        if nullable == Some(false) && default == Some(ColumnDefault::Null) {
            bail!(
                BadDefault,
                "Invalid default value for '{name}': the column is NOT NULL"
            );
        }
        let column = ColumnDefinition {
            name,
            column_type,
            nullable: nullable.unwrap_or(true),
            default: default.unwrap_or(ColumnDefault::Null),
            comment: comment.unwrap_or_default(),
        };
        Ok((column, is_key))
    }

    fn column_default(&mut self) -> Result<ColumnDefault> {
        if self.eat("NULL") {
            Ok(ColumnDefault::Null)
        } else if self.eat_any(&["CURRENT_DATE ( )", "CURRENT_DATE"]) {
            Ok(ColumnDefault::CurrentDate)
        } else if self.eat_any(&["CURRENT_TIMESTAMP", "NOW"]) {
            let precision = if self.eat("( )") {
                0
            } else {
                self.fractional_precision()?
            };
            Ok(ColumnDefault::CurrentTimestamp { precision })
        } else if self.at("(") || (self.token.kind == TokenKind::Word && self.ahead().at("(")) {
            Err(unsupported("An expression as a column's default"))
        } else {
            self.literal().map(ColumnDefault::Literal)
        }
    }

    pub(crate) fn column_type(&mut self) -> Result<ColumnType> {
        if self.token.kind != TokenKind::Word || !self.at_identifier() {
            return Err(self.expected("a type"));
        }
        let name = self.advance().text.to_ascii_uppercase();
        let column_type = match name.as_str() {
            "BOOLEAN" | "BOOL" => ColumnType::Boolean,
            "TINYINT" => ColumnType::TinyInt,
            "SMALLINT" => ColumnType::SmallInt,
            "INT" | "INTEGER" => ColumnType::Int,
            "BIGINT" => ColumnType::BigInt,
            "LARGEINT" => ColumnType::LargeInt,
            "FLOAT" => match self.size("FLOAT precision", 0..=DOUBLE_MANTISSA_BITS)? {
                Some(bits) if bits > FLOAT_MANTISSA_BITS => ColumnType::Double,
                _ => ColumnType::Float,
            },
            "DOUBLE" | "REAL" => {
                self.eat("PRECISION");
                ColumnType::Double
            }
            "DECIMAL" | "DECIMALV3" | "NUMERIC" | "DEC" => self.decimal()?,
            "DATE" | "DATEV2" => ColumnType::Date,
            "DATETIME" | "DATETIMEV2" | "TIMESTAMP" => ColumnType::DateTime {
                precision: self.fractional_precision()?,
            },
            "CHAR" | "CHARACTER" if !self.eat("VARYING") => ColumnType::Char {
                bytes: self.size("CHAR length", 1..=CHAR_BYTES_MAX)?.unwrap_or(1),
            },
            "VARCHAR" | "CHAR" | "CHARACTER" => {
                self.eat("( * )");
                let bytes = self.size("VARCHAR length", 1..=VARCHAR_BYTES_MAX)?;
                ColumnType::Varchar {
                    bytes: bytes.unwrap_or(VARCHAR_BYTES_MAX),
                }
            }
            "STRING" | "TEXT" => ColumnType::String,
            "JSON" | "JSONB" => ColumnType::Json,
            _ => return Err(unsupported(format_args!("Type {name:.64}"))),
        };
        if column_type.integer_bits().is_some() {
            self.size("Display width", 0..=DISPLAY_WIDTH_MAX)?;
            self.eat("SIGNED");
        }
        if self.at("(") {
            return Err(unsupported(format_args!("Type {name} with a size")));
        }
        let modifiers = ["UNSIGNED", "ZEROFILL", "WITH TIME ZONE"];
        self.refuse(&format!("Type {name}"), &modifiers)?;
        Ok(column_type)
    }

    fn decimal(&mut self) -> Result<ColumnType> {
        if !self.eat("(") {
            let (precision, scale) = (DECIMAL_PRECISION_MAX, DECIMAL_SCALE_DEFAULT);
            return Ok(ColumnType::Decimal { precision, scale });
        }
        let precision = self.number_in_range("DECIMAL precision", 1..=DECIMAL_PRECISION_MAX)?;
        let scale = self.if_after(",", |parser| {
            parser.number_in_range("DECIMAL scale", 0..=precision)
        })?;
        self.expect(")")?;
        Ok(ColumnType::Decimal {
            precision,
            scale: scale.unwrap_or(0),
        })
    }

    fn fractional_precision(&mut self) -> Result<u8> {
        Ok(self
            .size("DATETIME precision", 0..=DATETIME_PRECISION_MAX)?
            .unwrap_or(0))
    }

    /// Parses `(n)`, if it is next.
    fn size<T: RangedNumber>(&mut self, what: &str, range: RangeInclusive<T>) -> Result<Option<T>> {
        self.if_after("(", |parser| {
            let size = parser.number_in_range(what, range)?;
            parser.expect(")")?;
            Ok(size)
        })
    }

    pub(super) fn number_in_range<T: RangedNumber>(
        &mut self,
        what: &str,
        range: RangeInclusive<T>,
    ) -> Result<T> {
        let Some(text) = self.number() else {
            return Err(self.expected("a number"));
        };
        match text.parse() {
            Ok(number) if range.contains(&number) => Ok(number),
            _ => {
                let (low, high) = range.into_inner();
                bail!(
                    Invalid,
                    "{what} must be from {low} to {high}, not {text:.64}"
                )
            }
        }
    }
}

pub(super) trait RangedNumber: std::str::FromStr + std::fmt::Display + PartialOrd {}

impl<T: std::str::FromStr + std::fmt::Display + PartialOrd> RangedNumber for T {}
