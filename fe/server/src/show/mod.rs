//! SHOW, DESC and EXPLAIN.

mod cluster;
mod columns;
mod grants;
mod listing;
mod recycle_bin;
mod server;
mod statement;
mod system;
mod transactions;
pub mod visible;

use freshet_meta::{Object, Table};
use freshet_mysql::Response;
use freshet_syntax::{Name, Scope, Show};
use freshet_types::schema::ColumnType::{self, BigInt};
use freshet_types::{Result, bail};
use itertools::Itertools;

pub use grants::grants;
pub use system::SystemTable;

use crate::context::Context;
use crate::names::{Kind, is_system_database};
use crate::session::Variables;
use columns::{Layout, columns};
use listing::{Listing, cells};

const ENGINE: &str = "OLAP";

/// MySQL's code for a warning that has no other.
const GENERAL_WARNING: u16 = 1105;

pub async fn show(context: &mut Context<'_>, show: &Show) -> Result<Response> {
    let names = context.names();
    let verb = Some("SHOW CREATE");
    let (listing, filter) = match show {
        Show::Databases { filter } => {
            let mut listing = Listing::of_text(&["Database"]);
            for name in visible::databases(context) {
                listing.push(cells![name]);
            }
            (listing, filter)
        }
        Show::Tables {
            full,
            database,
            filter,
        } => (
            objects(context, database, &[Kind::Table, Kind::View], *full)?,
            filter,
        ),
        Show::Views { database, filter } => {
            (objects(context, database, &[Kind::View], false)?, filter)
        }
        Show::Streams { database, filter } => {
            (objects(context, database, &[Kind::Stream], false)?, filter)
        }
        Show::Columns {
            full,
            table,
            filter,
        } => (
            columns(context, table, Layout::Show { full: *full })?,
            filter,
        ),
        Show::Variables {
            scope: Scope::Session,
            filter,
        } => (variables(context.variables)?, filter),
        Show::Variables {
            scope: Scope::Global,
            filter,
        } => (
            variables(&Variables::new(context.node.settings.limits))?,
            filter,
        ),
        Show::Partitions { table, filter } => {
            (partitions(context, names.table(table, None)?), filter)
        }
        Show::TableStatus { database, filter } => {
            let database = names.database_name(database.as_deref())?;
            (system::table_status(context, database)?, filter)
        }
        Show::Index { table, filter } => (system::index(names.table(table, None)?), filter),
        Show::Status { filter } => (server::status(context), filter),
        Show::CharacterSets { filter } => (server::character_sets(), filter),
        Show::Collations { filter } => (server::collations(), filter),
        Show::RecycleBin { filter } => (recycle_bin::recycle_bin(context), filter),
        Show::Transactions { database, filter } => {
            return Box::pin(transactions::show(context, database.as_deref(), filter)).await;
        }
        Show::Engines => (server::engines(), &None),
        Show::Processes { full } => {
            let (listing, warnings) = Box::pin(server::processes(context, *full)).await;
            context.warnings.extend(warnings);
            (listing, &None)
        }
        Show::Frontends => (cluster::frontends(context), &None),
        Show::Backends => (cluster::backends(context), &None),
        Show::Tablets { table } => (tablets(context, names.table(table, None)?).await, &None),
        Show::CreateDatabase(name) => {
            let text = statement::create_database(&context.state, name)?;
            return created("Database", name, &text);
        }
        // As in MySQL, SHOW CREATE TABLE takes a view too.
        Show::CreateTable(name) if !matches!(names.object(name)?, Object::View(_)) => {
            return created(
                "Table",
                &name.name,
                &statement::create_table(names.table(name, verb)?),
            );
        }
        Show::CreateTable(name) | Show::CreateView(name) => {
            return created(
                "View",
                &name.name,
                &statement::create_view(&name.name, names.view(name, verb)?),
            );
        }
        Show::CreateStream(name) => {
            let text = statement::create_stream(&context.state, names.stream(name, verb)?)?;
            return created("Stream", &name.name, &text);
        }
        Show::Warnings => bail!(Internal, "the session shows its own warnings"),
    };
    listing.filtered(context, filter.as_ref()).await
}

pub fn describe(context: &mut Context<'_>, name: &Name) -> Result<Response> {
    columns(context, name, Layout::Describe)?.into_response()
}

pub fn warnings(warnings: &[String]) -> Result<Response> {
    let mut listing = Listing::new(&[
        ("Level", ColumnType::String),
        ("Code", ColumnType::Int),
        ("Message", ColumnType::String),
    ]);
    warnings
        .iter()
        .for_each(|warning| listing.push(cells!["Warning", GENERAL_WARNING, warning]));
    listing.into_response()
}

/// One row for each line of a plan. With none, the statement is an INSERT of values.
pub fn plan(plan: Option<String>) -> Result<Response> {
    let text = plan.as_deref().unwrap_or("Values");
    let mut listing = Listing::of_text(&["Explain String"]);
    text.lines().for_each(|line| listing.push(cells![line]));
    listing.into_response()
}

fn created(kind: &str, name: &str, statement: &str) -> Result<Response> {
    let mut listing = Listing::of_text(&[kind, &format!("Create {kind}")]);
    listing.push(cells![name, statement]);
    listing.into_response()
}

fn objects(
    context: &Context<'_>,
    database: &Option<String>,
    kinds: &[Kind],
    full: bool,
) -> Result<Listing> {
    let database = context.names().database_name(database.as_deref())?;
    let found: Vec<_> = if is_system_database(database) {
        let tables = system::SYSTEM_TABLES.iter();
        tables.map(|table| (table.name, Kind::View)).collect()
    } else {
        let objects = visible::objects(context, database)?.into_iter();
        objects
            .map(|(name, object)| (name, Kind::of(object)))
            .collect()
    };
    let width = 1 + usize::from(full);
    let mut listing = Listing::of_text(&[&format!("Tables_in_{database}"), "Table_type"][..width]);
    for (name, kind) in found.into_iter().filter(|(_, kind)| kinds.contains(kind)) {
        let table_type = if kind == Kind::View {
            "VIEW"
        } else {
            "BASE TABLE"
        };
        listing.push(cells![name, table_type][..width].to_vec());
    }
    Ok(listing)
}

fn variables(variables: &Variables) -> Result<Listing> {
    let mut listing =
        Listing::of_text(&["Variable_name", "Value"]).ignoring_case_in(&["Variable_name"]);
    for (name, text) in variables.shown()? {
        listing.push(cells![name, text]);
    }
    Ok(listing)
}

fn partitions(context: &Context<'_>, table: &Table) -> Listing {
    let text = ColumnType::String;
    let mut listing = Listing::new(&[
        ("PartitionId", BigInt),
        ("PartitionName", text),
        ("VisibleVersion", BigInt),
        ("PartitionKey", text),
        ("Range", text),
        ("DistributionKey", text),
        ("Buckets", BigInt),
        ("ReplicationNum", BigInt),
    ]);
    let definition = &table.definition;
    let columns = definition.partition_columns();
    let [partitioned, hashed] = [&columns, &definition.columns_by_id(&definition.hashed)]
        .map(|columns| columns.iter().map(|column| &column.name).join(", "));
    for partition in &table.partitions {
        listing.push(cells![
            partition.id,
            partition.name,
            context.state.head(partition).unwrap_or_default(),
            partitioned,
            statement::partition_values(&partition.bounds, &columns).unwrap_or_default(),
            hashed,
            partition.tablets.len(),
            definition.replicas,
        ]);
    }
    listing
}

async fn tablets(context: &Context<'_>, table: &Table) -> Listing {
    let mut listing = Listing::new(&[
        ("TabletId", BigInt),
        ("ReplicaId", BigInt),
        ("BackendId", ColumnType::LargeInt),
        ("PartitionName", ColumnType::String),
        ("Version", BigInt),
        ("RowCount", BigInt),
        ("DataSize", BigInt),
        ("BinlogSize", BigInt),
        ("State", ColumnType::String),
    ]);
    for status in context.node.replica_statuses(&context.state, table).await {
        listing.push(cells![
            status.tablet,
            status.replica,
            status.backend,
            status.partition,
            status.version,
            status.rows,
            status.bytes,
            status.binlog_bytes,
            status.condition
        ]);
    }
    listing
}
