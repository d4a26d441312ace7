//! Moves conditions into and below joins, and orders inner joins so that each has an equality to
//! hash on if it can. This is the part of [`FilterPushdown`] that handles joins. The order is later
//! improved by `join_order`, which knows the tables' sizes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Join, LogicalPlan};

use super::filters::{FilterPushdown, filtered};
use crate::conditions::{
    equated, implied_for, inferred_by_equality, reads_only, rejects_nulls, split,
};
use crate::nodes;

impl FilterPushdown {
    pub(super) fn through_join(&self, join: Join, mut above: Vec<Expr>) -> Result<LogicalPlan> {
        use JoinType::*;
        let kind = without_rejected_nulls(&join, &above);
        let mut on = join.filter.map(split).unwrap_or_default();
        let sides = [join.left, join.right].map(Arc::unwrap_or_clone);
        if kind == Inner {
            on.append(&mut above);
            return self.inner_joins(sides.into(), on);
        }
        // A condition from above the join can filter a side that is never padded with NULLs. One of
        // the join's own conditions can filter a side whose rows matter only if they match.
        let (takes_above, takes_own) = match kind {
            Left | LeftAnti | LeftMark => ([true, false], [false, true]),
            Right | RightAnti | RightMark => ([false, true], [true, false]),
            LeftSemi => ([true, false], [true, true]),
            RightSemi => ([false, true], [true, true]),
            Inner | Full => ([false, false], [false, false]),
        };
        let mut below = [Vec::new(), Vec::new()];
        for side in (0..2).filter(|side| takes_above[*side]) {
            below[side] = take_conditions_for(&mut above, &sides[side]);
            let carried = inferred_by_equality(&below[side], on.iter()).into_iter();
            let other = sides[1 - side].schema();
            below[1 - side].extend(carried.filter(|it| reads_only(it, other)));
        }
        for side in (0..2).filter(|side| takes_own[*side]) {
            below[side].extend(take_conditions_for(&mut on, &sides[side]));
        }
        let ([left, right], [on_left, on_right]) = (sides, below);
        let (left, right) = (self.push(left, on_left)?, self.push(right, on_right)?);
        filtered(nodes::join_without_limiting(left, right, kind, on)?, above)
    }

    /// Joins the tables in the order given, except that a table with an equality to those already
    /// joined goes before one without.
    fn inner_joins(
        &self,
        tables: Vec<LogicalPlan>,
        mut conditions: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let mut tables = flatten(tables, &mut conditions);
        conditions.extend(inferred_by_equality(&conditions, conditions.iter()));
        let above = conditions.extract_if(.., |it| it.is_volatile() || !it.any_column_refs());
        let above: Vec<_> = above.collect();
        for table in &mut tables {
            let own = take_conditions_for(&mut conditions, table);
            *table = self.push(std::mem::take(table), own)?;
        }

        let mut unplaced = join_conditions(conditions, &tables);
        let mut waiting: Vec<_> = tables.into_iter().enumerate().collect();
        let (mut joined, mut plan) = (BTreeSet::from([0]), waiting.remove(0).1);
        while !waiting.is_empty() {
            let keyed = unplaced
                .iter()
                .filter_map(|it| it.keyed_table(&joined))
                .min();
            let place = waiting.iter().position(|(index, _)| Some(*index) == keyed);
            let (index, table) = waiting.remove(place.unwrap_or(0));
            joined.insert(index);
            let on = unplaced.extract_if(.., |it| it.tables.is_subset(&joined));
            let on = on.map(|it| it.condition).collect();
            plan = nodes::join_without_limiting(plan, table, JoinType::Inner, on)?;
        }
        filtered(plan, above)
    }
}

/// Weakens an outer join if a condition above it would drop the rows that it pads with NULLs.
fn without_rejected_nulls(join: &Join, above: &[Expr]) -> JoinType {
    use JoinType::*;
    let rejects = |side: &LogicalPlan| above.iter().any(|it| rejects_nulls(it, side.schema()));
    match join.join_type {
        Left if rejects(&join.right) => Inner,
        Right if rejects(&join.left) => Inner,
        Full => match (rejects(&join.left), rejects(&join.right)) {
            (true, true) => Inner,
            (true, false) => Left,
            (false, true) => Right,
            (false, false) => Full,
        },
        other => other,
    }
}

/// Removes and returns the conditions that read only `side`, along with what the others imply for
/// it.
fn take_conditions_for(conditions: &mut Vec<Expr>, side: &LogicalPlan) -> Vec<Expr> {
    let schema = side.schema();
    let is_own = |it: &mut Expr| reads_only(it, schema) && !it.is_volatile();
    let mut own: Vec<_> = conditions.extract_if(.., is_own).collect();
    own.extend(conditions.iter().filter_map(|it| implied_for(it, schema)));
    own
}

/// Returns the inputs of a tree of inner joins. The tree's own conditions are put at the front of
/// `conditions`.
pub(super) fn flatten(
    mut pending: Vec<LogicalPlan>,
    conditions: &mut Vec<Expr>,
) -> Vec<LogicalPlan> {
    let is_inner = |plan: &LogicalPlan| matches!(plan, LogicalPlan::Join(join) if join.join_type == JoinType::Inner);
    let (mut tables, mut found) = (Vec::new(), Vec::new());
    while let Some(plan) = pending.pop() {
        match plan {
            LogicalPlan::Join(join) if join.join_type == JoinType::Inner => {
                found.extend(join.filter);
                pending.extend([join.left, join.right].map(Arc::unwrap_or_clone));
            }
            LogicalPlan::Filter(filter)
                if is_inner(&filter.input) && !filter.predicate.is_volatile() =>
            {
                found.push(filter.predicate);
                pending.push(Arc::unwrap_or_clone(filter.input));
            }
            table => tables.push(table),
        }
    }
    conditions.splice(..0, found.into_iter().rev().flat_map(split));
    tables.reverse();
    tables
}

/// A condition, and the positions of the tables that it reads.
pub(super) struct JoinCondition {
    pub condition: Expr,
    pub tables: BTreeSet<usize>,
    /// For an equality, the positions of the tables that each side reads.
    pub sides: Option<[BTreeSet<usize>; 2]>,
}

impl JoinCondition {
    /// Returns the table that this condition can hash-join to the `joined` ones, if there is one.
    fn keyed_table(&self, joined: &BTreeSet<usize>) -> Option<usize> {
        let [left, right] = self.sides.as_ref()?;
        let mut orders = [(left, right), (right, left)].into_iter();
        let (_, new) = orders.find(|(known, _)| !known.is_empty() && known.is_subset(joined))?;
        new.first().copied().filter(|_| new.len() == 1)
    }
}

pub(super) fn join_conditions(conditions: Vec<Expr>, tables: &[LogicalPlan]) -> Vec<JoinCondition> {
    let mut owners = HashMap::new();
    for (index, table) in tables.iter().enumerate() {
        owners.extend(table.schema().fields().iter().map(|it| (it.name(), index)));
    }
    let read_by = |expr: &Expr| -> BTreeSet<usize> {
        let columns = expr.column_refs().into_iter();
        columns.map(|column| owners[&column.name]).collect()
    };
    let locate = |condition: Expr| JoinCondition {
        tables: read_by(&condition),
        sides: equated(&condition).map(|(left, _, right)| [read_by(left), read_by(right)]),
        condition,
    };
    conditions.into_iter().map(locate).collect()
}
