//! The SHOW statements.

use sqlparser::ast::Expr;

use crate::{Name, Scope};

#[derive(Clone, Debug, PartialEq)]
pub enum Show {
    Databases {
        filter: Option<Filter>,
    },
    Tables {
        full: bool,
        database: Option<String>,
        filter: Option<Filter>,
    },
    Views {
        database: Option<String>,
        filter: Option<Filter>,
    },
    Streams {
        database: Option<String>,
        filter: Option<Filter>,
    },
    Columns {
        full: bool,
        table: Name,
        filter: Option<Filter>,
    },
    Variables {
        scope: Scope,
        filter: Option<Filter>,
    },
    Partitions {
        table: Name,
        filter: Option<Filter>,
    },
    Tablets {
        table: Name,
    },
    CreateDatabase(String),
    CreateTable(Name),
    CreateView(Name),
    CreateStream(Name),
    Status {
        filter: Option<Filter>,
    },
    TableStatus {
        database: Option<String>,
        filter: Option<Filter>,
    },
    Index {
        table: Name,
        filter: Option<Filter>,
    },
    CharacterSets {
        filter: Option<Filter>,
    },
    Collations {
        filter: Option<Filter>,
    },
    RecycleBin {
        filter: Option<Filter>,
    },
    Transactions {
        database: Option<String>,
        filter: Option<Filter>,
    },
    Engines,
    Processes {
        full: bool,
    },
    Warnings,
    Frontends,
    Backends,
}

/// Which rows a SHOW statement keeps.
#[derive(Clone, Debug, PartialEq)]
pub enum Filter {
    /// A pattern for the listed object's name.
    Like(String),
    Where(Box<Expr>),
}
