//! Which of DataFusion's optimizer rules run. Each one walks the plan, on each pass, for each query.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use freshet_scan::{MeterWindows, SpillJoins};

use crate::large_limits::SortBeforeLargeLimits;
use crate::text_groups::GroupTextAsViews;
use crate::yielding::YieldAfterJoins;

/// The binder leaves no subqueries, and there are no nested types.
const IDLE_RULES: [&str; 6] = [
    "rewrite_set_comparison",
    "decorrelate_predicate_subquery",
    "scalar_subquery_to_join",
    "decorrelate_lateral_join",
    "extract_leaf_expressions",
    "push_down_leaf_projections",
];

pub fn logical() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    rules.retain(|rule| !IDLE_RULES.contains(&rule.name()));
    for rule in &mut rules {
        if rule.name() == EliminateOuterJoin.name() {
            *rule = Arc::new(EliminateAdjacentOuterJoin);
        }
    }
    rules
}

pub fn physical() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    // Scans take their conditions from the logical plan.
    rules.retain(|rule| !rule.name().starts_with("FilterPushdown"));
    rules.push(Arc::new(GroupTextAsViews));
    rules.push(Arc::new(SortBeforeLargeLimits));
    rules.push(Arc::new(YieldAfterJoins));
    rules.push(Arc::new(SpillJoins));
    rules.push(Arc::new(MeterWindows));
    rules
}

/// DataFusion's rule inlines every projection between a filter and a join, fenced or not, which can
/// double the condition at each. This waits until the filter has been pushed down to the join.
#[derive(Debug)]
struct EliminateAdjacentOuterJoin;

impl OptimizerRule for EliminateAdjacentOuterJoin {
    fn name(&self) -> &str {
        "eliminate_adjacent_outer_join"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        match &plan {
            LogicalPlan::Filter(filter) if matches!(*filter.input, LogicalPlan::Join(_)) => {
                EliminateOuterJoin.rewrite(plan, config)
            }
            _ => Ok(Transformed::no(plan)),
        }
    }
}
