//! Passes the keys of a join's build side down to the scans on its probe side.
//!
//! The probe side is copied, with pruned scans, once the build side has been read. The plan itself
//! does not change, so it can run again with other keys.
//!
//! A row whose key is not on the build side can leave no trace in the join's result. So it can be
//! dropped anywhere below, as long as each operator in between keeps it apart from the other rows.
//! Dropping it may make an outer join pad a row, but that row's key is NULL. So a side that can be
//! padded is pruned only if NULL matches nothing.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::JoinType;
use datafusion::common::NullEquality;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions};

use super::SpillExec;
use crate::operators::barrier::BarrierExec;
use crate::scan::ScanExec;

type PlanNode = Arc<dyn ExecutionPlan>;
/// Is given a scan and one of its outputs, and may return a scan to replace it.
type ReplaceScan<'a> = &'a mut dyn FnMut(&ScanExec, usize) -> Result<Option<ScanExec>>;

/// Returns the join's probe side, pruned by the keys of `build`, which is the whole build side.
pub(super) fn pruned_probe(join: &HashJoinExec, build: &[RecordBatch]) -> Result<PlanNode> {
    let mut probe = join.right().clone();
    for (built, probed) in pruning_keys(join) {
        let keys = Vec::from_iter(build.iter().map(|batch| batch.column(built).clone()));
        let has_null = keys.iter().any(|keys| keys.logical_null_count() > 0);
        let null_matches = has_null && join.null_equality() == NullEquality::NullEqualsNull;
        let mut replace = |scan: &ScanExec, output| scan.with_keys(output, &keys, null_matches);
        probe = with_scans(&probe, probed, null_matches, &mut replace)?.unwrap_or(probe);
    }
    Ok(probe)
}

/// Names the stored columns that the join's keys can prune, for EXPLAIN.
pub(super) fn pruned_columns(join: &HashJoinExec) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (_, probed) in pruning_keys(join) {
        with_scans(join.right(), probed, false, &mut |scan, output| {
            let column = scan.prunable_column(output);
            names.extend(column.map(|column| format!("{}.{}", scan.name, column.name)));
            Ok(None)
        })?;
    }
    Ok(names)
}

/// Returns the position on each side of every key that is a column on both. There are none if the
/// join keeps the probe side's unmatched rows.
fn pruning_keys(join: &HashJoinExec) -> Vec<(usize, usize)> {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, RightSemi};
    let kind = join.join_type();
    if !matches!(
        kind,
        Inner | Left | LeftAnti | LeftMark | LeftSemi | RightSemi
    ) {
        return Vec::new();
    }
    let columns = |(left, right): &(_, _)| {
        Some((
            column_of(left, join.left())?,
            column_of(right, join.right())?,
        ))
    };
    join.on().iter().filter_map(columns).collect()
}

/// Returns the position of the column that an expression shows, perhaps as a wider exact number.
fn column_of(value: &Arc<dyn PhysicalExpr>, input: &PlanNode) -> Option<usize> {
    let Some(cast) = value.downcast_ref::<CastExpr>() else {
        return Some(value.downcast_ref::<Column>()?.index());
    };
    let (column, schema) = (column_of(cast.expr(), input)?, input.schema());
    let (from, to) = (schema.field(column).data_type(), cast.cast_type());
    super::widens_exactly(from, to).then_some(column)
}

/// Finds the scans that supply a column of `plan`. Returns a copy of the plan if any was replaced.
#[recursive::recursive]
fn with_scans(
    plan: &PlanNode,
    column: usize,
    null_matches: bool,
    replace: ReplaceScan,
) -> Result<Option<PlanNode>> {
    if let Some(scan) = plan.downcast_ref::<ScanExec>() {
        return Ok(replace(scan, column)?.map(|scan| Arc::new(scan) as _));
    }
    let (mut inputs, mut has_changed) =
        (Vec::from_iter(plan.children().into_iter().cloned()), false);
    for (input, column) in sources(plan, column).unwrap_or_default() {
        if !(null_matches && pads(plan, input))
            && let Some(pruned) = with_scans(&inputs[input], column, null_matches, replace)?
        {
            (inputs[input], has_changed) = (pruned, true);
        }
    }
    let options = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
    (has_changed.then(|| plan.clone().replace_children(inputs, options))).transpose()
}

/// Returns the inputs that a node's column is copied from, each with the column's position there.
fn sources(plan: &PlanNode, column: usize) -> Option<Vec<(usize, usize)>> {
    let projected = |projection: Option<&[usize]>| projection.map_or(column, |it| it[column]);
    if plan.fetch().is_some() {
        return None;
    }
    let column = if let Some(list) = plan.downcast_ref::<ProjectionExec>() {
        column_of(&list.expr()[column].expr, list.input())?
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        projected(filter.projection().as_deref())
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let keys = Some(aggregate.group_expr()).filter(|keys| keys.is_single())?;
        column_of(&keys.expr().get(column)?.0, aggregate.input())?
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        return side_of(
            plan,
            *join.join_type(),
            projected(join.projection.as_deref()),
        );
    } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
        return side_of(
            plan,
            *join.join_type(),
            projected(join.projection().as_deref()),
        );
    } else if plan.is::<BarrierExec>()
        || plan.is::<SpillExec>()
        || plan.is::<CooperativeExec>()
        || plan.is::<RepartitionExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<UnionExec>()
    {
        column
    } else {
        return None;
    };
    Some(
        (0..plan.children().len())
            .map(|input| (input, column))
            .collect(),
    )
}

/// Whether a node is an outer join that gives NULLs for the rows that this input lacks.
fn pads(plan: &PlanNode, input: usize) -> bool {
    let kind = (plan.downcast_ref().map(HashJoinExec::join_type))
        .or_else(|| plan.downcast_ref().map(NestedLoopJoinExec::join_type));
    matches!(
        (kind, input),
        (Some(JoinType::Full), _) | (Some(JoinType::Left), 1) | (Some(JoinType::Right), 0)
    )
}

fn side_of(join: &PlanNode, kind: JoinType, column: usize) -> Option<Vec<(usize, usize)>> {
    use JoinType::*;
    let width = |side: usize| join.children()[side].schema().fields().len();
    let (side, column) = match kind {
        Inner | Left | Right | Full if column >= width(0) => (1, column - width(0)),
        Inner | Left | Right | Full | LeftSemi | LeftAnti | LeftMark => (0, column),
        RightSemi | RightAnti | RightMark => (1, column),
    };
    // The column past a side's last is a mark.
    (column < width(side)).then(|| vec![(side, column)])
}
