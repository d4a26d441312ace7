//! Speeds up a GROUP BY on text, as long as its groups are few and their keys short.
//!
//! DataFusion's partial aggregate hashes and compares each row's strings. This node runs in its
//! place, with the same accumulators but a quicker way to find a row's group. At the first batch
//! that does not suit it, it sends what it has, and leaves the rest to DataFusion. That is correct
//! because a partial aggregate may send a group any number of times.

mod keys;

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, Time,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputOrderMode, PlanProperties,
};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use itertools::Itertools;

use self::keys::{GroupNumbers, can_pack};
use super::timed::run_timed;
use crate::stream::RowStream;
use crate::stream::leaf::as_plan;

/// The aggregate stays in the plan as this node's child, so that it is sent to backends as usual.
#[derive(Debug)]
pub struct FewGroupsExec {
    aggregate: Arc<dyn ExecutionPlan>,
    metrics: ExecutionPlanMetricsSet,
}

/// Puts a [`FewGroupsExec`] over an aggregate that suits it. It must run after the rules that look
/// for aggregates.
pub fn expect_few_groups(
    node: Arc<dyn ExecutionPlan>,
) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    Ok(match node.downcast_ref().is_some_and(suits) {
        true => Transformed::yes(FewGroupsExec::over(node)),
        false => Transformed::no(node),
    })
}

fn suits(aggregate: &AggregateExec) -> bool {
    let (keys, schema) = (aggregate.group_expr(), aggregate.schema());
    let fields = schema.fields().iter();
    let types = || {
        fields
            .clone()
            .take(keys.expr().len())
            .map(|it| it.data_type())
    };
    // The states of these do not grow with their rows, so a few need no reserved memory.
    let has_small_state = |call: &Arc<AggregateFunctionExpr>| {
        let result = call.field();
        call.groups_accumulator_supported()
            && !call.is_distinct()
            && call.order_bys().is_empty()
            && result.data_type().is_primitive()
    };
    *aggregate.mode() == AggregateMode::Partial
        && *aggregate.input_order_mode() == InputOrderMode::Linear
        && aggregate.limit_options().is_none()
        && keys.is_single()
        && keys.expr().iter().all(|(key, _)| key.is::<Column>())
        && types().all(can_pack)
        && types().contains(&DataType::Utf8)
        && aggregate.filter_expr().iter().all(Option::is_none)
        && aggregate.aggr_expr().iter().all(has_small_state)
}

impl FewGroupsExec {
    pub(crate) const NAME: &str = "FewGroupsExec";

    pub(crate) fn over(aggregate: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self {
            aggregate,
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

/// The groups of one stream so far.
struct PartialGroups<'a> {
    aggregate: &'a AggregateExec,
    /// Each key column's position in the input, and its table.
    numbers: Vec<(usize, GroupNumbers)>,
    /// The keys of the groups, in order.
    keys: Vec<RecordBatch>,
    count: usize,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
}

impl<'a> PartialGroups<'a> {
    fn new(aggregate: &'a AggregateExec) -> Result<Self> {
        let keys = aggregate.group_expr().expr().iter();
        let columns = keys.filter_map(|(key, _)| key.downcast_ref::<Column>());
        let calls = aggregate.aggr_expr().iter();
        Ok(Self {
            aggregate,
            numbers: columns
                .map(|it| (it.index(), GroupNumbers::new()))
                .collect(),
            keys: Vec::new(),
            count: 0,
            accumulators: calls
                .map(|it| it.create_groups_accumulator())
                .try_collect()?,
        })
    }

    /// Returns false if the batch does not suit. Nothing more may be added after that.
    fn add(&mut self, batch: &RecordBatch) -> Result<bool> {
        let mut groups = vec![0; batch.num_rows()];
        for (position, numbers) in &mut self.numbers {
            if numbers
                .divide(&mut groups, batch.column(*position))
                .is_none()
            {
                return Ok(false);
            }
        }
        if groups.iter().max() >= Some(&self.count) {
            let mut first_rows = Vec::new();
            for (row, group) in (0..).zip(&groups) {
                first_rows.extend((*group == self.count + first_rows.len()).then_some(row));
            }
            self.count += first_rows.len();
            let keys = batch.project(&self.numbers.iter().map(|it| it.0).collect_vec())?;
            self.keys
                .push(take_record_batch(&keys, &UInt32Array::from(first_rows))?);
        }
        for (call, accumulator) in self
            .aggregate
            .aggr_expr()
            .iter()
            .zip(&mut self.accumulators)
        {
            let arguments = call.expressions().into_iter();
            let values = arguments.map(|it| it.evaluate(batch)?.into_array(batch.num_rows()));
            let values: Vec<ArrayRef> = values.try_collect()?;
            accumulator.update_batch(&values, &groups, None, self.count)?;
        }
        Ok(true)
    }

    fn finish(self) -> Result<Option<RecordBatch>> {
        let Some(first) = self.keys.first() else {
            return Ok(None);
        };
        let mut columns = concat_batches(first.schema_ref(), &self.keys)?
            .columns()
            .to_vec();
        for mut accumulator in self.accumulators {
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        Ok(Some(RecordBatch::try_new(
            self.aggregate.schema(),
            columns,
        )?))
    }
}

async fn run(
    plan: Arc<dyn ExecutionPlan>,
    mut rows: RowStream,
    context: Arc<TaskContext>,
    time: Time,
) -> Result<RowStream> {
    let aggregate: &AggregateExec = plan.downcast_ref().expect("it is an aggregate");
    let (mut groups, mut rest) = (PartialGroups::new(aggregate)?, stream::empty().boxed());
    while let Some(batch) = rows.try_next().await? {
        let _timer = time.timer();
        if !groups.add(&batch)? {
            let input = as_plan(
                stream::iter([Ok(batch)]).chain(rows).boxed(),
                aggregate.input().schema(),
            )?;
            let general = AggregateExec::try_new(
                AggregateMode::Partial,
                aggregate.group_expr().clone(),
                aggregate.aggr_expr().to_vec(),
                aggregate.filter_expr().to_vec(),
                input,
                aggregate.input_schema(),
            )?;
            rest = run_timed(Arc::new(general), 0, context, time.clone())?;
            break;
        }
    }
    Ok(stream::iter(groups.finish()?).map(Ok).chain(rest).boxed())
}

impl ExecutionPlan for FewGroupsExec {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.aggregate.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.aggregate]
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
        Ok(Self::over(children.remove(0)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let input = self.aggregate.children()[0].execute(partition, context.clone())?;
        let rows = run(
            self.aggregate.clone(),
            input.boxed(),
            context,
            metrics.elapsed_compute().clone(),
        );
        let rows = rows
            .try_flatten_stream()
            .inspect_ok(move |batch| metrics.record_output(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}

impl DisplayAs for FewGroupsExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("FewGroups")
    }
}
