//! Statements and loads that change rows. Each ends in a staged write; the session commits it.

mod insert;
mod load;
mod merge;
mod modify;
mod shape;
mod values;
mod writer;

use freshet_common::{Result, bail};
use freshet_planner::Plan;
use freshet_syntax::{InsertSource, Statement};

pub use insert::{insert, insert_planned};
pub use load::Loads;
pub use merge::merge;
pub use modify::{delete, update};
pub use shape::default_text;

use crate::context::Context;
use crate::read::{self, Purpose};

/// The plan of the query that feeds a write, for EXPLAIN. A list of values has none.
pub fn plan(context: &mut Context<'_>, statement: &Statement) -> Result<Option<Plan>> {
    let query = match statement {
        Statement::Insert(insert) => {
            context.names().table(&insert.table, None)?;
            match &insert.source {
                InsertSource::Values(_) => return Ok(None),
                InsertSource::Query(query) => {
                    return read::plan(context, query, Purpose::Show).map(Some);
                }
            }
        }
        Statement::Update(update) => modify::update_query(context, update)?.1,
        Statement::Delete(delete) => modify::delete_query(context, delete)?.1,
        Statement::Merge(merge) => merge::MergeQuery::new(context, merge)?.query,
        _ => bail!(Unsupported, "EXPLAIN is not supported for this statement"),
    };
    read::plan(context, &query, Purpose::Show).map(Some)
}
