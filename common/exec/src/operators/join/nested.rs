//! A block nested loop join, for joins that have no equality condition.
//!
//! DataFusion's operator can spill, but it then runs its left input twice and gives wrong rows for
//! outer joins. So it is given only what fits in memory, and is never refused memory.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::joins::NestedLoopJoinExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, stream};

use super::build::{BuildSide, in_blocks};
use super::operator::JoinOperators;
use crate::stream::RowStream;
use crate::stream::leaf::{as_plan, as_plan_of};
use crate::stream::sort::sorted_by;
use crate::stream::spill::SpilledRows;

/// All the streams of one join share its left side.
pub(super) type SharedLeft =
    Shared<BoxFuture<'static, Result<Arc<LeftSide>, Arc<DataFusionError>>>>;

pub(super) enum LeftSide {
    /// The left side fits in memory. `join` has its rows, and reads each stream of the right side.
    Held {
        join: Arc<NestedLoopJoinExec>,
        text_bytes: usize,
        _build: BuildSide,
    },
    Spilled(SpilledRows),
}

#[derive(Clone)]
pub(super) struct NestedLoop {
    pub plan: Arc<dyn ExecutionPlan>,
    pub operators: JoinOperators,
}

impl NestedLoop {
    pub fn read_left(self) -> SharedLeft {
        self.gather_left()
            .map_ok(Arc::new)
            .map_err(Arc::new)
            .boxed()
            .shared()
    }

    pub fn run(self, left: SharedLeft, partition: usize) -> RowStream {
        let rows = async move {
            match &*left.await.map_err(DataFusionError::Shared)? {
                LeftSide::Held {
                    join, text_bytes, ..
                } => self.operators.run(join.clone(), partition, *text_bytes),
                LeftSide::Spilled(left) => self.join_spilled(left.clone(), partition).await,
            }
        };
        rows.try_flatten_stream().boxed()
    }

    fn join(&self) -> &NestedLoopJoinExec {
        self.plan.downcast_ref().expect("it is a nested loop")
    }

    async fn gather_left(self) -> Result<LeftSide> {
        let (join, context) = (self.join(), &self.operators.context);
        let mut rows = execute_stream(join.left().clone(), context.clone())?.boxed();
        let mut build = BuildSide::gather(&mut rows, context).await?;
        let (schema, text_bytes) = (join.left().schema(), build.text_bytes_max());
        if !build.is_last {
            let rows = build.take_rows().chain(rows).boxed();
            return Ok(LeftSide::Spilled(
                SpilledRows::write(rows, schema, context).await?,
            ));
        }
        let right = as_streams(join.right().clone(), context.clone())?;
        Ok(LeftSide::Held {
            join: Arc::new(self.with_inputs(as_plan(build.take_rows(), schema)?, right)?),
            text_bytes,
            _build: build,
        })
    }

    async fn join_spilled(&self, left: SpilledRows, partition: usize) -> Result<RowStream> {
        use JoinType::{
            Full, Inner, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi,
        };
        let (right, context) = (self.join().right().clone(), self.operators.context.clone());
        let (blocks, probe, builds_right) = match self.join().join_type() {
            Inner | Right | RightSemi | RightAnti | RightMark => (
                right.execute(partition, context.clone())?.boxed(),
                left,
                true,
            ),
            // A left row's result depends on the whole right side, so the first stream does all the
            // work.
            Full | Left | LeftSemi | LeftAnti | LeftMark if partition > 0 => {
                return Ok(stream::empty().boxed());
            }
            Left | LeftSemi | LeftAnti | LeftMark => {
                let (schema, rows) = (right.schema(), execute_stream(right, context.clone())?);
                (
                    left.read()?,
                    SpilledRows::write(rows.boxed(), schema, &context).await?,
                    false,
                )
            }
            Full => return self.full_join_spilled(left).await,
        };
        let rows = self.clone().by_blocks(blocks, probe, builds_right);
        match self.plan.properties().output_ordering() {
            Some(order) => sorted_by(rows, self.plan.schema(), order.clone(), context),
            None => Ok(rows),
        }
    }

    /// Computes a full join as a left join, followed by the right rows that match nothing.
    async fn full_join_spilled(&self, left: SpilledRows) -> Result<RowStream> {
        let (join, context) = (self.join(), &self.operators.context);
        let right = execute_stream(join.right().clone(), context.clone())?.boxed();
        let right = SpilledRows::write(right, join.right().schema(), context).await?;
        let of_kind = |kind, projection| -> Result<Self> {
            let (left, right, filter) = (join.left().clone(), join.right().clone(), join.filter());
            let plan = NestedLoopJoinExec::try_new(left, right, filter.cloned(), kind, projection)?;
            Ok(Self {
                plan: Arc::new(plan),
                operators: self.operators.clone(),
            })
        };
        let projection = join.projection().as_ref().map(|columns| columns.to_vec());
        let kept =
            of_kind(&JoinType::Left, projection)?.by_blocks(left.read()?, right.clone(), false);
        // Use the full join's schema, in which the left side's columns are nullable too.
        let schema = self.plan.schema();
        let kept = kept.map(move |batch| Ok(batch?.with_schema(schema.clone())?));
        let unmatched = of_kind(&JoinType::RightAnti, None)?.by_blocks(right.read()?, left, true);
        let padded = self.with_inputs(
            as_plan(stream::empty().boxed(), join.left().schema())?,
            as_plan(unmatched, join.right().schema())?,
        )?;
        let padded = self.operators.run(Arc::new(padded), 0, 0)?;
        Ok(kept.chain(padded).boxed())
    }

    fn by_blocks(self, blocks: RowStream, probe: SpilledRows, builds_right: bool) -> RowStream {
        in_blocks(blocks, self.operators.context.clone(), move |build| {
            std::future::ready(self.join_block(build, &probe, builds_right))
        })
    }

    fn join_block(
        &self,
        mut build: BuildSide,
        probe: &SpilledRows,
        builds_right: bool,
    ) -> Result<RowStream> {
        let text_bytes = build.text_bytes_max();
        let (left, right) = (self.join().left().schema(), self.join().right().schema());
        let (built, probe) = (build.take_rows(), probe.read()?);
        let join = match builds_right {
            true => self
                .with_inputs(as_plan(probe, left)?, as_plan(built, right)?)?
                .swap_inputs()?,
            false => Arc::new(self.with_inputs(as_plan(built, left)?, as_plan(probe, right)?)?),
        };
        Ok(build.hold_during(self.operators.run(join, 0, text_bytes)?))
    }

    fn with_inputs(
        &self,
        left: Arc<dyn ExecutionPlan>,
        right: Arc<dyn ExecutionPlan>,
    ) -> Result<NestedLoopJoinExec> {
        let join = self.join();
        let projection = join.projection().as_ref().map(|columns| columns.to_vec());
        NestedLoopJoinExec::try_new(
            left,
            right,
            join.filter().cloned(),
            join.join_type(),
            projection,
        )
    }
}

/// Wraps a plan in a leaf with the same streams, so that the plan runs in `context` and not in the
/// context of the operator that reads it.
fn as_streams(
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let partitions = 0..plan.properties().partitioning.partition_count();
    let streams = partitions.map(|partition| {
        let (plan, context) = (plan.clone(), context.clone());
        async move { plan.execute(partition, context) }
            .try_flatten_stream()
            .boxed()
    });
    as_plan_of(streams.collect(), plan.schema())
}
