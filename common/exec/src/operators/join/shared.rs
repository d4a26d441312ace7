//! A hash join whose streams share one hash table, so that the probe side needs no shuffle.
//!
//! The build side is read first, and its keys prune the probe side. If it turns out to be large,
//! both sides are shuffled after all, and each stream does a [`GraceJoin`] of its own.

use std::sync::{Arc, Mutex, OnceLock};

use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, Partitioning, execute_stream,
};
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt};

use super::build::{BuildSide, peek_text_bytes};
use super::grace::GraceJoin;
use super::operator::JoinOperators;
use super::pace::paced;
use super::pruning::pruned_probe;
use crate::stream::RowStream;
use crate::stream::leaf::{as_plan, as_plan_of};
use crate::stream::sort::sorted_by;

/// One thread builds a shared hash table, so past this size the streams are quicker apart.
const SHARED_ROWS_MAX: usize = 2 << 20;

/// The output streams of a join, each until it is taken.
pub(super) type SharedStreams =
    Shared<BoxFuture<'static, Result<Arc<[Mutex<Option<RowStream>>]>, Arc<DataFusionError>>>>;

pub(super) struct SharedJoin {
    pub plan: Arc<dyn ExecutionPlan>,
    pub operators: JoinOperators,
    /// Receives the probe side as it runs, for EXPLAIN ANALYZE.
    pub probed: Arc<OnceLock<Arc<dyn ExecutionPlan>>>,
}

impl SharedJoin {
    pub fn start(self) -> SharedStreams {
        let slots = |streams: Vec<_>| streams.into_iter().map(Some).map(Mutex::new).collect();
        self.streams()
            .map_ok(slots)
            .map_err(Arc::new)
            .boxed()
            .shared()
    }

    pub fn stream(streams: SharedStreams, partition: usize) -> RowStream {
        let rows = streams.map_ok(move |streams| {
            let rows = streams[partition].lock().ok().and_then(|mut it| it.take());
            rows.expect("each stream of a plan runs once")
        });
        let rows = rows.map_err(DataFusionError::Shared);
        rows.try_flatten_stream().boxed()
    }

    fn join(&self) -> &HashJoinExec {
        self.plan.downcast_ref().expect("it is a hash join")
    }

    async fn streams(self) -> Result<Vec<RowStream>> {
        let (join, context) = (self.join(), &self.operators.context);
        let count = join.right().output_partitioning().partition_count();
        let mut left = execute_stream(join.left().clone(), context.clone())?.boxed();
        let rows_max = if count > 1 {
            SHARED_ROWS_MAX
        } else {
            usize::MAX
        };
        let mut build = BuildSide::gather_up_to(&mut left, rows_max, context).await?;
        if !build.is_last {
            return self.shuffled(build.take_rows().chain(left).boxed(), count);
        }
        let probe = pruned_probe(join, &build.batches)?;
        self.probed.get_or_init(|| probe.clone());

        // Each stream starts its own part of the probe side, and hands it to the operator.
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..count).map(|_| oneshot::channel()).unzip();
        let probes = receivers
            .into_iter()
            .map(|rows: oneshot::Receiver<RowStream>| {
                let rows = rows.map(|rows| rows.expect("it is sent before the operator starts"));
                rows.flatten_stream().boxed()
            });
        let (is_empty, text_bytes) = (build.batches.is_empty(), build.text_bytes_max());
        let inputs = vec![
            as_plan(build.take_rows(), join.left().schema())?,
            as_plan_of(probes.collect(), probe.schema())?,
        ];
        let operator = join.builder().reset_state().with_fetch(None);
        let operator = operator.with_new_children(inputs)?.recompute_properties();
        let (operator, build) = (Arc::new(operator.build()?), Arc::new(build));
        let streams = senders.into_iter().enumerate().map(|(partition, sender)| {
            let (probe, operators) = (probe.clone(), self.operators.clone());
            let (operator, build) = (operator.clone(), build.clone());
            let rows = async move {
                let context = operators.context.clone();
                let start = async move { probe.execute(partition, context) };
                let mut rows = start.try_flatten_stream().boxed();
                // If the build side is empty, the operator may not need the probe side at all.
                let probe_bytes = match is_empty {
                    true => 0,
                    false => peek_text_bytes(&mut rows).await?,
                };
                let _ = sender.send(paced(rows));
                let joined = operators.run(operator, partition, text_bytes + probe_bytes)?;
                Ok(joined.inspect(move |_| _ = &build))
            };
            rows.try_flatten_stream().boxed()
        });
        Ok(streams.collect())
    }

    fn shuffled(&self, left: RowStream, count: usize) -> Result<Vec<RowStream>> {
        let (join, context) = (self.join(), &self.operators.context);
        let (left_keys, right_keys) = join.on().iter().cloned().unzip();
        let split = |plan: Arc<dyn ExecutionPlan>, partitioning| {
            let plan = match count {
                1 => plan,
                _ => Arc::new(RepartitionExec::try_new(plan, partitioning)?),
            };
            let streams = (0..count).map(|it| Ok(plan.execute(it, context.clone())?.boxed()));
            streams.collect::<Result<Vec<RowStream>>>()
        };
        let left = as_plan(left, join.left().schema())?;
        let lefts = split(left, Partitioning::Hash(left_keys, count))?;
        let rights = split(join.right().clone(), Partitioning::Hash(right_keys, count))?;
        let grace = GraceJoin::new(join, self.operators.clone())?;
        let pairs = lefts.into_iter().zip(rights);
        let mut streams = Vec::from_iter(pairs.map(|(left, right)| grace.clone().run(left, right)));

        // The plan may count on the join to keep the partitioning and the order of its probe side.
        if let partitioning @ Partitioning::Hash(..) = self.plan.output_partitioning() {
            streams = split(as_plan_of(streams, join.schema())?, partitioning.clone())?;
        }
        let Some(order) = self.plan.output_ordering().filter(|_| count > 1) else {
            return Ok(streams);
        };
        let sorted = |rows| sorted_by(rows, join.schema(), order.clone(), context.clone());
        streams.into_iter().map(sorted).collect()
    }
}
