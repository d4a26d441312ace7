//! A Grace hash join. If the left side does not fit in memory, both sides are split into parts by
//! key, and each pair of parts is joined separately. DataFusion's operator joins whatever fits.

use std::sync::Arc;

use datafusion::common::{JoinType, resources_err};
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use freshet_env::memory;
use futures::{StreamExt, TryStreamExt, stream};

use super::build::{BuildSide, in_blocks, peek_text_bytes};
use super::operator::JoinOperators;
use super::pace::paced;
use crate::stream::RowStream;
use crate::stream::leaf::as_plan;
use crate::stream::sort::sorted_by;
use crate::stream::spill::{SpilledRows, split};

/// A part that still does not fit after this many splits consists mostly of one key, so it is
/// joined in blocks instead.
const SPLITS_MAX: u64 = 3;

#[derive(Clone)]
pub(super) struct GraceJoin {
    plan: Arc<HashJoinExec>,
    operators: JoinOperators,
    splits: u64,
}

impl GraceJoin {
    pub fn new(plan: &HashJoinExec, operators: JoinOperators) -> Result<Self> {
        Ok(Self {
            plan: Arc::new(plan.builder().reset_state().with_fetch(None).build()?),
            operators,
            splits: 0,
        })
    }

    pub fn run(self, left: RowStream, right: RowStream) -> RowStream {
        stream::once(self.start(left, right)).try_flatten().boxed()
    }

    async fn start(self, mut left: RowStream, right: RowStream) -> Result<RowStream> {
        let mut build = BuildSide::gather(&mut left, &self.operators.context).await?;
        if build.is_last {
            return self.join(build, right, false).await;
        }
        let (plan, context) = (self.plan.clone(), self.operators.context.clone());
        let (left_keys, right_keys) = plan.on().iter().cloned().unzip();
        let left = build.take_rows().chain(left).boxed();
        let lefts = split(left, plan.left().schema(), left_keys, self.splits, &context).await?;
        drop(build);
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

    fn join_parts(mut self, left: SpilledRows, right: SpilledRows) -> Result<RowStream> {
        self.splits += 1;
        match self.splits < SPLITS_MAX {
            true => Ok(self.run(left.read()?, right.read()?)),
            false => self.join_in_blocks(left, right),
        }
    }

    /// Joins each block of one side with all of the other side. A full join cannot be done that
    /// way, so it fails if it needs more than one block.
    fn join_in_blocks(self, left: SpilledRows, right: SpilledRows) -> Result<RowStream> {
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
        let context = self.operators.context.clone();
        let join_block = move |build: BuildSide| {
            let (join, probe) = (self.clone(), probe.clone());
            async move {
                if !build.is_last && join.plan.join_type == Full {
                    return resources_err!("{}", memory::out_of_memory_error());
                }
                join.join(build, probe.read()?, builds_right).await
            }
        };
        Ok(in_blocks(blocks.read()?, context, join_block))
    }

    async fn join(
        &self,
        mut build: BuildSide,
        mut probe: RowStream,
        builds_right: bool,
    ) -> Result<RowStream> {
        let mut text_bytes = build.text_bytes_max();
        // Peek at the probe side for the width of its rows. If the build side is empty, the
        // operator may not need the probe side at all, so leave it unread.
        if !build.batches.is_empty() {
            text_bytes += peek_text_bytes(&mut probe).await?;
        }
        let probe = paced(probe);
        let built = build.take_rows();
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
        Ok(build.hold_during(self.operators.run(plan, 0, text_bytes)?))
    }
}
