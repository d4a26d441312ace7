//! Moves each condition as far down as it can go, so that scans are pruned and joins find their
//! keys.
//!
//! A condition moves below a node only if the rows that it drops could not have changed the rows
//! that it keeps. A volatile condition never moves, and no condition moves below a projection whose
//! volatile value it reads.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, Filter, LogicalPlan, Projection, TableProviderFilterPushDown,
    TableScan, Union, Unnest, Window,
};
use datafusion::optimizer::OptimizerConfig;
use freshet_functions::simplify;

use crate::conditions::{balanced, split, substituted};
use crate::nodes;

pub fn push_down(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    let options = config.options();
    FilterPushdown { options }.push(plan, Vec::new())
}

pub(super) struct FilterPushdown {
    options: Arc<ConfigOptions>,
}

impl FilterPushdown {
    /// Returns a plan for the rows of `plan` that meet the conditions. Reordering a join may change
    /// the order of its columns.
    #[recursive::recursive]
    pub(super) fn push(&self, plan: LogicalPlan, mut conditions: Vec<Expr>) -> Result<LogicalPlan> {
        // `split` has dropped every TRUE, so a literal here is FALSE or NULL.
        if conditions.iter().any(|it| it.as_literal().is_some()) {
            return Ok(nodes::no_rows(&plan));
        }
        let stays = |it: &mut Expr| it.is_volatile() || !it.any_column_refs();
        let mut above: Vec<_> = conditions.extract_if(.., stays).collect();
        let plan = match plan {
            LogicalPlan::Filter(filter) => {
                let all = split(filter.predicate).into_iter().chain(conditions);
                self.push(Arc::unwrap_or_clone(filter.input), all.collect())?
            }
            LogicalPlan::Projection(list) => self.through_projection(list, conditions)?,
            LogicalPlan::Union(union) => self.through_union(union, conditions)?,
            LogicalPlan::Join(join) => self.through_join(join, conditions)?,
            LogicalPlan::Sort(mut sort) => {
                sort.input = self.push_input(sort.input, conditions)?;
                LogicalPlan::Sort(sort)
            }
            LogicalPlan::Distinct(Distinct::All(input)) => {
                let keys = nodes::columns(&input);
                let input = self.push_input(input, conditions)?;
                LogicalPlan::Aggregate(Aggregate::try_new(input, keys, Vec::new())?)
            }
            LogicalPlan::Aggregate(mut aggregate) => {
                // Keys within ROLLUP do not count, which is right, since some groups leave them
                // out.
                let below = take_key_conditions(&mut conditions, &aggregate.group_expr);
                aggregate.input = self.push_input(aggregate.input, below)?;
                filtered(LogicalPlan::Aggregate(aggregate), conditions)?
            }
            LogicalPlan::Window(window) => {
                let Expr::WindowFunction(call) = window.window_expr[0].clone().unalias() else {
                    unreachable!("a window holds calls with the same keys");
                };
                let below = take_key_conditions(&mut conditions, &call.params.partition_by);
                let input = self.push_input(window.input, below)?;
                let window = Window::try_new(window.window_expr, input)?;
                filtered(LogicalPlan::Window(window), conditions)?
            }
            LogicalPlan::Unnest(unnest) => {
                let list = &unnest.exec_columns[0];
                above.extend(conditions.extract_if(.., |it| it.column_refs().contains(list)));
                let columns = nodes::columns(&unnest.input);
                let input = self.push_input(unnest.input.clone(), conditions)?;
                let input = Arc::new(LogicalPlan::Projection(Projection::try_new(
                    columns, input,
                )?));
                LogicalPlan::Unnest(Unnest { input, ..unnest })
            }
            LogicalPlan::TableScan(scan) => {
                filtered(with_scan_filters(scan, &conditions)?, conditions)?
            }
            other => {
                let push = |input| self.push(input, Vec::new()).map(Transformed::yes);
                filtered(other.map_children(push).data()?, conditions)?
            }
        };
        filtered(plan, above)
    }

    fn push_input(
        &self,
        input: Arc<LogicalPlan>,
        conditions: Vec<Expr>,
    ) -> Result<Arc<LogicalPlan>> {
        Ok(Arc::new(
            self.push(Arc::unwrap_or_clone(input), conditions)?,
        ))
    }

    fn through_projection(
        &self,
        mut list: Projection,
        conditions: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let (mut above, mut below) = (Vec::new(), Vec::new());
        let names = list.schema.fields().iter().map(|field| field.name());
        let values = LazyCell::new(|| names.zip(&list.expr).collect::<HashMap<_, _>>());
        for condition in conditions {
            let columns = condition.column_refs();
            if columns.iter().any(|it| values[&it.name].is_volatile()) {
                above.push(condition);
                continue;
            }
            let inlined = substituted(condition, |it| values[&it.name].clone().unalias());
            below.extend(split(simplify(
                inlined,
                list.input.schema(),
                &self.options,
            )?));
        }
        drop(values);
        list.input = self.push_input(list.input, below)?;
        filtered(LogicalPlan::Projection(list), above)
    }

    fn through_union(&self, mut union: Union, conditions: Vec<Expr>) -> Result<LogicalPlan> {
        let names = union.schema.fields().iter().map(|field| field.name());
        let positions: HashMap<_, _> = names.zip(0..).collect();
        for input in std::mem::take(&mut union.inputs) {
            let columns = nodes::columns(&input);
            let own = conditions.iter().map(|condition| {
                substituted(condition.clone(), |it| columns[positions[&it.name]].clone())
            });
            union.inputs.push(self.push_input(input, own.collect())?);
        }
        Ok(LogicalPlan::Union(union))
    }
}

/// Removes and returns the conditions that read only `keys`, and so keep or drop whole groups.
fn take_key_conditions(conditions: &mut Vec<Expr>, keys: &[Expr]) -> Vec<Expr> {
    let is_on_keys = |condition: &mut Expr| {
        let mut columns = condition.column_refs().into_iter();
        columns.all(|column| keys.iter().any(|key| key.try_as_col() == Some(column)))
    };
    conditions.extract_if(.., is_on_keys).collect()
}

/// Gives a scan the conditions that it can prune with. Pruning only saves reading, so the caller
/// must still apply them above the scan.
fn with_scan_filters(mut scan: TableScan, conditions: &[Expr]) -> Result<LogicalPlan> {
    let support = (scan.source).supports_filters_pushdown(&Vec::from_iter(conditions))?;
    let useful = conditions.iter().zip(support);
    let useful = useful.filter(|(_, support)| *support != TableProviderFilterPushDown::Unsupported);
    scan.filters = useful.map(|(condition, _)| condition.clone()).collect();
    Ok(LogicalPlan::TableScan(scan))
}

pub(super) fn filtered(plan: LogicalPlan, mut conditions: Vec<Expr>) -> Result<LogicalPlan> {
    let mut seen = HashSet::new();
    conditions.retain(|it| it.is_volatile() || seen.insert(it.clone()));
    Ok(match balanced(conditions, Expr::and) {
        Some(condition) => LogicalPlan::Filter(Filter::try_new(condition, Arc::new(plan))?),
        None => plan,
    })
}
