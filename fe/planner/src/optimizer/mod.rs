//! Which rewrites a plan goes through, and in what order.
//!
//! DataFusion's own lists hold rules that give wrong answers, and grow with each release. So only the
//! rules that are named here run. Add one only after the differential test has run with it.
//!
//! | Left out | What goes wrong | In its place |
//! |---|---|---|
//! | `SimplifyExpressions` | IN lists lose their NULLs, and a CASE runs branches that it does not take. | [`freshet_functions::simplify`] |
//! | `PushDownFilter`, `EliminateCrossJoin` | Bounds with the constant on the left are merged wrongly, a false filter sinks below `COUNT(*)`, and `=` and `<=>` get one rule for NULL. | [`filters`], [`joins`] |
//! | `PushDownLimit`, `LimitPushdown`, `LimitPushPastWindows` | A limit is dropped, or lands below a step that needs more rows (apache/datafusion 14204, 14335, 14406, 18028). | [`limits`] |
//! | `ProjectionPushdown` | A branch of a CASE in a join's condition is computed for every row. | The part of it that merges projections |
//! | `AggregateStatistics` | Estimates are taken for answers (apache/datafusion 8048). | Nothing |
//! | `TopKAggregation`, `LimitedDistinctAggregation` | The NULL group is lost. | Nothing |
//! | The rules that rely on unique keys | A key still counts as unique after a join. | [`assumptions`] |
//!
//! The `answer_*` scripts of the suite have a query for each.

mod assumptions;
mod distinct;
mod filters;
mod guards;
mod joins;
mod large_limits;
mod limits;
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

/// Each runs once.
pub fn logical_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    vec![
        Arc::new(LogicalRule("group_before_distinct", distinct::group_first)),
        Arc::new(LogicalRule("simplify_expressions", simplify_expressions)),
        Arc::new(LogicalRule("push_down_filters", filters::push_down)),
        Arc::new(LogicalRule("push_down_limits", limits::push_down)),
        // A join has one rule for NULL keys, so no condition may reach it after this.
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(LogicalRule("add_guards", guards::add)),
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

/// A name, and a function that rewrites a whole plan.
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

/// A name, and a function that rewrites each operator after those below it.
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

/// No column changes its name, since the binder gives every computed one an alias.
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
