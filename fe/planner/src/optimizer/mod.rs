//! The rewrite rules that a plan goes through, in order. [`crate::Planner`] installs them in
//! DataFusion's session, which runs them when a plan is executed or explained.
//!
//! DataFusion's default lists hold rules that give wrong answers, and grow with each release. So
//! only the rules that are named here run. Add one only after the differential test has run with
//! it.
//!
//! These rules are left out:
//!
//! - `SimplifyExpressions` makes IN lists lose their NULLs, and a CASE run branches that it does
//!   not take. [`freshet_functions::simplify`] replaces it.
//! - `PushDownFilter` and `EliminateCrossJoin` merge bounds wrongly when the constant is on the
//!   left, sink a false filter below `COUNT(*)`, and give `=` and `<=>` one rule for NULL.
//!   [`filters`] and [`joins`] replace them.
//! - `PushDownLimit`, `LimitPushdown` and `LimitPushPastWindows` drop a limit, or put it below a
//!   node that needs more rows (apache/datafusion 14204, 14335, 14406, 18028). [`limits`] replaces
//!   them.
//! - `ProjectionPushdown` computes a branch of a CASE in a join's condition for every row. Only the
//!   part of it that merges projections runs.
//! - `AggregateStatistics` takes estimates for answers (apache/datafusion 8048). Nothing replaces
//!   it.
//! - `TopKAggregation` and `LimitedDistinctAggregation` lose the NULL group. Nothing replaces them.
//! - The rules that rely on unique keys still count a key as unique after a join. [`assumptions`]
//!   hides the keys from the rules that remain.
//!
//! The scripts `integration-tests/cases/answer_*.case` have a query for each of these faults.

mod assumptions;
mod distinct;
mod filters;
mod guards;
mod joins;
mod large_limits;
mod limits;
mod repeated_calls;
mod text_groups;
mod windows;
mod yielding;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::combine_partial_final_agg::CombinePartialFinalAggregate;
use datafusion::physical_optimizer::ensure_coop::EnsureCooperative;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::remove_unnecessary_projections;
use freshet_exec::{SpillJoins, meter_window};
use freshet_functions::simplify;

type PhysicalNode = Arc<dyn ExecutionPlan>;

/// The rules for the logical plan. Each runs once, in this order.
pub fn logical_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    vec![
        Arc::new(LogicalRule("group_before_distinct", distinct::group_first)),
        Arc::new(LogicalRule("simplify_expressions", simplify_expressions)),
        Arc::new(LogicalRule("push_down_filters", filters::push_down)),
        Arc::new(LogicalRule("push_down_limits", limits::push_down)),
        // A join treats NULLs alike in all its keys, so no condition may be pushed into it after
        // this.
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(LogicalRule("add_guards", guards::add)),
        Arc::new(LogicalRule("merge_window_calls", repeated_calls::merge)),
        Arc::new(CommonSubexprEliminate::new()),
        Arc::new(LogicalRule(
            "forget_unique_keys",
            assumptions::forget_unique_keys,
        )),
        Arc::new(OptimizeProjections::new()),
    ]
}

pub fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    vec![
        Arc::new(OutputRequirements::new_add_mode()),
        Arc::new(JoinSelection::new()),
        Arc::new(BottomUpRule("add_barriers", assumptions::add_barriers)),
        Arc::new(EnsureRequirements::new()),
        Arc::new(CombinePartialFinalAggregate::new()),
        Arc::new(BottomUpRule(
            "merge_projections",
            remove_unnecessary_projections,
        )),
        Arc::new(OutputRequirements::new_remove_mode()),
        Arc::new(BottomUpRule("stop_at_limits", limits::stop_at_limits)),
        Arc::new(BottomUpRule("wait_for_peers", windows::wait_for_peers)),
        Arc::new(EnsureCooperative::new()),
        Arc::new(SanityCheckPlan::new()),
        Arc::new(BottomUpRule(
            "group_text_as_views",
            text_groups::group_as_views,
        )),
        Arc::new(BottomUpRule(
            "sort_before_large_limits",
            large_limits::sort_first,
        )),
        Arc::new(BottomUpRule(
            "yield_after_joins",
            yielding::yield_after_joins,
        )),
        Arc::new(SpillJoins),
        Arc::new(BottomUpRule("meter_windows", meter_window)),
    ]
}

/// A named rule whose function rewrites a whole logical plan.
#[derive(Debug)]
struct LogicalRule(
    &'static str,
    fn(LogicalPlan, &dyn OptimizerConfig) -> Result<LogicalPlan>,
);

impl OptimizerRule for LogicalRule {
    fn name(&self) -> &str {
        self.0
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        (self.1)(plan, config).map(Transformed::yes)
    }
}

/// A named rule whose function rewrites each physical operator, after the operators below it.
#[derive(Debug)]
struct BottomUpRule(
    &'static str,
    fn(PhysicalNode) -> Result<Transformed<PhysicalNode>>,
);

impl PhysicalOptimizerRule for BottomUpRule {
    fn name(&self) -> &str {
        self.0
    }

    fn optimize(&self, plan: PhysicalNode, _: &ConfigOptions) -> Result<PhysicalNode> {
        plan.transform_up(self.1).data()
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Simplifies every expression. No column changes its name, since the binder gives each computed
/// column an alias.
fn simplify_expressions(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let options = config.options();
    let simplified = plan.transform_up(|node| {
        let schema = match (&node, &node.inputs()[..]) {
            (LogicalPlan::Join(join), [left, right]) if join.filter.is_some() => {
                Arc::new(left.schema().join(right.schema())?)
            }
            (_, [input]) => input.schema().clone(),
            _ => return Ok(Transformed::no(node)),
        };
        node.map_expressions(|expr| simplify(expr, &schema, &options).map(Transformed::yes))
    })?;
    Ok(simplified.data)
}
