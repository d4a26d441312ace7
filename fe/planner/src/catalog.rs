//! Where the planner gets tables and views from.

use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::catalog::TableProvider;
use freshet_syntax::Source;
use freshet_types::Result;
use freshet_types::schema::ColumnType;
use sqlparser::ast::Query;

pub trait Catalog {
    /// Called once for each table reference that does not name a CTE, wherever it stands, even if
    /// the optimizer will remove it. `database` is the default in force: inside a view, the view's.
    fn resolve(&mut self, source: &Source, database: Option<&str>) -> Result<Relation>;

    /// Called when the names in the last view that is still open have all been resolved.
    fn close_view(&mut self) {}

    /// Called for each column name of the query, and for each that a join matches by name.
    fn note_binding(&mut self, _name: &str, _binding: Binding) {}
}

/// Where a column name was found. It can change with a table's columns while the query stays valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// In the FROM clause of the query that lies so many levels out.
    Column { levels_out: usize },
    /// In the select list of the query that lies so many levels out.
    Selected { levels_out: usize },
    /// On both sides of a USING or NATURAL join.
    Shared,
}

pub enum Relation {
    /// The provider's fields are in the order of `columns`.
    Table {
        provider: Arc<dyn TableProvider>,
        columns: Vec<RelationColumn>,
    },
    /// `columns` renames the query's columns, unless it is empty.
    View {
        query: Box<Query>,
        database: Option<String>,
        columns: Vec<String>,
    },
}

#[derive(Clone, Debug)]
pub struct RelationColumn {
    pub name: String,
    pub declared: ColumnType,
    /// Can be named in any clause, but is left out of `*`, `t.*` and NATURAL joins.
    pub hidden: bool,
}

const CASELESS: &str = "freshet.caseless";

/// Makes comparisons with a text column ignore letter case.
pub fn mark_caseless(field: Field) -> Field {
    field.with_metadata([(CASELESS.to_owned(), String::new())].into())
}

pub(crate) fn is_caseless(field: &Field) -> bool {
    field.metadata().contains_key(CASELESS)
}
