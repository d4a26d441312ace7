//! Adjusts each group's stored counts, sums and extremes by its changes.

use arrow::datatypes::DataType;
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use freshet_functions::{ArithmeticOperator, arithmetic, call, convert, negate};
use itertools::Itertools;

use super::PlanRun;
use crate::conditions::balanced;
use crate::error::Result;
use crate::incremental::operator::Search;
use crate::incremental::relations::{
    difference, if_else, is_added, is_removed, sign, type_of, values,
};
use crate::incremental::stateful::{GroupTotals, Measure, MeasureKind, StatefulOperator};
use crate::nodes;

/// The text of an exact sum of zero.
const EXACT_ZERO: &str = "0p0";

/// The pieces of the plan that adjusts the groups, gathered measure by measure.
#[derive(Default)]
struct Adjustment {
    /// The aggregate calls over the delta.
    calls: Vec<Expr>,
    /// Each is true if a count or a sum changes.
    differences: Vec<Expr>,
    /// The new measures, from the results of the calls and the [`old`] measures.
    items: Vec<Expr>,
    /// Each is true if an extreme has gone, and nothing as good has come.
    losses: Vec<Expr>,
}

impl PlanRun<'_> {
    /// Writes the new totals, and returns their delta.
    pub(super) async fn adjust_totals(
        &mut self,
        operator: &StatefulOperator,
        totals: &GroupTotals,
    ) -> Result<Option<LogicalPlan>> {
        // Rows that cancel out do no harm to a sum, but they would pass for an extreme.
        let delta = match totals.search {
            Some(_) => self.consolidated_delta(&operator.input).await?,
            None => self.delta(&operator.input).await?,
        };
        let Some(delta) = delta else {
            return Ok(None);
        };
        let Some(mut groups) = self
            .hold(self.adjusted(operator, totals, delta)?)
            .await?
            .if_any()
        else {
            return Ok(None);
        };
        if let Some(search) = &totals.search {
            groups = self.with_lost_extremes(totals, search, groups).await?;
        }

        let (columns, count) = (operator.stored.columns(), &totals.measures[0].column);
        // With no GROUP BY, the row stays when the last of its rows goes.
        let remains = match totals.keys.is_empty() {
            true => lit(true),
            false => Expr::Column(count.clone()).gt(lit(0_i64)),
        };
        self.upsert(operator, groups.clone(), !remains.clone())
            .await?;
        let measures = totals.measures.iter().map(|it| &it.column);
        let before = measures.map(|column| nodes::named(old(column).into(), column));
        let existed = nodes::filter(groups.clone(), vec![Expr::Column(old(count)).is_not_null()])?;
        let existed = nodes::project(
            existed,
            values(&totals.keys).into_iter().chain(before).collect(),
        )?;
        difference(nodes::filter(groups, vec![remains])?, existed, &columns).map(Some)
    }

    /// Returns each changed group's keys, its new measures, its old ones, and whether it has
    /// [`lost`] an extreme.
    fn adjusted(
        &self,
        operator: &StatefulOperator,
        totals: &GroupTotals,
        delta: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let mut adjustment = Adjustment::default();
        for measure in &totals.measures {
            adjustment.add(measure, &type_of(&measure.column, &operator.stored.shape)?);
        }
        let keys = values(&totals.keys);
        let mut changes = nodes::aggregate(delta, keys.clone(), adjustment.calls)?;
        if totals.search.is_none() {
            let differs = balanced(adjustment.differences, Expr::or);
            changes = nodes::filter(changes, Vec::from_iter(differs))?;
        }
        let columns = operator.stored.columns();
        let renamed = columns
            .iter()
            .map(|it| nodes::named(it.clone().into(), &old(it)));
        let stored = nodes::project(self.rows(&operator.stored)?, renamed.collect())?;
        let old_columns = values(&columns.iter().map(old).collect_vec());
        let (old_keys, old_measures) = old_columns.split_at(keys.len());
        let joined = nodes::join(
            changes,
            stored,
            JoinType::Left,
            nodes::same_values(&keys, old_keys),
        )?;
        let loses = balanced(adjustment.losses, Expr::or).map(|it| nodes::named(it, &lost()));
        let items = [
            keys,
            adjustment.items,
            old_measures.to_vec(),
            Vec::from_iter(loses),
        ];
        nodes::project(joined, items.concat())
    }

    /// Finds the extremes again, in the groups that have lost one.
    async fn with_lost_extremes(
        &self,
        totals: &GroupTotals,
        search: &Search,
        groups: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let has_lost = Expr::Column(lost()).is_true();
        let losers = nodes::filter(groups.clone(), vec![has_lost.clone()])?;
        let Some(losers) = self.hold(losers).await?.if_any() else {
            return Ok(groups);
        };
        let found = |column: &Column| Column::new_unqualified(format!("FOUND {}", column.name));
        let (mut calls, mut items) = (Vec::new(), Vec::new());
        for column in groups.schema().columns() {
            let extreme = totals
                .measures
                .iter()
                .find(|it| it.column == column && it.kind.is_extreme());
            items.push(
                match extreme.and_then(|it| Some((it.kind, it.argument.clone()?))) {
                    Some((kind, argument)) => {
                        calls.push(nodes::named(kind.call(argument.into()), &found(&column)));
                        let kept = Some(column.clone().into());
                        nodes::named(
                            if_else(has_lost.clone(), found(&column).into(), kept),
                            &column,
                        )
                    }
                    None => column.into(),
                },
            );
        }
        let rows = self.rows_of_groups(search, &totals.keys, &losers).await?;
        let keys = totals
            .keys
            .iter()
            .map(|it| nodes::named(it.clone().into(), &found(it)));
        let found_keys = values(&totals.keys.iter().map(found).collect_vec());
        let extremes = nodes::aggregate(
            nodes::extend(rows, keys.collect())?,
            found_keys.clone(),
            calls,
        )?;
        let same = nodes::same_values(&values(&totals.keys), &found_keys);
        let joined = nodes::join(groups, extremes, JoinType::Left, same)?;
        Ok(self.hold(nodes::project(joined, items)?).await?.scan)
    }
}

impl Adjustment {
    fn add(&mut self, measure: &Measure, data_type: &DataType) {
        let stored = Expr::Column(old(&measure.column));
        let argument = measure.argument.clone().map(Expr::Column);
        let signed = |data_type| {
            let value = convert(argument.clone().unwrap_or_default(), data_type);
            if_else(is_added(), value.clone(), Some(negate(value)))
        };
        let new = match measure.kind {
            MeasureKind::Count => {
                let counts = argument.clone().map_or(lit(true), Expr::is_not_null);
                let change = self.call(MeasureKind::Sum, if_else(counts, sign().into(), None));
                self.sum(stored, convert(change, data_type), data_type)
            }
            MeasureKind::Sum => {
                let change = self.call(MeasureKind::Sum, signed(data_type));
                self.sum(stored, change, data_type)
            }
            MeasureKind::ExactSum => {
                let change = self.call(MeasureKind::ExactSum, signed(&DataType::Float64));
                self.differences
                    .push(change.clone().not_eq(lit(EXACT_ZERO)));
                call("exact_sum_add", vec![stored, change])
            }
            kind @ (MeasureKind::Min | MeasureKind::Max) => {
                let argument = argument.clone().unwrap_or_default();
                let added = self.call(kind, if_else(is_added(), argument.clone(), None));
                let removed = self.call(kind, if_else(is_removed(), argument, None));
                let reaches = |value: Expr| match kind {
                    MeasureKind::Min => value.lt_eq(stored.clone()),
                    _ => value.gt_eq(stored.clone()),
                };
                self.losses
                    .push(reaches(removed).and(reaches(added.clone()).is_not_true()));
                let replaces = stored.clone().is_null().or(reaches(added.clone()));
                if_else(replaces, added, Some(stored))
            }
        };
        self.items.push(nodes::named(new, &measure.column));
    }

    /// Adds a call over the delta, and returns its result.
    fn call(&mut self, kind: MeasureKind, argument: Expr) -> Expr {
        let column = Column::new_unqualified(format!("CHANGE {}", self.calls.len()));
        self.calls.push(nodes::named(kind.call(argument), &column));
        column.into()
    }

    fn sum(&mut self, stored: Expr, change: Expr, data_type: &DataType) -> Expr {
        let zero = convert(lit(0_i64), data_type);
        self.differences.push(change.clone().not_eq(zero.clone()));
        let [stored, change] = [stored, change].map(|it| call("coalesce", vec![it, zero.clone()]));
        convert(
            arithmetic(ArithmeticOperator::Add, stored, change),
            data_type,
        )
    }
}

/// The column that holds what a column of the table held before.
fn old(column: &Column) -> Column {
    Column::new_unqualified(format!("OLD {}", column.name))
}

fn lost() -> Column {
    Column::new_unqualified("LOST")
}
