//! The parser for Freshet's SQL dialect.
//!
//! Statements are parsed here, in `grammar`, since most of them are particular to Doris and a large
//! `VALUES` list must not cost a tree per cell. Queries and expressions go to sqlparser, in `query`.
//!
//! A clause that Freshet does not support is an error, so a [`Statement`] holds nothing that its
//! reader may ignore. Time and memory are linear in the text, and trees are of bounded height.

mod definition;
mod grammar;
mod guess;
mod lexer;
mod parser;
mod query;
mod source;
mod statement;
#[cfg(test)]
mod tests;

use freshet_common::schema::ColumnType;
use freshet_common::{Result, bail};
use sqlparser::ast::{DataType, Query};

pub use definition::*;
pub use guess::names_read_by_write;
use parser::Parser;
pub use source::{Read, Source};
pub use statement::*;

/// Parses one statement, which may end with `;`.
pub fn parse(sql: &str) -> Result<Statement> {
    if sql.chars().all(|c| c.is_whitespace() || c == ';') {
        bail!(EmptyQuery, "Query was empty");
    }
    Parser::whole(sql, Parser::statement)
}

pub fn parse_query(sql: &str) -> Result<Box<Query>> {
    Parser::whole(sql, Parser::query)
}

/// Parses a type as a column definition spells it.
pub fn parse_column_type(text: &str) -> Result<ColumnType> {
    Parser::whole(text, Parser::column_type)
}

/// The type that a cast names. There `CHAR` has no length limit, and `SIGNED` is BIGINT.
pub fn column_type(data_type: &DataType) -> Result<ColumnType> {
    match data_type {
        DataType::Char(None) | DataType::Character(None) => Ok(ColumnType::String),
        DataType::Signed | DataType::SignedInteger => Ok(ColumnType::BigInt),
        other => parse_column_type(&other.to_string()),
    }
}
