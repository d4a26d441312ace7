//! Orders joins by their estimated sizes, and chooses which side of each builds the hash table.
//!
//! A tree of inner joins is rebuilt greedily: of the pairs of its parts that have an equality, the
//! one with the smallest result is joined first. Any other join stays where it is, and may only
//! swap its sides. The left side of every join is its build side.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchemaRef, JoinType};
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, FetchType, Join, LogicalPlan, Projection, binary_expr};
use itertools::Itertools;

use super::join_cost::{
    EstimatedKey, EstimatedPlan, KeySide, combinations, cost, rows_saved, values_of,
};
use super::joins::{JoinCondition, flatten, join_conditions};
use super::statistics::{ScanStatistics, share, shown_column};
use crate::conditions::{equated, reads_only};
use crate::nodes;

/// The search takes time in the cube of the number of tables. A larger tree keeps its order.
const TABLES_MAX: usize = 32;
/// The guessed number of groups for each row that is grouped.
const GROUP_SHARE: f64 = 0.25;

pub(super) struct JoinOrder<'s> {
    statistics: &'s ScanStatistics,
    /// How many key columns have been added, for naming them.
    computed_keys: usize,
}

/// Some of the tables of a tree, joined.
struct JoinedTables {
    tables: BTreeSet<usize>,
    estimated: EstimatedPlan,
}

/// A condition of a tree. An equality between two of the tables has its key, and those tables.
struct TreeCondition<'s> {
    located: JoinCondition,
    key: Option<(EstimatedKey<'s>, [usize; 2])>,
    /// Equalities have the same class if they equate the same columns, directly or through others.
    class: usize,
}

impl<'s> JoinOrder<'s> {
    pub fn new(statistics: &'s ScanStatistics) -> Self {
        let computed_keys = 0;
        Self {
            statistics,
            computed_keys,
        }
    }

    /// Returns a plan with the same rows and the same columns, in their order.
    #[recursive::recursive]
    pub fn optimize(&mut self, plan: LogicalPlan) -> Result<EstimatedPlan> {
        if let LogicalPlan::Join(join) = plan {
            let schema = join.schema.clone();
            let mut joined = match join.join_type {
                JoinType::Inner => self.inner_joins(join)?,
                _ => self.other_join(join)?,
            };
            joined.plan = with_columns(joined.plan, schema)?;
            return Ok(joined);
        }
        let mut sum = EstimatedPlan::default();
        let optimize = |input| {
            let input = self.optimize(input)?;
            sum.rows += input.rows;
            sum.read += input.read;
            sum.produced += input.produced;
            Ok(Transformed::yes(input.plan))
        };
        sum.plan = plan.map_children(optimize)?.data;
        sum.rows = match &sum.plan {
            LogicalPlan::TableScan(scan) => {
                let rows;
                (sum.read, rows) = self.statistics.scan_rows(scan);
                sum.produced = (rows - sum.read).max(0.0);
                rows
            }
            LogicalPlan::Filter(filter) => sum.rows * self.statistics.filter_share(filter),
            LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => 1.0,
            LogicalPlan::Aggregate(_) => sum.rows * GROUP_SHARE,
            LogicalPlan::Limit(limit) => match limit.get_fetch_type()? {
                FetchType::Literal(Some(rows)) => sum.rows.min(rows as f64),
                _ => sum.rows,
            },
            _ => sum.rows,
        }
        .max(1.0);
        Ok(sum)
    }

    fn other_join(&mut self, join: Join) -> Result<EstimatedPlan> {
        let left = self.optimize(Arc::unwrap_or_clone(join.left))?;
        let right = self.optimize(Arc::unwrap_or_clone(join.right))?;
        let conditions = join.filter.map(split_conjunction_owned).unwrap_or_default();
        let (mut keys, mut others) = (Vec::new(), 1.0);
        for condition in &conditions {
            match key_values(condition, &left.plan, &right.plan) {
                Some([one, other]) => {
                    let sides = [self.key_side(one, &left), self.key_side(other, &right)];
                    let values = values_of(sides.iter());
                    keys.push(EstimatedKey { sides, values });
                }
                None => others *= share(condition),
            }
        }
        let pairs = left.rows * right.rows * others / combinations(&keys);
        let rows = match join.join_type {
            JoinType::Inner => pairs,
            JoinType::Left => pairs.max(left.rows),
            JoinType::Right => pairs.max(right.rows),
            JoinType::Full => pairs.max(left.rows + right.rows),
            JoinType::LeftSemi => pairs.min(left.rows),
            JoinType::RightSemi => pairs.min(right.rows),
            JoinType::LeftAnti | JoinType::LeftMark => left.rows,
            JoinType::RightAnti | JoinType::RightMark => right.rows,
        };
        self.join([left, right], join.join_type, conditions, &keys, rows)
    }

    fn inner_joins(&mut self, join: Join) -> Result<EstimatedPlan> {
        let mut conditions = Vec::new();
        let tables = flatten(vec![LogicalPlan::Join(join)], &mut conditions);
        let keeps_order = tables.len() > TABLES_MAX;
        let located = join_conditions(conditions, &tables);
        let tables: Vec<_> = tables
            .into_iter()
            .map(|it| self.optimize(it))
            .try_collect()?;
        let mut unplaced = self.tree_conditions(located, &tables);
        let parts = tables.into_iter().enumerate();
        let mut parts = Vec::from_iter(parts.map(|(index, estimated)| JoinedTables {
            tables: BTreeSet::from([index]),
            estimated,
        }));
        while parts.len() > 1 {
            let (first, second) = match keeps_order {
                true => (0, 1),
                false => best_pair(&parts, &unplaced),
            };
            let (keys, rows) = estimate_pair(&parts[first], &parts[second], &unplaced);
            let (right, left) = (parts.remove(second), parts.remove(first));
            let tables = &left.tables | &right.tables;
            let placed = unplaced.extract_if(.., |it| it.located.tables.is_subset(&tables));
            let conditions = placed.map(|it| it.located.condition).collect();
            let sides = [left.estimated, right.estimated];
            let estimated = self.join(sides, JoinType::Inner, conditions, &keys, rows)?;
            parts.insert(first, JoinedTables { tables, estimated });
        }
        Ok(parts.remove(0).estimated)
    }

    fn tree_conditions(
        &self,
        located: Vec<JoinCondition>,
        tables: &[EstimatedPlan],
    ) -> Vec<TreeCondition<'s>> {
        let mut conditions: Vec<TreeCondition> = Vec::new();
        let mut equated_in = HashMap::<Expr, usize>::new();
        for (class, located) in located.into_iter().enumerate() {
            let (sides, mut key) = (located.sides.as_ref(), None);
            let only = |side: &BTreeSet<usize>| side.iter().copied().exactly_one().ok();
            if let Some((one, other)) = sides.and_then(|it| only(&it[0]).zip(only(&it[1])))
                && let Some((left, _, right)) = equated(&located.condition)
            {
                let sides = [
                    self.key_side(left, &tables[one]),
                    self.key_side(right, &tables[other]),
                ];
                key = Some((EstimatedKey { sides, values: 1.0 }, [one, other]));
                for value in [left, right] {
                    if let Some(earlier) = equated_in.insert(value.clone(), class) {
                        let merged = conditions.get(earlier).map(|it| it.class);
                        let members = conditions.iter_mut().filter(|it| Some(it.class) == merged);
                        members.for_each(|member| member.class = class);
                    }
                }
            }
            conditions.push(TreeCondition {
                located,
                key,
                class,
            });
        }
        let keys = conditions
            .iter()
            .filter_map(|it| Some((it.class, it.key.as_ref()?.0.sides)));
        let classes = keys.into_group_map().into_iter();
        let values = classes.map(|(class, keys)| (class, values_of(keys.iter().flatten())));
        let values: HashMap<_, _> = values.collect();
        for condition in &mut conditions {
            if let Some((key, _)) = &mut condition.key {
                key.values = values[&condition.class];
            }
        }
        conditions
    }

    fn key_side(&self, value: &Expr, side: &EstimatedPlan) -> KeySide<'s> {
        KeySide::new(self.statistics.source(value, &side.plan), side.rows)
    }

    /// Joins two plans, and builds on whichever side makes that cheaper.
    fn join(
        &mut self,
        mut sides: [EstimatedPlan; 2],
        mut kind: JoinType,
        mut conditions: Vec<Expr>,
        keys: &[EstimatedKey],
        rows: f64,
    ) -> Result<EstimatedPlan> {
        use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, RightMark, RightSemi};
        let saved = |kind, probed: usize| match kind {
            Inner | Left | LeftAnti | LeftMark | LeftSemi | RightSemi => {
                rows_saved(keys, probed, sides[1 - probed].rows)
            }
            _ => 0.0,
        };
        let (mut saved, if_swapped) = (saved(kind, 1), saved(kind.swap(), 0));
        // Only a hash join can mark the rows of either side.
        let can_swap = !keys.is_empty() || !matches!(kind, LeftMark | RightMark);
        if can_swap && cost(&sides[1], &sides[0], if_swapped) < cost(&sides[0], &sides[1], saved) {
            sides.swap(0, 1);
            (kind, saved) = (kind.swap(), if_swapped);
        }
        let [mut build, probe] = sides;
        if saved > 0.0 {
            build.plan = self.compute_keys(build.plan, &probe.plan, &mut conditions)?;
        }
        let share_left = probe.share_left(saved);
        Ok(EstimatedPlan {
            rows: rows.max(1.0),
            read: build.read + share_left * probe.read,
            produced: build.produced + share_left * probe.produced + rows,
            plan: nodes::join_without_limiting(build.plan, probe.plan, kind, conditions)?,
        })
    }

    /// Computes the build side's keys into columns, since only columns can prune a scan.
    fn compute_keys(
        &mut self,
        build: LogicalPlan,
        probe: &LogicalPlan,
        conditions: &mut [Expr],
    ) -> Result<LogicalPlan> {
        let mut computed = Vec::new();
        for condition in conditions {
            if let Some([built, probed]) = key_values(condition, &build, probe)
                && let Some((_, operator, _)) = equated(condition)
                && shown_column(built, &build).is_none()
                && shown_column(probed, probe).is_some()
                && !built.is_volatile()
            {
                self.computed_keys += 1;
                let column = Column::new_unqualified(format!("join key {}", self.computed_keys));
                computed.push(nodes::named(built.clone(), &column));
                *condition = binary_expr(column.into(), operator, probed.clone());
            }
        }
        if computed.is_empty() {
            return Ok(build);
        }
        nodes::project_without_limiting([nodes::columns(&build), computed].concat(), build)
    }
}

/// Returns the positions of the two parts to join next, in order.
fn best_pair(parts: &[JoinedTables], unplaced: &[TreeCondition]) -> (usize, usize) {
    let rank = |[first, second]: [usize; 2]| {
        let (one, other) = (&parts[first], &parts[second]);
        let mut sides = unplaced.iter().filter_map(|it| it.located.sides.as_ref());
        let is_within = |side: &BTreeSet<_>, part: &JoinedTables| {
            !side.is_empty() && side.is_subset(&part.tables)
        };
        let has_key = sides.any(|[left, right]| {
            is_within(left, one) && is_within(right, other)
                || is_within(left, other) && is_within(right, one)
        });
        (
            !has_key,
            estimate_pair(one, other, unplaced).1,
            (first, second),
        )
    };
    let ranked = (0..parts.len()).array_combinations().map(rank);
    let best = ranked.min_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)));
    best.expect("there are two parts").2
}

/// Returns the keys between two parts, each with the first part's side first, and the join's rows.
fn estimate_pair<'s>(
    left: &JoinedTables,
    right: &JoinedTables,
    unplaced: &[TreeCondition<'s>],
) -> (Vec<EstimatedKey<'s>>, f64) {
    let is_joined = |table| left.tables.contains(table) || right.tables.contains(table);
    let placed = unplaced
        .iter()
        .filter(|it| it.located.tables.iter().all(is_joined));
    let (mut keys, mut rows) = (Vec::new(), left.estimated.rows * right.estimated.rows);
    for condition in placed.unique_by(|it| it.class) {
        match &condition.key {
            Some((EstimatedKey { sides, values }, tables)) => {
                let first = usize::from(!left.tables.contains(&tables[0]));
                let (sides, values) = ([sides[first], sides[1 - first]], *values);
                keys.push(EstimatedKey { sides, values });
            }
            None => rows *= share(&condition.located.condition),
        }
    }
    rows /= combinations(&keys);
    (keys, rows.min(f64::from(f32::MAX)))
}

/// If a condition equates a value of each side, returns the left side's and the right side's.
fn key_values<'e>(
    condition: &'e Expr,
    left: &LogicalPlan,
    right: &LogicalPlan,
) -> Option<[&'e Expr; 2]> {
    let (one, _, other) = equated(condition)?;
    let is_on = |value: &Expr, side: &LogicalPlan| {
        value.any_column_refs() && reads_only(value, side.schema())
    };
    let mut orders = [[one, other], [other, one]].into_iter();
    orders.find(|[one, other]| is_on(one, left) && is_on(other, right))
}

/// Gives a plan the columns of `schema`, in that order.
fn with_columns(plan: LogicalPlan, schema: DFSchemaRef) -> Result<LogicalPlan> {
    if plan.schema().fields() == schema.fields() {
        return Ok(plan);
    }
    let columns = schema.columns().into_iter().map(Expr::Column).collect();
    let list = Projection::try_new_with_schema(columns, Arc::new(plan), schema)?;
    Ok(LogicalPlan::Projection(list))
}
