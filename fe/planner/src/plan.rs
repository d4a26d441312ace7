//! A query whose names and types are settled.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use freshet_common::Result;
use freshet_common::backend::Batches;
use freshet_common::schema::ResultColumn;
use freshet_functions::returns_json;
use freshet_scan::distributed::{
    Coordinator, RemoteWarnings, Sink, describe, is_staged, writes_on_backends,
};
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{Failure, from_datafusion, from_stage};
use crate::scope::Rows;
use crate::seal::is_sealed;

/// Called only for a query that runs in stages, since a sink lists every tablet of its table.
pub type MakeSink<'a> = &'a (dyn Fn() -> Result<Sink> + Sync);

pub enum Outflow {
    Rows(Batches),
    /// The rows have been written, and these hold [`freshet_scan::distributed::TaskReceipt`]s.
    Receipts(Batches),
}

struct Physical {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    has_sink: bool,
    remote_warnings: Option<RemoteWarnings>,
}

pub struct Plan {
    session: SessionState,
    runtime: Arc<RuntimeEnv>,
    logical: LogicalPlan,
    columns: Vec<ResultColumn>,
    coordinator: Option<Coordinator>,
}

impl Plan {
    pub(crate) fn new(session: SessionState, runtime: Arc<RuntimeEnv>, rows: Rows) -> Self {
        let described = rows.columns.into_iter().zip(rows.plan.schema().fields());
        let columns = described.map(|(column, field)| ResultColumn {
            name: column.name,
            origin: column.origin,
            declared: column.value.declared,
            data_type: field.data_type().clone(),
            nullable: field.is_nullable(),
        });
        Self {
            session,
            runtime,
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

    /// Dropping the stream stops the query. It waits for the first rows of a query in stages, so
    /// that if a backend fails before them the caller can still run it again.
    pub async fn execute(&self) -> Result<Batches> {
        self.physical(None).await?.run().await
    }

    /// Has the backends write the rows to a sink, if the query can run on them to its end.
    pub async fn execute_into(&self, sink: MakeSink<'_>) -> Result<Outflow> {
        let physical = self.physical(Some(sink)).await?;
        Ok(match physical.has_sink {
            true => Outflow::Receipts(physical.run().await?),
            false => Outflow::Rows(physical.run().await?),
        })
    }

    /// One line for each step, indented under the step that it feeds.
    pub async fn explain(&self, sink: Option<MakeSink<'_>>) -> Result<String> {
        Ok(describe(self.physical(sink).await?.plan.as_ref()))
    }

    async fn physical(&self, sink: Option<MakeSink<'_>>) -> Result<Physical, Failure> {
        let optimized = self.session.optimize(&self.logical)?;
        // A constant is repeated for each row of a batch.
        let rows_max = self.session.config().batch_size();
        let rows = freshet_scan::batch_rows(longest_text(&optimized)?, rows_max);
        let narrowed = (rows < rows_max).then(|| {
            let mut session = self.session.clone();
            set_batch_size(&mut session, rows);
            session
        });
        let base = narrowed.as_ref().unwrap_or(&self.session);
        let create = async |session: &SessionState, has_sink| {
            let planner = session.query_planner();
            let plan = planner.create_physical_plan(&optimized, session).await?;
            Ok::<_, Failure>(Physical {
                plan,
                context: Arc::new(TaskContext::from(session).with_runtime(self.runtime.clone())),
                has_sink,
                remote_warnings: None,
            })
        };
        // Only a physical plan tells which tablets are read.
        let local = create(base, false).await?;
        if let Some(coordinator) = &self.coordinator
            && !must_stay(&self.logical)?
            && let Some(workers) = coordinator.workers_for(&local.plan).await?
        {
            let session = |sink| coordinator.session(workers.clone(), base, sink);
            if let Some(sink) = sink {
                let writing = create(&session(Some(sink()?))?, true).await?;
                if writes_on_backends(writing.plan.as_ref()) {
                    return Ok(writing);
                }
            }
            return Ok(Physical {
                remote_warnings: coordinator.warnings(&workers, base),
                ..create(&session(None)?, false).await?
            });
        }
        Ok(local)
    }
}

impl Physical {
    async fn run(self) -> Result<Batches> {
        let Self { plan, context, .. } = self;
        if !is_staged(plan.as_ref()) {
            let batches = freshet_scan::execute(plan, context).map_err(from_datafusion)?;
            return Ok(batches.map_err(from_datafusion).boxed());
        }
        let batches = freshet_scan::execute(plan, context).map_err(from_stage)?;
        // The client is told the number of warnings along with the end of the rows.
        let gathered = stream::iter(self.remote_warnings).filter_map(|warnings| async move {
            warnings.gather().await;
            None
        });
        let mut batches = batches.map_err(from_stage).chain(gathered).fuse().boxed();
        let first = batches.try_next().await?;
        Ok(stream::iter(first.map(Ok)).chain(batches).boxed())
    }
}

pub(crate) fn set_batch_size(session: &mut SessionState, rows: usize) {
    let config = session.config_mut();
    if config.batch_size() != rows {
        *config = config.clone().with_batch_size(rows);
    }
}

/// The length of the plan's longest constant.
fn longest_text(plan: &LogicalPlan) -> DataFusionResult<usize> {
    let mut longest = 0;
    let mut measure = |part: &Expr| {
        let text = part.as_literal().and_then(|value| value.try_as_str()?);
        longest = longest.max(text.map_or(0, str::len));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply(|node| node.apply_expressions(|expr| expr.apply(&mut measure)))?;
    Ok(longest)
}

/// A plan that is sent to a backend loses the mark that tells a function's JSON from text, and
/// a sealed part cannot be sent at all.
fn must_stay(plan: &LogicalPlan) -> DataFusionResult<bool> {
    let stays = |part: &Expr| {
        Ok(
            matches!(part, Expr::ScalarFunction(call) if returns_json(&call.func) || is_sealed(&call.func)),
        )
    };
    plan.exists(|node| {
        let mut found = false;
        node.apply_expressions(|expr| {
            found |= expr.exists(stays)?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    })
}
