//! Builds the syntax trees of the queries that other statements run, such as the one behind an
//! UPDATE.

use std::sync::LazyLock;

use freshet_syntax::{QualifiedName, ReadMode, TableSource};
use sqlparser::ast::{Expr, Query, SelectItem, SetExpr, TableWithJoins, WildcardAdditionalOptions};

pub fn select(
    values: impl IntoIterator<Item = Expr>,
    from: Vec<TableWithJoins>,
    condition: Option<Expr>,
) -> Box<Query> {
    select_items(
        values.into_iter().map(SelectItem::UnnamedExpr).collect(),
        from,
        condition,
    )
}

pub fn select_all(name: QualifiedName, condition: Option<Expr>) -> Box<Query> {
    let all = SelectItem::Wildcard(WildcardAdditionalOptions::default());
    select_items(vec![all], vec![whole_table(name)], condition)
}

pub fn whole_table(name: QualifiedName) -> TableWithJoins {
    let source = TableSource::Table {
        name,
        read: ReadMode::Present,
        partitions: None,
        tablets: None,
    };
    TableWithJoins {
        relation: source.into_factor(None),
        joins: Vec::new(),
    }
}

fn select_items(
    items: Vec<SelectItem>,
    from: Vec<TableWithJoins>,
    condition: Option<Expr>,
) -> Box<Query> {
    // Start from a parsed template, since sqlparser's nodes have dozens of fields and no defaults.
    static TEMPLATE: LazyLock<Box<Query>> =
        LazyLock::new(|| freshet_syntax::parse_query("SELECT 1").expect("the template parses"));
    let mut query = TEMPLATE.clone();
    let SetExpr::Select(select) = &mut *query.body else {
        unreachable!("the template is a SELECT");
    };
    select.projection = items;
    select.from = from;
    select.selection = condition;
    query
}
