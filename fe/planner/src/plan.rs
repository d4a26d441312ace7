//! Optimizes and runs a bound query, either on this frontend or in stages on the backends.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use freshet_api::backend::BatchStream;
use freshet_exec::distributed::{
    DistributedSink, QueryCoordinator, RemoteWarnings, describe, is_distributed, writes_on_backends,
};
use freshet_functions::external;
use freshet_types::schema::ResultColumn;
use freshet_types::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};

use crate::binder::BoundRelation;
use crate::error::{PlannerError, from_datafusion, from_stage_error};
use crate::materialize::{MaterializedTable, RecursiveStep, reads_temporary_table};
use crate::opaque::is_opaque;

/// Builds the sink that a write's rows go to. It is called only for a query that runs in stages,
/// because a sink has to list every tablet of its table.
pub type MakeSink<'a> = &'a (dyn Fn() -> Result<DistributedSink> + Sync);

/// The result of [`QueryPlan::execute_into`].
pub enum QueryOutput {
    Rows(BatchStream),
    /// The backends have written the rows. The batches hold their
    /// [`freshet_exec::distributed::TaskReceipt`]s.
    Receipts(BatchStream),
}

struct PhysicalPlan {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    has_sink: bool,
    remote_warnings: Option<RemoteWarnings>,
}

/// A query whose names and types are resolved. It is optimized when it is executed or explained.
pub struct QueryPlan {
    session: SessionState,
    runtime: Arc<RuntimeEnv>,
    /// The temporary tables, which are filled in this order before the query itself runs.
    tables: Vec<MaterializedTable>,
    logical: LogicalPlan,
    columns: Vec<ResultColumn>,
    coordinator: Option<QueryCoordinator>,
}

impl QueryPlan {
    pub(crate) fn new(
        session: SessionState,
        runtime: Arc<RuntimeEnv>,
        tables: Vec<MaterializedTable>,
        rows: BoundRelation,
    ) -> Self {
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
            tables,
            columns: columns.collect(),
            logical: rows.plan,
            coordinator: None,
        }
    }

    pub fn columns(&self) -> &[ResultColumn] {
        &self.columns
    }

    /// Lets the query be distributed over the backends, if it is large enough.
    pub fn distribute_with(&mut self, coordinator: QueryCoordinator) {
        self.coordinator = Some(coordinator);
    }

    /// Starts the query, and returns its rows. Dropping the stream stops the query.
    ///
    /// If the query runs in stages, this waits for its first rows. So if a backend fails before
    /// them, the caller can still run the query again.
    pub async fn execute(&self) -> Result<BatchStream> {
        self.materialize().await?;
        self.physical(&self.logical, None).await?.run().await
    }

    /// Starts the query of a write. If the query can run to its end on the backends, they write the
    /// rows to the sink themselves. Otherwise the rows are returned, for the caller to write.
    pub async fn execute_into(&self, sink: MakeSink<'_>) -> Result<QueryOutput> {
        self.materialize().await?;
        let physical = self.physical(&self.logical, Some(sink)).await?;
        Ok(match physical.has_sink {
            true => QueryOutput::Receipts(physical.run().await?),
            false => QueryOutput::Rows(physical.run().await?),
        })
    }

    /// Describes the plan for EXPLAIN: one line for each operator, indented under the one that it
    /// feeds.
    pub async fn explain(&self, sink: Option<MakeSink<'_>>) -> Result<String> {
        let described = async |plan, sink| -> Result<String> {
            Ok(describe(self.physical(plan, sink).await?.plan.as_ref()))
        };
        let mut text = described(&self.logical, sink).await?;
        for table in &self.tables {
            let (name, query) = (&table.name, described(&table.query, None).await?);
            text += &format!("Temporary table {name}:\n{query}");
            if let Some(recursion) = &table.recursion {
                let step = described(&recursion.step, None).await?;
                text += &format!("Each step of {name}:\n{step}");
            }
        }
        Ok(text)
    }

    async fn materialize(&self) -> Result<(), PlannerError> {
        for table in &self.tables {
            table.table.clear();
            let query = self.physical(&table.query, None).await?;
            let context = query.context.clone();
            let rows = query.run().await?.map_err(external).boxed();
            let count = table.table.append(rows, &context).await?;
            if let Some(recursion) = &table.recursion {
                self.recurse(table, recursion, count).await?;
            }
        }
        Ok(())
    }

    /// Runs the steps of a recursive table until they add no rows. The table already holds `total`
    /// rows from its first query.
    async fn recurse(
        &self,
        MaterializedTable { name, table, .. }: &MaterializedTable,
        recursion: &RecursiveStep,
        mut total: usize,
    ) -> Result<(), PlannerError> {
        let PhysicalPlan { plan, context, .. } = self.physical(&recursion.step, None).await?;
        let (latest, next) = (&recursion.latest, table.empty_copy());
        latest.clear();
        let (mut added, mut steps) = (latest.append(table.rows(), &context).await?, 0);
        while added > 0 && total < recursion.rows_max {
            steps += 1;
            if steps > recursion.steps_max {
                bail!(
                    RecursionDepth,
                    "Recursive query '{name}' aborted after {steps} iterations. Try increasing \
                     @@cte_max_recursion_depth to a larger value"
                );
            }
            let rows = freshet_exec::execute(reset_plan_states(plan.clone())?, context.clone())?;
            next.append(rows, &context).await?;
            next.move_to(latest);
            added = table.append(latest.rows(), &context).await?;
            total += added;
        }
        Ok(())
    }

    /// Optimizes a logical plan and builds its physical plan, which is cut into stages for the
    /// backends if the coordinator finds it large enough.
    async fn physical(
        &self,
        logical: &LogicalPlan,
        sink: Option<MakeSink<'_>>,
    ) -> Result<PhysicalPlan, PlannerError> {
        let optimized = self.session.optimize(logical)?;
        // A constant is repeated for each row of a batch, so a long one calls for smaller batches.
        let rows_max = self.session.config().batch_size();
        let rows = freshet_exec::batch_rows(longest_text(&optimized)?, rows_max);
        let narrowed = (rows < rows_max).then(|| {
            let mut session = self.session.clone();
            set_batch_size(&mut session, rows);
            session
        });
        let base = narrowed.as_ref().unwrap_or(&self.session);
        let create = async |session: &SessionState, has_sink| {
            let planner = session.query_planner();
            let plan = planner.create_physical_plan(&optimized, session).await?;
            Ok::<_, PlannerError>(PhysicalPlan {
                plan,
                context: Arc::new(TaskContext::from(session).with_runtime(self.runtime.clone())),
                has_sink,
                remote_warnings: None,
            })
        };
        // The local plan is always built, since only a physical plan tells which tablets are read.
        let local = create(base, false).await?;
        if let Some(coordinator) = &self.coordinator
            && !must_run_locally(logical)?
            && let Some(workers) = coordinator.workers_for(&local.plan).await?
        {
            let session = |sink| coordinator.session(workers.clone(), base, sink);
            if let Some(sink) = sink {
                let writing = create(&session(Some(sink()?))?, true).await?;
                if writes_on_backends(writing.plan.as_ref()) {
                    return Ok(writing);
                }
            }
            return Ok(PhysicalPlan {
                remote_warnings: coordinator.warnings(&workers, base),
                ..create(&session(None)?, false).await?
            });
        }
        Ok(local)
    }
}

impl PhysicalPlan {
    async fn run(self) -> Result<BatchStream> {
        let Self { plan, context, .. } = self;
        if !is_distributed(plan.as_ref()) {
            let batches = freshet_exec::execute(plan, context).map_err(from_datafusion)?;
            return Ok(batches.map_err(from_datafusion).boxed());
        }
        let batches = freshet_exec::execute(plan, context).map_err(from_stage_error)?;
        // The client gets the number of warnings with the end of the rows, so the backends'
        // warnings are gathered before the stream ends.
        let gathered = stream::iter(self.remote_warnings).filter_map(|warnings| async move {
            warnings.gather().await;
            None
        });
        let mut batches = batches
            .map_err(from_stage_error)
            .chain(gathered)
            .fuse()
            .boxed();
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

/// Returns the length in bytes of the plan's longest text constant.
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

/// Whether the plan has an opaque call or a temporary table, neither of which can be sent to a
/// backend.
fn must_run_locally(plan: &LogicalPlan) -> DataFusionResult<bool> {
    let stays = |part: &Expr| Ok(matches!(part, Expr::ScalarFunction(it) if is_opaque(&it.func)));
    plan.exists(|node| {
        let mut found = reads_temporary_table(node);
        node.apply_expressions(|expr| {
            found |= expr.exists(stays)?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    })
}
