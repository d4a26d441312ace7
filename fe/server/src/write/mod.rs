//! Statements that change rows. Each ends in a staged write; the session commits it.

mod filling;
mod insert;
mod merge;
mod modify;
mod partitions;
mod target;
mod values;
mod writer;

use freshet_syntax::Statement;
use freshet_types::{Result, bail};
use sqlparser::ast::Query;

pub use insert::{REFUSING_NEW_KEYS, check_new_keys, insert, insert_planned};
pub use merge::merge;
pub use modify::{delete, update};
pub use partitions::{layout, published_partitions};
pub use writer::{CatalogPlacement, finish};

use crate::context::Context;
use crate::read::{self, Purpose};

/// The plan of the query that feeds a write, for EXPLAIN. A list of values has none.
pub async fn explain(context: &mut Context<'_>, statement: &Statement) -> Result<Option<String>> {
    if let Statement::Insert(insert) = statement {
        return insert::explain(context, insert).await;
    }
    let query = query_of(context, statement)?;
    let plan = read::plan(context, &query, Purpose::Show)?;
    plan.explain(None).await.map(Some)
}

/// Checks a write as far as can be done without running it, and notes what it would consume.
pub fn rehearse(context: &mut Context<'_>, statement: &Statement) -> Result<()> {
    if let Statement::Insert(insert) = statement {
        return insert::rehearse(context, insert);
    }
    let query = query_of(context, statement)?;
    read::plan(context, &query, Purpose::Rehearse).map(drop)
}

fn query_of(context: &Context<'_>, statement: &Statement) -> Result<Box<Query>> {
    Ok(match statement {
        Statement::Update(update) => modify::update_query(context, update)?.1,
        Statement::Delete(delete) => modify::delete_query(context, delete)?.1,
        Statement::Merge(merge) => merge::MergeQuery::new(context, merge)?.query,
        _ => bail!(Unsupported, "EXPLAIN is not supported for this statement"),
    })
}
