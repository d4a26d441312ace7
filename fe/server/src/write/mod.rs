//! Statements that change rows. Each ends in a staged write; the session commits it.

mod filling;
mod insert;
mod merge;
mod modify;
mod partitions;
mod values;
mod writer;

use freshet_common::{Result, bail};
use freshet_syntax::Statement;

pub use insert::{check_new_keys, insert, insert_planned};
pub use merge::merge;
pub use modify::{delete, update};
pub use partitions::{layout, published_partitions};
pub use writer::{CatalogPlacement, finish};

use crate::context::Context;
use crate::read::{self, Purpose};

/// The plan of the query that feeds a write, for EXPLAIN. A list of values has none.
pub async fn explain(context: &mut Context<'_>, statement: &Statement) -> Result<Option<String>> {
    let query = match statement {
        Statement::Insert(insert) => return insert::explain(context, insert).await,
        Statement::Update(update) => modify::update_query(context, update)?.1,
        Statement::Delete(delete) => modify::delete_query(context, delete)?.1,
        Statement::Merge(merge) => merge::MergeQuery::new(context, merge)?.query,
        _ => bail!(Unsupported, "EXPLAIN is not supported for this statement"),
    };
    let plan = read::plan(context, &query, Purpose::Show)?;
    plan.explain(None).await.map(Some)
}
