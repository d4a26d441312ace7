//! The last stage of an `INSERT ... SELECT`, UPDATE, DELETE or MERGE: each task stages the rows
//! that it has computed as a write of its own, and sends the frontend only a receipt.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, BinaryArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::expressions::{Column, case, is_null};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, execute_stream,
};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion_distributed::{DistributedTaskContext, NetworkBoundaryExt};
use freshet_client::write::{
    ChangeWriter, DelegatedWrite, DelegationContext, LayoutPlacement, RowChange, StatementWriters,
    WriteReceipt,
};
use freshet_functions::external;
use freshet_rpc::{decode, encode};
use freshet_types::{WriteId, error};
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};

/// How many LSNs are reserved for each task, so that tasks can number their rows independently.
const TASK_ROWS_MAX: i64 = 1 << 36;

/// Tells the tasks of a distributed query where to write their rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DistributedSink {
    #[serde(rename = "commission")]
    pub delegated_write: Arc<DelegatedWrite>,
    /// What an UPDATE, DELETE or MERGE does with the rows. Without it, they are inserted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<Arc<RowChange>>,
    /// The last LSN that the transaction has used so far.
    pub last_lsn: i64,
}

/// What one task has staged. The statement's write is complete only with a receipt from each of the
/// `tasks`.
#[derive(Serialize, Deserialize)]
pub struct TaskReceipt {
    pub task: usize,
    pub tasks: usize,
    pub rows: u64,
    pub receipt: WriteReceipt,
    /// As in [`StatementWriters::appends`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub appends: Option<WriteReceipt>,
}

impl TaskReceipt {
    pub fn all_in(batch: &RecordBatch) -> freshet_types::Result<Vec<Self>> {
        let messages = batch.column(0).as_binary::<i32>();
        messages.iter().flatten().map(decode).collect()
    }
}

#[derive(Clone)]
pub struct WriteExec {
    input: Arc<dyn ExecutionPlan>,
    pub(super) sink: DistributedSink,
    /// `None` on a frontend, which only plans this step.
    delegation: Option<DelegationContext>,
    properties: Arc<PlanProperties>,
}

impl WriteExec {
    pub(super) fn new(
        input: Arc<dyn ExecutionPlan>,
        sink: DistributedSink,
        delegation: Option<DelegationContext>,
    ) -> Self {
        let schema = Schema::new(vec![Field::new("receipt", DataType::Binary, false)]);
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema)),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Self {
            input,
            sink,
            delegation,
            properties: Arc::new(properties),
        }
    }

    async fn run(self, context: Arc<TaskContext>) -> Result<RecordBatch> {
        let delegation = self
            .delegation
            .as_ref()
            .expect("only a backend runs this step");
        let task = DistributedTaskContext::from_ctx(&context);
        let last_lsn = self.sink.last_lsn + task.task_index as i64 * TASK_ROWS_MAX;
        let batches = execute_stream(self.input.clone(), context)?;
        let write = &self.sink.delegated_write;
        let (rows, writers) = match &self.sink.change {
            None => insert(write, delegation, last_lsn, batches).await?,
            Some(change) => {
                let lsns = (last_lsn, last_lsn + task.task_count as i64 * TASK_ROWS_MAX);
                change_rows(change, write, delegation, lsns, batches).await?
            }
        };
        if rows > TASK_ROWS_MAX as u64 {
            return Err(external(error!(
                LimitExceeded,
                "One statement can write at most {TASK_ROWS_MAX} rows from each backend"
            )));
        }
        let (durable, _) = writers.main.seal().await.map_err(external)?;
        let appends = match writers.appends {
            Some(writer) => Some(writer.seal().await.map_err(external)?.0.into_receipt()),
            None => None,
        };
        let message = encode(&TaskReceipt {
            task: task.task_index,
            tasks: task.task_count,
            rows,
            receipt: durable.into_receipt(),
            appends,
        });
        let column = Arc::new(BinaryArray::from_iter_values([message]));
        Ok(RecordBatch::try_new(self.schema(), vec![column])?)
    }
}

/// The number of rows that a task has written, and its writers, which have yet to be sealed.
type TaskWriters = (u64, StatementWriters<LayoutPlacement>);

async fn insert(
    write: &DelegatedWrite,
    delegation: &DelegationContext,
    last_lsn: i64,
    mut batches: SendableRecordBatchStream,
) -> Result<TaskWriters> {
    let (mut writer, mut count) = (write.open(delegation, WriteId::random(), last_lsn), 0);
    while let Some(batch) = batches.try_next().await? {
        let rows = write.column_list.fill(batch.columns(), batch.num_rows());
        let written = writer.write(rows.map_err(external)?);
        written.await.map_err(external)?;
        count += batch.num_rows() as u64;
    }
    let (main, appends) = (writer, None);
    Ok((count, StatementWriters { main, appends }))
}

async fn change_rows(
    change: &RowChange,
    write: &DelegatedWrite,
    delegation: &DelegationContext,
    lsns: (i64, i64),
    mut batches: SendableRecordBatchStream,
) -> Result<TaskWriters> {
    let target = write.column_list.target().clone();
    let open = |kind, last_lsn| Ok(write.open_as(kind, delegation, WriteId::random(), last_lsn));
    let mut writer = ChangeWriter::new(change, target, lsns, open).map_err(external)?;
    while let Some(batch) = batches.try_next().await? {
        writer.write(batch).await.map_err(external)?;
    }
    Ok(writer.finish())
}

/// Whether a plan that was made with a sink writes from the backends. It does not if its last step,
/// such as a sort, needs all the rows in one place.
pub fn writes_on_backends(plan: &dyn ExecutionPlan) -> bool {
    match &plan.children()[..] {
        _ if plan.is_network_boundary() => true,
        [input] if !plan.is::<WriteExec>() => writes_on_backends(input.as_ref()),
        _ => false,
    }
}

impl DistributedSink {
    /// If a join can match a target row more than once, sends all of its matches to one task, which
    /// can then tell. The rows that a MERGE inserts have no target row, so their keys spread them.
    fn gather_matches(
        &self,
        rows: Arc<dyn ExecutionPlan>,
        streams: usize,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let table = &self.delegated_write.column_list.target().schema;
        let Some(change) = &self.change else {
            return Ok(rows);
        };
        let Some(identity) = change.identity_position(table) else {
            return Ok(rows);
        };
        let schema = rows.schema();
        let column = |position: usize| -> Arc<dyn PhysicalExpr> {
            Arc::new(Column::new(schema.field(position).name(), position))
        };
        let mut hashed = vec![column(identity), column(identity + 1)];
        for key in change.inserted_key_positions() {
            let if_unmatched = (is_null(column(identity + 1))?, column(key));
            hashed.push(case(None, vec![if_unmatched], None)?);
        }
        let partitioning = Partitioning::Hash(hashed, streams);
        Ok(Arc::new(RepartitionExec::try_new(rows, partitioning)?))
    }
}

/// The write is added after the optimizer has run, so that nothing is moved across it.
#[async_trait]
impl QueryPlanner for DistributedSink {
    async fn create_physical_plan(
        &self,
        query: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let planner = DefaultPhysicalPlanner::default();
        let rows = planner.create_physical_plan(query, session).await?;
        let rows = self.gather_matches(rows, session.config().target_partitions())?;
        let write = Arc::new(WriteExec::new(rows, self.clone(), None));
        // The distributed planner cuts a stage below this node, which puts the write on the
        // backends.
        Ok(Arc::new(CoalescePartitionsExec::new(write)))
    }
}

impl ExecutionPlan for WriteExec {
    fn name(&self) -> &str {
        "WriteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self {
            input: children.remove(0),
            ..Self::clone(&self)
        }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            stream::once(self.clone().run(context)),
        )))
    }
}

impl DisplayAs for WriteExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl fmt::Debug for WriteExec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let table = &self.sink.delegated_write.column_list.target().name;
        write!(formatter, "Write: {table}")
    }
}
