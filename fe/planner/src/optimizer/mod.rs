//! The rewrite rules that a plan goes through, in order. [`optimize`] runs the logical ones when a
//! plan is executed or explained, and DataFusion then runs the [`physical_rules`].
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
//! - `JoinSelection` needs statistics that our scans do not keep. [`join_order`] replaces it, and
//!   each join decides as it runs whether to shuffle its inputs.
//! - `TopKAggregation` and `LimitedDistinctAggregation` lose the NULL group. Nothing replaces them.
//! - The rules that rely on unique keys still count a key as unique after a join. [`assumptions`]
//!   hides the keys from the rules that remain.
//!
//! The scripts `integration-tests/cases/answer_*.case` have a query for each of these faults.

mod assumptions;
mod distinct;
mod filters;
mod guards;
mod join_cost;
mod join_order;
mod joins;
mod large_limits;
mod limits;
mod repeated_calls;
mod statistics;
mod windows;
mod yielding;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::combine_partial_final_agg::CombinePartialFinalAggregate;
use datafusion::physical_optimizer::ensure_coop::EnsureCooperative;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::remove_unnecessary_projections;
use freshet_exec::{SpillJoins, meter_window};
use freshet_functions::simplify;

pub use self::guards::{guard_condition, guard_value};
use self::join_order::JoinOrder;
use self::statistics::ScanStatistics;
pub use self::statistics::{shown_column, stored_table};

type PhysicalNode = Arc<dyn ExecutionPlan>;

/// An optimized plan, and the work that it is expected to do.
pub struct OptimizedPlan {
    pub plan: LogicalPlan,
    pub tablets: f64,
    /// The rows that its scans read, if no join prunes them.
    pub rows_read: f64,
    /// The rows that its scans read on one node, where joins prune them.
    pub pruned_rows_read: f64,
    /// The rows that its joins, and its tables that are not stored, produce.
    pub rows_produced: f64,
}

/// Runs the rules that suit a plan whatever its tables hold, and however it will be run.
pub fn normalize(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    place_conditions(analyze(plan, session)?, session)
}

fn analyze(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    (session.analyzer()).execute_and_check(plan, session.config_options(), |_, _| {})
}

fn place_conditions(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    let rules = [simplify_expressions, filters::push_down, limits::push_down];
    rules
        .iter()
        .try_fold(plan, |plan, rule| rule(plan, session))
}

/// Runs the rules for the logical plan. Each runs once, in this order.
pub async fn optimize(plan: LogicalPlan, session: &SessionState) -> Result<OptimizedPlan> {
    let options = session.config_options();
    let plan = distinct::group_first(analyze(plan, session)?, session)?;
    let plan = place_conditions(plan, session)?;

    let statistics = ScanStatistics::gather(&plan, options).await?;
    let ordered = JoinOrder::new(&statistics).optimize(plan)?;

    // A join treats NULLs alike in all its keys, so no condition may be pushed into it after this.
    let extract_keys = |node| ExtractEquijoinPredicate::new().rewrite(node, session);
    let mut plan = ordered.plan.transform_up(extract_keys).data()?;
    plan = repeated_calls::merge(guards::add(plan, session)?, session)?;
    plan = CommonSubexprEliminate::new()
        .rewrite(plan, session)
        .data()?;
    plan = assumptions::forget_unique_keys(plan, session)?;
    let (tablets, rows_read) = statistics.tablets_and_rows();
    Ok(OptimizedPlan {
        plan: OptimizeProjections::new().rewrite(plan, session).data()?,
        tablets,
        rows_read,
        pruned_rows_read: ordered.read,
        rows_produced: ordered.produced,
    })
}

pub fn physical_rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    vec![
        Arc::new(OutputRequirements::new_add_mode()),
        Arc::new(BottomUpRule("shuffle_joins", shuffle_join)),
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
            "expect_few_groups",
            freshet_exec::expect_few_groups,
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

/// Makes a join of a distributed query shuffle both sides. DataFusion leaves only those undecided.
fn shuffle_join(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    let join = node.downcast_ref::<HashJoinExec>();
    let Some(join) = join.filter(|join| join.mode == PartitionMode::Auto) else {
        return Ok(Transformed::no(node));
    };
    let join = join
        .builder()
        .with_partition_mode(PartitionMode::Partitioned);
    Ok(Transformed::yes(Arc::new(
        join.recompute_properties().build()?,
    )))
}

/// Returns the length in bytes of the plan's longest text constant.
pub fn longest_text(plan: &LogicalPlan) -> Result<usize> {
    let mut longest = 0;
    let mut measure = |part: &Expr| {
        let text = part.as_literal().and_then(|value| value.try_as_str()?);
        longest = longest.max(text.map_or(0, str::len));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply(|node| node.apply_expressions(|expr| expr.apply(&mut measure)))?;
    Ok(longest)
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
