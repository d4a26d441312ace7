//! A Grace hash join. If the left side does not fit in memory, both sides are split by key and each
//! pair of parts is joined alone. DataFusion's operator joins whatever fits.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{JoinType, resources_err};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use freshet_common::memory::{self, SMALL_BYTES, batch_bytes};
use futures::{StreamExt, TryStreamExt, stream};

use super::CONSUMER;
use super::pace::paced;
use super::spill::{Part, split};
use crate::read::Rows;
use crate::sort::{as_plan, sorted_by};
use crate::wide_rows::{batch_rows, text_bytes_max};

/// A part that still does not fit after so many splits is mostly one key.
const SPLITS_MAX: u64 = 3;
/// What the hash table takes for each row.
const ENTRY_BYTES: usize = 40;

#[derive(Clone)]
pub(super) struct Join {
    plan: Arc<HashJoinExec>,
    context: Arc<TaskContext>,
    splits: u64,
}

/// The rows from which a hash table is built.
struct Build {
    batches: Vec<RecordBatch>,
    reservation: MemoryReservation,
    /// No more rows follow them.
    is_last: bool,
}

impl Join {
    pub fn new(plan: &HashJoinExec, context: Arc<TaskContext>) -> Result<Self> {
        Ok(Self {
            plan: Arc::new(plan.builder().reset_state().with_fetch(None).build()?),
            context,
            splits: 0,
        })
    }

    pub fn run(self, left: Rows, right: Rows) -> Rows {
        stream::once(self.start(left, right)).try_flatten().boxed()
    }

    async fn start(self, mut left: Rows, right: Rows) -> Result<Rows> {
        let build = self.gather(&mut left).await?;
        if build.is_last {
            return self.join(build, right, false).await;
        }
        let (plan, context) = (self.plan.clone(), self.context.clone());
        let (left_keys, right_keys) = plan.on().iter().cloned().unzip();
        let left = stream::iter(build.batches).map(Ok).chain(left).boxed();
        let lefts = split(left, plan.left().schema(), left_keys, self.splits, &context).await?;
        drop(build.reservation);
        let rights = split(
            right,
            plan.right().schema(),
            right_keys,
            self.splits,
            &context,
        )
        .await?;
        let pairs = lefts.into_iter().zip(rights);
        let joined = pairs.map(move |(left, right)| self.clone().join_parts(left, right));
        let rows = stream::iter(joined).try_flatten().boxed();
        // The plan may count on the join to keep the order of its right side.
        match plan.properties().output_ordering() {
            Some(order) => sorted_by(rows, plan.schema(), order.clone(), context),
            None => Ok(rows),
        }
    }

    fn join_parts(mut self, left: Part, right: Part) -> Result<Rows> {
        self.splits += 1;
        match self.splits < SPLITS_MAX {
            true => Ok(self.run(left.read()?, right.read()?)),
            false => self.join_in_blocks(left, right),
        }
    }

    /// Joins each block of one side with all of the other. That is right only for a side whose rows'
    /// outcomes do not depend on one another, and a full join has none.
    fn join_in_blocks(self, left: Part, right: Part) -> Result<Rows> {
        use JoinType::{Full, Right, RightAnti, RightMark, RightSemi};
        let builds_right = matches!(
            self.plan.join_type,
            Right | RightSemi | RightAnti | RightMark
        );
        let (blocks, probe) = if builds_right {
            (right, left)
        } else {
            (left, right)
        };
        let next_block = move |rest: Option<Rows>| {
            let (join, probe) = (self.clone(), probe.clone());
            async move {
                let Some(mut rest) = rest else {
                    return Ok(None);
                };
                let build = join.gather(&mut rest).await?;
                if !build.is_last && join.plan.join_type == Full {
                    return resources_err!("{}", memory::exhausted());
                }
                let rest = (!build.is_last).then_some(rest);
                Ok(Some((
                    join.join(build, probe.read()?, builds_right).await?,
                    rest,
                )))
            }
        };
        Ok(stream::try_unfold(Some(blocks.read()?), next_block)
            .try_flatten()
            .boxed())
    }

    /// Takes rows for as long as there is memory for them, and one batch at least.
    async fn gather(&self, rows: &mut Rows) -> Result<Build> {
        let mut build = Build {
            batches: Vec::new(),
            reservation: MemoryConsumer::new(CONSUMER).register(self.context.memory_pool()),
            is_last: false,
        };
        while let Some(batch) = rows.try_next().await? {
            // The operator copies the batches into one.
            let bytes = 2 * batch_bytes(&batch) + ENTRY_BYTES * batch.num_rows();
            build.batches.push(batch);
            match build.reservation.try_grow(bytes) {
                Ok(()) => {}
                // Smaller parts would not help.
                Err(cause) if build.reservation.size() + bytes <= SMALL_BYTES => return Err(cause),
                Err(_) => return Ok(build),
            }
        }
        build.is_last = true;
        Ok(build)
    }

    async fn join(&self, build: Build, mut probe: Rows, builds_right: bool) -> Result<Rows> {
        let mut text_bytes = build.batches.iter().map(text_bytes_max).max().unwrap_or(0);
        // With nothing built, the operator may not need the other side at all.
        if !build.batches.is_empty() {
            let first = probe.try_next().await?;
            text_bytes += first.as_ref().map_or(0, text_bytes_max);
            probe = match first {
                Some(first) => stream::iter([Ok(first)]).chain(probe).boxed(),
                None => stream::empty().boxed(),
            };
        }
        let probe = paced(probe);
        let built = stream::iter(build.batches).map(Ok).boxed();
        let (left, right) = if builds_right {
            (probe, built)
        } else {
            (built, probe)
        };
        let inputs = vec![
            as_plan(left, self.plan.left().schema())?,
            as_plan(right, self.plan.right().schema())?,
        ];
        let mode = PartitionMode::CollectLeft;
        let plan = self.plan.builder().reset_state().with_partition_mode(mode);
        let plan = plan
            .with_new_children(inputs)?
            .recompute_properties()
            .build()?;
        let plan = match builds_right {
            true => plan.swap_inputs(mode)?,
            false => Arc::new(plan),
        };
        let rows = plan.execute(0, self.operator_context(text_bytes))?;
        // The reservation must be free before the next part asks for its own.
        let reservation = build.reservation;
        Ok(rows.inspect(move |_| _ = &reservation).boxed())
    }

    /// The operator's memory is reserved already. It may repeat one row throughout a batch.
    fn operator_context(&self, row_bytes: usize) -> Arc<TaskContext> {
        let mut environment = RuntimeEnv::clone(&self.context.runtime_env());
        environment.memory_pool = Arc::new(UnboundedMemoryPool::default());
        let mut config = self.context.session_config().clone();
        let rows = batch_rows(row_bytes, config.batch_size());
        if rows < config.batch_size() {
            config = config.with_batch_size(rows);
        }
        Arc::new(TaskContext::new(
            None,
            String::new(),
            config,
            Default::default(),
            Default::default(),
            Default::default(),
            Default::default(),
            Arc::new(environment),
        ))
    }
}
