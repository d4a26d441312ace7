//! Generic plans: lookups that are bound once, and then run with other parameters and snapshots.
//!
//! Binding depends on the query, the types of its parameters and the columns of its table. A plan
//! keeps all three, and runs only while they are the same. So no DDL has to invalidate it.

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use freshet_api::backend::BatchStream;
use freshet_exec::ScanProvider;
use freshet_syntax::TableSource;
use freshet_types::schema::ResultColumn;
use freshet_types::{Result, bail};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use itertools::Itertools;
use sqlparser::ast::Query;

use crate::binder::{Binder, parameter_value};
use crate::error::from_datafusion;
use crate::lookup::LookupQuery;
use crate::{Catalog, Planner, QueryEnvironment, Relation, RelationColumn};

pub struct GenericPlan {
    query: Query,
    parameter_types: Vec<DataType>,
    table: BoundTable,
    lookup: LookupQuery,
    pub columns: Vec<ResultColumn>,
}

/// A table reference, and the columns that it had.
struct BoundTable {
    source: TableSource,
    columns: Vec<RelationColumn>,
    schema: SchemaRef,
}

/// A running lookup. It gives `None` if it finds too many rows, and needs a plan of its own.
pub type RunningLookup<'a> = BoxFuture<'a, Result<Option<BatchStream>>>;

impl GenericPlan {
    /// Fails as unsupported unless the query is a lookup that can have a generic plan.
    pub fn new(
        planner: &Planner,
        query: &Query,
        catalog: &mut dyn Catalog,
        environment: &QueryEnvironment,
    ) -> Result<Self> {
        let mut catalog = RecordingCatalog {
            catalog,
            table: None,
        };
        let mut binder = Binder::new(&mut catalog, environment);
        binder.is_generic = true;
        let plan = planner.plan_with(binder, query, environment)?;
        let Some(((lookup, columns), table)) = plan.into_lookup().zip(catalog.table) else {
            bail!(Unsupported, "Only a lookup can have a generic plan");
        };
        Ok(Self {
            query: query.clone(),
            parameter_types: parameters(environment)?
                .iter()
                .map(ScalarValue::data_type)
                .collect(),
            table,
            lookup,
            columns,
        })
    }

    /// Starts the lookup. Returns `None` if the query would now be bound differently.
    pub fn start(
        &self,
        planner: &Planner,
        query: &Query,
        catalog: &mut dyn Catalog,
        environment: &QueryEnvironment,
    ) -> Option<RunningLookup<'_>> {
        let values = parameters(environment).ok()?;
        let types = values.iter().map(ScalarValue::data_type);
        if *query != self.query || !types.eq(self.parameter_types.iter().cloned()) {
            return None;
        }
        let relation = catalog.resolve(&self.table.source, environment.database.as_deref());
        let Ok(Relation::Table { provider, columns }) = relation else {
            return None;
        };
        if columns != self.table.columns || provider.schema() != self.table.schema {
            return None;
        }
        let table = provider.downcast_ref::<ScanProvider>()?.clone();
        let context = planner.task_context(environment);
        let rows = async move { self.lookup.run(Some(&table), &values, context).await };
        Some(rows.map_err(from_datafusion).boxed())
    }
}

fn parameters(environment: &QueryEnvironment) -> Result<Vec<ScalarValue>> {
    let values = environment.parameters.iter().map(parameter_value);
    values.try_collect().map_err(Into::into)
}

/// Notes the one table that a query reads.
struct RecordingCatalog<'a> {
    catalog: &'a mut dyn Catalog,
    table: Option<BoundTable>,
}

impl Catalog for RecordingCatalog<'_> {
    fn resolve(&mut self, source: &TableSource, database: Option<&str>) -> Result<Relation> {
        let relation = self.catalog.resolve(source, database)?;
        let (None, Relation::Table { provider, columns }) = (&self.table, &relation) else {
            bail!(Unsupported, "A generic plan can read only one table");
        };
        self.table = Some(BoundTable {
            source: source.clone(),
            columns: columns.clone(),
            schema: provider.schema(),
        });
        Ok(relation)
    }
}
