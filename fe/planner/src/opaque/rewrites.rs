//! Keeps the optimizer from building tall expressions out of short ones.
//!
//! It would do so in two ways: by chaining the many conditions of one filter, and by inlining the
//! expressions of one projection into the next.

use std::collections::{BTreeSet, HashMap};

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

use super::function::{fence, make_opaque};
use super::{HEIGHT_MAX, HeightCosts};
use crate::conditions::balanced;

/// The most conditions on the same columns, in one filter, that the optimizer gets to see.
const CONDITIONS_MAX: usize = 64;
/// An expression that inlining would grow to more nodes than this has its columns fenced.
const INLINED_NODES_MAX: usize = 2_000;

/// Prepares a whole plan for the optimizer. It is the last step of planning.
pub fn limit_rewrite_growth(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut inlined = InlinedSizes::default();
    let limited = plan.transform_up(|node| {
        let (LogicalPlan::Projection(_) | LogicalPlan::Filter(_)) = node else {
            return Ok(Transformed::no(node));
        };
        let schema = node.inputs()[0].schema().clone();
        match node {
            LogicalPlan::Filter(_) => {
                node.map_expressions(|all| hide_surplus_conditions(all, &schema))
            }
            _ => node.map_expressions(|item| inlined.fence_if_large(item, &schema)),
        }
    })?;
    Ok(limited.data)
}

/// Makes the conditions beyond [`CONDITIONS_MAX`] opaque. The optimizer takes a conjunction apart,
/// and rebuilds it as a chain that is as tall as it is long.
fn hide_surplus_conditions(all: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if split_conjunction(&all).len() <= CONDITIONS_MAX {
        return Ok(Transformed::no(all));
    }
    let mut counts = HashMap::new();
    let mut kept = Vec::new();
    let mut surplus: Vec<(BTreeSet<Column>, Expr)> = Vec::new();
    for condition in split_conjunction_owned(all) {
        let columns: BTreeSet<_> = condition.column_refs().into_iter().cloned().collect();
        let count = counts.entry(columns.clone()).or_insert(0);
        *count += 1;
        match *count > CONDITIONS_MAX {
            true => surplus.push((columns, condition)),
            false => kept.push(condition),
        }
    }
    surplus.sort_by(|one, other| one.0.cmp(&other.0));
    for (_, group) in &surplus.into_iter().chunk_by(|(columns, _)| columns.clone()) {
        let group = balanced(group.map(|(_, condition)| condition).collect(), Expr::and);
        kept.push(make_opaque(
            group.expect("a group has members"),
            Vec::new(),
            schema,
        )?);
    }
    Ok(Transformed::yes(
        balanced(kept, Expr::and).expect("some are kept"),
    ))
}

/// The size that each column's expression would have after inlining. The optimizer merges
/// projections, and moves filters through them, by replacing each column with its expression. A
/// name identifies a column, since a statement uses no name twice.
#[derive(Default)]
struct InlinedSizes(HashMap<String, ExprSize>);

#[derive(Clone, Copy, Default)]
struct ExprSize {
    height: usize,
    nodes: usize,
}

impl InlinedSizes {
    fn fence_if_large(&mut self, item: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
        let Expr::Alias(alias) = &item else {
            return Ok(Transformed::no(item));
        };
        let name = alias.name.clone();
        let size = self.size_of(&item)?;
        let is_too_large =
            |size: ExprSize| size.height > 2 * HEIGHT_MAX || size.nodes > INLINED_NODES_MAX;
        // Merely renaming a column makes nothing larger.
        if !is_too_large(size) || matches!(*alias.expr, Expr::Column(_)) {
            self.0.insert(name, size);
            return Ok(Transformed::no(item));
        }
        let fenced = item.transform_up(|part| match &part {
            Expr::Column(column) if self.of(column).height > 0 => {
                fence(part, schema).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(part)),
        })?;
        if !fenced.transformed {
            self.0.insert(name, size);
        }
        Ok(fenced)
    }

    fn of(&self, column: &Column) -> ExprSize {
        self.0.get(&column.name).copied().unwrap_or_default()
    }

    fn size_of(&self, expr: &Expr) -> Result<ExprSize> {
        match expr {
            Expr::Column(column) => return Ok(self.of(column)),
            Expr::Alias(alias) => return self.size_of(&alias.expr),
            _ => {}
        }
        let (costs, mut index) = (HeightCosts::of(expr), 0);
        let mut size = ExprSize::default();
        expr.apply_children(|child| {
            let below = self.size_of(child)?;
            size.height = size.height.max(costs.of_child(index).max(1) + below.height);
            size.nodes = size.nodes.saturating_add(below.nodes + 1);
            index += 1;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(size)
    }
}
