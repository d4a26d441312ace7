//! The crate's entry point, which binds a query and gives it a DataFusion session of its own.

use std::sync::Arc;

use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;
use freshet_exec::QueryRuntime;
use freshet_functions::{FixResultTypes, StatementClock};
use freshet_types::Result;
use sqlparser::ast::Query;

use crate::binder::{Binder, QueryContext};
use crate::error::from_datafusion;
use crate::materialize::{MaterializedTable, share_subplans};
use crate::opaque::limit_rewrite_growth;
use crate::plan::set_batch_size;
use crate::strict::StrictPass;
use crate::{Catalog, LossyConversions, QueryEnvironment, QueryPlan, optimizer};

/// Plans queries. A frontend has one, which all its sessions share.
pub struct Planner {
    runtime: QueryRuntime,
    /// Copies a template session, which lists no functions since expressions hold their own. This
    /// is a closure in order to hide the template's type. The compiler takes seconds to prove that
    /// type `Sync`, and would do so again for each async trait method that holds a planner.
    new_session: Box<dyn Fn() -> SessionState + Send + Sync>,
}

impl Planner {
    pub fn new(runtime: QueryRuntime) -> Result<Self> {
        let mut config = SessionConfig::new();
        freshet_exec::configure(&mut config);
        let mut template = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime.environment.clone())
            .with_optimizer_rules(optimizer::logical_rules())
            .with_physical_optimizer_rules(optimizer::physical_rules())
            .build();
        template
            .register_function_rewrite(Arc::new(FixResultTypes))
            .map_err(from_datafusion)?;
        Ok(Self {
            runtime,
            new_session: Box::new(move || template.clone()),
        })
    }

    pub fn runtime(&self) -> QueryRuntime {
        self.runtime.clone()
    }

    /// Binds a query, asking `catalog` for each table that it names. No rows are read until the
    /// plan is executed.
    pub fn plan(
        &self,
        query: &Query,
        catalog: &mut dyn Catalog,
        environment: &QueryEnvironment,
    ) -> Result<QueryPlan> {
        let context = QueryContext::top(environment.database.as_deref());
        let mut binder = Binder::new(catalog, environment);
        let mut rows = binder.bind_query(query, context)?;
        let mut tables;
        (tables, rows.plan) = share_subplans(std::mem::take(&mut binder.materialized), rows.plan)?;
        let mut strict = StrictPass {
            column_names: &mut binder.column_names,
            subquery_columns: &binder.subquery_columns,
        };
        let plans = tables.iter_mut().flat_map(MaterializedTable::plans_mut);
        for plan in plans.chain([&mut rows.plan]) {
            if let LossyConversions::Fail = environment.lossy_conversions {
                *plan = strict.make_strict(std::mem::take(plan))?;
            }
            *plan = limit_rewrite_growth(std::mem::take(plan)).map_err(from_datafusion)?;
        }
        let mut session = (self.new_session)();
        session
            .config_mut()
            .set_extension(Arc::new(environment.execution.clone()));
        set_batch_size(
            &mut session,
            freshet_exec::batch_size(environment.batch_size),
        );
        let extensions = &mut session.config_mut().options_mut().extensions;
        extensions.insert(StatementClock {
            now: environment.now,
            time_zone: environment.time_zone,
        });
        if let LossyConversions::Warn(warnings) = &environment.lossy_conversions {
            extensions.insert(warnings.clone());
        }
        session.mark_start_execution();
        let runtime = self.runtime.environment_for(&environment.execution);
        Ok(QueryPlan::new(session, runtime, tables, rows))
    }
}
