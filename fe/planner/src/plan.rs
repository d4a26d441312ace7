//! A query whose names and types are settled.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use freshet_common::backend::Batches;
use freshet_common::schema::ResultColumn;
use freshet_common::{ErrorKind, Result};
use freshet_functions::returns_json;
use freshet_scan::distributed::{Coordinator, describe, is_staged};
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{from_datafusion, from_stage};
use crate::scope::Rows;

type Physical = Arc<dyn ExecutionPlan>;

pub struct Plan {
    session: SessionState,
    logical: LogicalPlan,
    columns: Vec<ResultColumn>,
    coordinator: Option<Coordinator>,
}

impl Plan {
    pub(crate) fn new(session: SessionState, rows: Rows) -> Self {
        let described = rows.columns.into_iter().zip(rows.plan.schema().fields());
        let columns = described.map(|(column, field)| ResultColumn {
            name: column.name,
            declared: column.value.declared,
            data_type: field.data_type().clone(),
            nullable: field.is_nullable(),
        });
        Self {
            session,
            columns: columns.collect(),
            logical: rows.plan,
            coordinator: None,
        }
    }

    pub fn columns(&self) -> &[ResultColumn] {
        &self.columns
    }

    /// Lets the query run on backends, if it is large enough.
    pub fn spread_by(&mut self, coordinator: Coordinator) {
        self.coordinator = Some(coordinator);
    }

    /// Dropping the stream stops the query. If a backend fails before the first row, the query runs
    /// again on this node, where each scan can turn to another replica.
    pub async fn execute(&self) -> Result<Batches> {
        let (local, staged) = self.physical().await.map_err(from_datafusion)?;
        if let Some((staged, session)) = staged {
            let mut batches = run(staged, &session)?;
            match batches.next().await {
                Some(Err(error)) if error.kind == ErrorKind::Unavailable => {
                    tracing::warn!("a query runs again on the frontend: {error}");
                }
                first => return Ok(stream::iter(first).chain(batches).boxed()),
            }
        }
        run(local, &self.session)
    }

    /// One line for each step, indented under the step that it feeds.
    pub async fn explain(&self) -> Result<String> {
        let (local, staged) = self.physical().await.map_err(from_datafusion)?;
        Ok(describe(staged.map_or(local, |(plan, _)| plan).as_ref()))
    }

    /// The plan for this node alone, and the one in stages if that is the one to run.
    async fn physical(&self) -> DataFusionResult<(Physical, Option<(Physical, SessionState)>)> {
        let optimized = self.session.optimize(&self.logical)?;
        let create = async |session: &SessionState| {
            let planner = session.query_planner();
            planner.create_physical_plan(&optimized, session).await
        };
        let local = create(&self.session).await?;
        if let Some(coordinator) = &self.coordinator
            && !computes_json(&self.logical)?
            && let Some(session) = coordinator.session_for(&local, &self.session).await?
        {
            return Ok((local, Some((create(&session).await?, session))));
        }
        Ok((local, None))
    }
}

fn run(plan: Physical, session: &SessionState) -> Result<Batches> {
    let explain = if is_staged(plan.as_ref()) {
        from_stage
    } else {
        from_datafusion
    };
    let batches = execute_stream(plan, session.task_ctx()).map_err(explain)?;
    Ok(batches.map_err(explain).boxed())
}

/// A plan that is sent to a backend loses the mark that tells a function's JSON from text.
fn computes_json(plan: &LogicalPlan) -> DataFusionResult<bool> {
    let is_json =
        |part: &Expr| Ok(matches!(part, Expr::ScalarFunction(call) if returns_json(&call.func)));
    plan.exists(|node| {
        let mut found = false;
        node.apply_expressions(|expr| {
            found |= expr.exists(is_json)?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    })
}
