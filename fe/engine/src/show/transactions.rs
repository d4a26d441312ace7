//! SHOW TRANSACTION: the labelled writes of a database, under Doris's names.
//!
//! The Kafka connector puts each batch's offset in its label. When it starts, it reads this list to
//! learn which batches have committed.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use chrono::DateTime;
use freshet_meta::LoadStatus;
use freshet_syntax::ShowFilter;
use freshet_types::Result;
use freshet_types::access::{GrantLevel, Privilege};
use freshet_types::schema::ColumnType;
use freshet_types::schema::ColumnType::BigInt;
use sqlparser::ast::{Expr, visit_expressions_mut};

use super::filter::filtered;
use crate::context::StatementContext;
use crate::listing::{Listing, cells};
use crate::result::StatementResult;

const TEXT: ColumnType = ColumnType::String;
/// The names by which Doris's WHERE clause refers to two of the columns.
const ALIASES: [(&str, &str); 2] = [("id", "TransactionId"), ("status", "TransactionStatus")];

/// Lists each label in order, with the latest write that used it.
pub async fn show(
    context: &mut StatementContext<'_>,
    database: Option<&str>,
    filter: &Option<ShowFilter>,
) -> Result<StatementResult> {
    let (running, errors) = context.cluster.meta.running_loads().await;
    context.warnings.extend(
        errors
            .iter()
            .map(|cause| format!("Some running loads may be missing: {cause}")),
    );
    let (state, database_name) = (&context.state, context.names().database_name(database)?);
    let database = state.database(database_name)?;

    let mut writes = BTreeMap::new();
    for (label, id, expires) in state.labels_in(database) {
        let status = match state.load_status(id) {
            Some(LoadStatus::Prepared(_)) => "PRECOMMITTED",
            Some(LoadStatus::Aborted) => "ABORTED",
            // A labelled INSERT has no load status. Only its label is recorded, when it commits.
            Some(LoadStatus::Committed) | None => "VISIBLE",
        };
        let table = state.load_target(id).map(|(_, table)| table);
        writes.insert(
            label,
            (id, status, table, (status != "ABORTED").then_some(expires)),
        );
    }
    for load in running
        .iter()
        .filter(|load| load.label.database == database)
    {
        let (id, deadline) = (load.write.id, load.write.deadline);
        if state.load_status(id).is_none() {
            writes.insert(
                &load.label.name,
                (id, "PREPARE", Some(load.table), Some(deadline)),
            );
        }
    }

    let mut listing = Listing::new(&[
        ("Label", TEXT),
        ("TransactionId", BigInt),
        ("TransactionStatus", TEXT),
        ("TableName", TEXT),
        ("ExpireTime", ColumnType::DateTime { precision: 0 }),
    ])
    .ignoring_case_in(&["TransactionStatus"]);
    let whole = GrantLevel::Database(database_name.to_owned());
    let sees_all = context.privileges.require(Privilege::Show, &whole).is_ok();
    for (label, (id, status, table, expires)) in writes {
        let table = table
            .and_then(|id| state.table(id).ok())
            .map(|table| &table.name);
        if sees_all || table.is_some_and(|table| context.privileges.sees(database_name, table)) {
            let expires = expires.and_then(|tso| DateTime::from_timestamp(tso.unix_ms() / 1000, 0));
            let expires = expires.map(|instant| context.environment.time_zone.local(instant));
            listing.push(cells![label, id, status, table, expires]);
        }
    }
    let filter = filter.clone().map(without_aliases);
    filtered(listing, context, filter.as_ref()).await
}

fn without_aliases(mut filter: ShowFilter) -> ShowFilter {
    if let ShowFilter::Where(condition) = &mut filter {
        let _ = visit_expressions_mut(condition, |part| {
            if let Expr::Identifier(name) = part
                && let Some((_, column)) = ALIASES
                    .iter()
                    .find(|(alias, _)| name.value.eq_ignore_ascii_case(alias))
            {
                name.value = (*column).to_owned();
            }
            ControlFlow::<()>::Continue(())
        });
    }
    filter
}
