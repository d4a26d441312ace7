//! Queries: deciding what each table reference reads, and running the plan.

mod batch;
mod changes;
mod delivery;
mod filters;
mod history;
mod mentions;
mod next;
mod pending;
mod provider;
mod prune;
mod resolver;
mod selection;
mod stream;

use std::sync::Arc;

use freshet_api::backend::Batches;
use freshet_meta::{Partition, Table};
use freshet_mysql::Response;
use freshet_planner::{Catalog, Plan, Relation};
use freshet_syntax::{Name, Read, Source};
use freshet_types::schema::ResultColumn;
use freshet_types::{Result, error};
use futures::StreamExt;
use sqlparser::ast::{
    Expr, Ident, Query, SelectItem, SetExpr, TableWithJoins, WildcardAdditionalOptions,
};

pub use delivery::run_for_update;
pub use history::has_old_values;
pub use mentions::{consumes, may_consume, sources};
pub use next::Next;
pub use pending::Windows;

use crate::context::Context;
use resolver::Resolver;
use selection::Selection;

/// Why a query is planned, which decides what reading a stream does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Only its columns are wanted.
    Describe,
    /// Only its plan is wanted.
    Show,
    Select,
    /// Its rows are written to a table, so it consumes the streams that it reads.
    Write,
    /// As for a write, but it is not run.
    Rehearse,
    /// `FOR UPDATE`: it consumes the streams that it reads, and its rows go to the client.
    Acknowledge,
}

impl Purpose {
    fn consumes(self) -> bool {
        matches!(self, Self::Write | Self::Rehearse | Self::Acknowledge)
    }

    fn runs(self) -> bool {
        matches!(self, Self::Select | Self::Write | Self::Acknowledge)
    }
}

pub fn plan(context: &mut Context<'_>, query: &Query, purpose: Purpose) -> Result<Plan> {
    Resolver::new(context, purpose).plan(query)
}

/// Plans a query whose only table is `relation`, whatever the query calls it.
pub fn plan_over(context: &Context<'_>, query: &Query, relation: Relation) -> Result<Plan> {
    let mut catalog = OnlyTable(Some(relation));
    let planner = &context.node.planner;
    planner.plan(query, &mut catalog, &context.environment)
}

struct OnlyTable(Option<Relation>);

impl Catalog for OnlyTable {
    fn resolve(&mut self, _: &Source, _: Option<&str>) -> Result<Relation> {
        let relation = self.0.take();
        relation.ok_or_else(|| {
            error!(
                Unsupported,
                "Reading another table in this statement is not supported"
            )
        })
    }
}

pub async fn run(context: &mut Context<'_>, query: &Query) -> Result<Response> {
    let mut resolver = Resolver::new(context, Purpose::Select);
    let plan = resolver.plan(query)?;
    resolver.pin_streams_with_records().await?;
    Ok(Response::Rows {
        columns: plan.columns().to_vec(),
        batches: execute(context, &plan).await?,
    })
}

/// Plans a read of every column, hidden or not, of a partition that may have left its table.
pub fn plan_partition(
    context: &mut Context<'_>,
    table: &Arc<Table>,
    partition: &Arc<Partition>,
) -> Result<Plan> {
    let selection = Selection {
        table: table.clone(),
        partitions: vec![partition.clone()],
        tablets: None,
        is_whole: false,
    };
    let relation = Resolver::new(context, Purpose::Write).present(&selection)?;
    let columns = table.schema().columns.iter();
    let values = columns.map(|column| Expr::Identifier(Ident::with_quote('`', &column.name)));
    let name = Name {
        database: None,
        name: table.name.clone(),
    };
    plan_over(context, &select(values, vec![whole(name)], None), relation)
}

/// Tablets are scanned as the client reads, so the snapshots must last as long as the rows.
async fn execute(context: &Context<'_>, plan: &Plan) -> Result<Batches> {
    let snapshots = (context.snapshot.clone(), context.measured.clone());
    let batches = plan.execute().await?.inspect(move |_| {
        let _held = &snapshots;
    });
    Ok(batches.boxed())
}

/// What `SELECT *` would give of a table, view or stream.
pub fn columns_of(context: &mut Context<'_>, name: &Name) -> Result<Vec<ResultColumn>> {
    let query = select_all(name.clone(), None);
    Ok(plan(context, &query, Purpose::Describe)?.columns().to_vec())
}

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

pub fn select_all(name: Name, condition: Option<Expr>) -> Box<Query> {
    let all = SelectItem::Wildcard(WildcardAdditionalOptions::default());
    select_items(vec![all], vec![whole(name)], condition)
}

fn whole(name: Name) -> TableWithJoins {
    let source = Source::Table {
        name,
        read: Read::Present,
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
    // sqlparser's nodes have dozens of fields and no defaults.
    let mut query = freshet_syntax::parse_query("SELECT 1").expect("the template parses");
    let SetExpr::Select(select) = &mut *query.body else {
        unreachable!("the template is a SELECT");
    };
    select.projection = items;
    select.from = from;
    select.selection = condition;
    query
}
