//! The parser for Freshet's SQL dialect.
//!
//! Statements are parsed here, in `grammar`, since most of them are particular to Doris and a large
//! `VALUES` list must not cost a tree per cell. Queries and expressions go to sqlparser, in `query`.
//!
//! A clause that Freshet does not support is an error, so a [`Statement`] holds nothing that its
//! reader may ignore. Time and memory are linear in the text, and trees are of bounded height.

mod ast;
mod error;
mod grammar;
mod hint;
mod lexer;
mod parameter;
mod parser;
mod query;
mod rename_database;
#[cfg(test)]
mod tests;
mod unparsed;

use freshet_types::schema::ColumnType;
use freshet_types::{Result, bail};
use sqlparser::ast::{DataType, Expr, Query};

pub use ast::*;
pub use error::unsupported;
pub use hint::max_execution_time;
pub use lexer::first_introduced_string;
pub use parameter::Parameters;
pub use rename_database::rename_database;
pub use unparsed::names_read_by_write;

use self::lexer::TokenKind;
use self::parser::Parser;

/// As in MySQL, a longer expression is cut short to name its column.
pub const NAME_CHARACTERS_MAX: usize = 256;

/// Parses one statement, which may end with `;`.
pub fn parse(sql: &str, parameters: &Parameters, nesting_max: usize) -> Result<Statement> {
    if sql.chars().all(|c| c.is_whitespace() || c == ';') {
        bail!(EmptyQuery, "Query was empty");
    }
    let mut parser = Parser::new(sql);
    (parser.parameters, parser.nesting_max) = (parameters, nesting_max);
    parser.parse_all(Parser::statement)
}

/// The first statement of `sql`, and the rest if that holds more than comments.
pub fn split(sql: &str) -> (&str, Option<&str>) {
    // Most queries are one statement, and a long INSERT should not be read twice to find that out.
    if !sql.trim_end().trim_end_matches(';').contains(';') {
        return (sql, None);
    }
    let mut parser = Parser::new(sql);
    while parser.eat(";") {}
    parser.skip_statement();
    let mut end = parser.token;
    if end.kind == TokenKind::End {
        return (sql, None);
    }
    let first = &sql[..end.offset];
    while parser.token.is(";") {
        end = parser.advance();
    }
    let has_more = parser.token.kind != TokenKind::End;
    (first, has_more.then(|| &sql[end.offset + 1..]))
}

/// Parses one write or more, with `;` between them.
pub fn parse_job_body(sql: &str, nesting_max: usize) -> Result<Vec<Statement>> {
    let mut parser = Parser::new(sql);
    parser.nesting_max = nesting_max;
    parser.job_body()
}

/// For text that has been within the limit on nesting before, such as a view's.
pub fn parse_query(sql: &str) -> Result<Box<Query>> {
    Parser::new(sql).parse_all(Parser::query)
}

pub fn parse_expression(sql: &str, nesting_max: usize) -> Result<Expr> {
    let mut parser = Parser::new(sql);
    parser.nesting_max = nesting_max;
    parser.parse_all(Parser::expression)
}

/// Parses a Stream Load's `columns`: names, each with its value if it is derived.
pub fn parse_load_columns(text: &str, nesting_max: usize) -> Result<Vec<(String, Option<Expr>)>> {
    let mut parser = Parser::new(text);
    parser.nesting_max = nesting_max;
    parser.parse_all(|parser| parser.list(Parser::load_column))
}

/// Parses a type as a column definition spells it.
pub fn parse_column_type(text: &str) -> Result<ColumnType> {
    Parser::new(text).parse_all(Parser::column_type)
}

/// The type that a cast names. There `CHAR` has no length limit, and `SIGNED` is BIGINT.
pub fn column_type(data_type: &DataType) -> Result<ColumnType> {
    match data_type {
        DataType::Char(None) | DataType::Character(None) => Ok(ColumnType::String),
        DataType::Signed | DataType::SignedInteger => Ok(ColumnType::BigInt),
        other => parse_column_type(&other.to_string()),
    }
}
