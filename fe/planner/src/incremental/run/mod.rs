//! Runs a maintenance plan.
//!
//! Sources are read as they are now. A state table shows its old rows until its operator has run,
//! and its new rows from then on. The operators run in order, so whatever an operator reads below
//! itself is already up to date.

mod changes;
mod consolidate;
mod groups;
mod rows;
mod totals;
mod write;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::logical_expr::LogicalPlan;
use freshet_api::backend::BatchStream;
use freshet_exec::TemporaryTable;
use freshet_functions::external;
use futures::{StreamExt, TryStreamExt};

use self::changes::OperatorDelta;
pub use self::changes::{SourceChanges, ViewChanges};
use super::relations::values;
use super::stateful::{StatefulKind, StatefulOperator};
use super::{MaintenancePlan, ViewTable, ViewTables};
use crate::error::Result;
use crate::materialize::temporary_table;
use crate::{Planner, QueryEnvironment, QueryPlan, nodes};

/// One build or refresh.
struct PlanRun<'a> {
    planner: &'a Planner,
    context: Arc<TaskContext>,
    tables: &'a mut dyn ViewTables,
    /// The rows that a build has given to each state table. It reads them from here, since rows
    /// that have not been committed have no index.
    built: HashMap<ViewTable, LogicalPlan>,
    /// The changes to each table that has any.
    changes: HashMap<ViewTable, ViewChanges>,
    /// The deltas that have been worked out, by the address of their operator.
    deltas: HashMap<usize, Option<OperatorDelta>>,
}

/// Rows in a temporary table.
struct HeldRows {
    table: TemporaryTable,
    scan: LogicalPlan,
    count: usize,
}

impl MaintenancePlan {
    /// Fills the view's tables, which must be empty.
    pub async fn build(
        &self,
        planner: &Planner,
        environment: &QueryEnvironment,
        tables: &mut dyn ViewTables,
    ) -> freshet_types::Result<()> {
        let mut run = PlanRun::new(planner, environment, tables);
        for operator in &self.operators {
            run.build(operator).await?;
        }
        Ok(())
    }

    /// Applies the changes of each source, and returns those to the view's own rows.
    pub async fn refresh(
        &self,
        planner: &Planner,
        environment: &QueryEnvironment,
        tables: &mut dyn ViewTables,
        sources: Vec<SourceChanges>,
    ) -> freshet_types::Result<Option<ViewChanges>> {
        let mut run = PlanRun::new(planner, environment, tables);
        for (position, source) in sources.into_iter().enumerate() {
            let table = ViewTable::Source(position);
            run.changes
                .extend(source.into_delta()?.map(|it| (table, it)));
        }
        for operator in &self.operators {
            let delta = run.refresh(operator).await?;
            run.changes
                .extend(delta.map(|it| (operator.table, ViewChanges(it))));
        }
        Ok(run.changes.remove(&ViewTable::Result))
    }
}

impl<'a> PlanRun<'a> {
    fn new(
        planner: &'a Planner,
        environment: &QueryEnvironment,
        tables: &'a mut dyn ViewTables,
    ) -> Self {
        Self {
            planner,
            context: planner.task_context(environment),
            tables,
            built: HashMap::new(),
            changes: HashMap::new(),
            deltas: HashMap::new(),
        }
    }

    async fn build(&mut self, operator: &StatefulOperator) -> Result<()> {
        let input = self.rows(&operator.input)?;
        let mut rows = match &operator.kind {
            StatefulKind::Copy => input,
            StatefulKind::Totals(totals) => totals.compute(input)?,
            StatefulKind::Groups(groups) => groups.compute(input)?,
            StatefulKind::Top(top) => top.fill(input)?,
        };
        rows = nodes::project(rows, values(&operator.stored.columns()))?;
        if operator.table != ViewTable::Result {
            let mut query = self.query(rows.clone());
            if let Some(coordinator) = self.tables.coordinator() {
                query.distribute_with(coordinator);
            }
            rows = self.hold_batches(&rows, query.execute().await?).await?.scan;
            self.built.insert(operator.table, rows.clone());
        }
        self.insert(operator, rows).await
    }

    /// Brings an operator's table up to date, and returns the table's delta.
    async fn refresh(&mut self, operator: &StatefulOperator) -> Result<Option<LogicalPlan>> {
        let delta = match &operator.kind {
            StatefulKind::Totals(totals) => return self.adjust_totals(operator, totals).await,
            StatefulKind::Copy => self.consolidated_delta(&operator.input).await?,
            StatefulKind::Groups(groups) => self.recompute_groups(operator, groups).await?,
            StatefulKind::Top(top) => self.update_top(operator, top).await?,
        };
        if let Some(delta) = &delta {
            self.apply(operator, delta).await?;
        }
        Ok(delta)
    }

    fn query(&self, plan: LogicalPlan) -> QueryPlan {
        self.planner.query_of(plan, self.context.clone())
    }

    /// Runs a plan into a temporary table.
    async fn hold(&self, plan: LogicalPlan) -> Result<HeldRows> {
        let batches = self.query(plan.clone()).execute().await?;
        self.hold_batches(&plan, batches).await
    }

    async fn hold_batches(&self, like: &LogicalPlan, batches: BatchStream) -> Result<HeldRows> {
        let (table, scan) = temporary_table("rows", like)?;
        let batches = batches.map_err(external).boxed();
        let count = table.append(batches, &self.context).await?;
        Ok(HeldRows { table, scan, count })
    }
}

impl HeldRows {
    fn if_any(self) -> Option<LogicalPlan> {
        (self.count > 0).then_some(self.scan)
    }
}
