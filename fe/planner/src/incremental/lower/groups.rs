//! Lowers the nodes that need all of a group's rows again when one changes: windows, limits, and
//! aggregates that cannot be adjusted.

use std::sync::Arc;

use datafusion::common::Column;
use datafusion::logical_expr::{Expr, FetchType, Limit, LogicalPlan, Operator, SkipType, Window};
use itertools::Itertools;

use super::{LoweredRows, Lowering};
use crate::error::Result;
use crate::incremental::operator::{SharedOperator, UniqueKeys, keys_after};
use crate::incremental::relations::{ColumnSet, columns_read};
use crate::incremental::search::SearchKey;
use crate::incremental::stateful::{RecomputedGroups, StatefulKind, TopRows};
use crate::incremental::step::PlanStep;
use crate::nodes;

/// A larger LIMIT is taken to keep most rows, so holding spare ones would only double them.
const TOP_ROWS_MAX: usize = 1 << 32;

/// A [`RecomputedGroups`] that takes in the steps above it for as long as it can. Its table then
/// holds only what they leave, such as the first two rows of each group.
pub struct OpenGroups {
    input: SharedOperator,
    keys: Vec<Column>,
    steps: Vec<PlanStep>,
    /// These three describe the rows after the steps.
    pub shape: Arc<LogicalPlan>,
    stored_keys: Vec<Column>,
    unique_keys: UniqueKeys,
}

impl OpenGroups {
    pub fn new(input: SharedOperator, keys: Vec<Column>) -> Self {
        Self {
            steps: Vec::new(),
            shape: Arc::new(input.shape.clone()),
            stored_keys: keys.clone(),
            unique_keys: input.unique_keys.clone(),
            keys,
            input,
        }
    }

    /// A projection is made to keep the keys, by which a group's stored rows are found.
    pub fn with_step(mut self, mut step: PlanStep) -> Result<Self> {
        if let PlanStep::Project(items) = &mut step {
            for key in &mut self.stored_keys {
                let shows = |item: &&Expr| (*item).clone().unalias().try_as_col() == Some(key);
                match items.iter().find(shows) {
                    Some(Expr::Alias(alias)) => *key = Column::new_unqualified(&alias.name),
                    Some(_) => {}
                    None => items.push(key.clone().into()),
                }
            }
        }
        self.unique_keys = keys_after(&step, &self.shape, &self.unique_keys)?;
        self.shape = Arc::new(nodes::no_rows(
            &step.apply(Arc::unwrap_or_clone(self.shape))?,
        ));
        self.steps.push(step);
        Ok(self)
    }
}

impl Lowering {
    pub(super) fn close_groups(
        &mut self,
        mut groups: OpenGroups,
        is_result: bool,
    ) -> Result<SharedOperator> {
        let kind = StatefulKind::Groups(RecomputedGroups {
            search: self.search_groups(&mut groups.input, &groups.keys)?,
            keys: groups.keys,
            steps: groups.steps,
            stored_keys: groups.stored_keys.clone(),
        });
        let searched = (!is_result).then_some(&groups.stored_keys[..]);
        let described = (&*groups.shape, groups.unique_keys);
        let stored = self.store(kind, groups.input, described, searched)?;
        let keys = groups.stored_keys.into_iter().enumerate();
        let keys = keys.map(|(position, key)| SearchKey {
            position,
            value: key.into(),
            operator: Operator::IsNotDistinctFrom,
        });
        self.search_path(&stored, &keys.collect_vec(), true);
        Ok(stored)
    }

    pub(super) fn window(&mut self, window: &Window, needed: &ColumnSet) -> Result<LoweredRows> {
        let results = window.schema.columns().into_iter();
        let results = results.skip(window.input.schema().fields().len());
        let calls = window.window_expr.iter().zip(results);
        let calls = calls.filter(|(_, column)| needed.contains(column));
        let calls = calls.map(|(call, _)| call.clone()).collect_vec();
        let needed = needed | &columns_read(&calls);
        let rows = self.lower(&window.input, &needed)?;
        let Some(Expr::WindowFunction(call)) = calls.first().cloned().map(Expr::unalias) else {
            return Ok(rows);
        };
        let partitions = &call.params.partition_by;
        let is_partitioned_by = |key: &Column| partitions.contains(&key.clone().into());
        let groups = match rows {
            LoweredRows::Groups(groups) if groups.stored_keys.iter().all(is_partitioned_by) => {
                groups
            }
            rows => {
                let mut input = self.close(rows)?.narrow(&needed)?;
                let varying = partitions.iter().filter(|it| it.any_column_refs());
                let keys = self.computed(&mut input, &varying.unique().cloned().collect_vec())?;
                OpenGroups::new(input, keys)
            }
        };
        groups
            .with_step(PlanStep::Window(calls))
            .map(LoweredRows::Groups)
    }

    pub(super) fn limit(&mut self, limit: &Limit, needed: &ColumnSet) -> Result<LoweredRows> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            unreachable!("a LIMIT is bound to literals");
        };
        let mut order = match &*limit.input {
            LogicalPlan::Sort(sort) => sort.expr.clone(),
            _ => Vec::new(),
        };
        let needed = needed | &columns_read(order.iter().map(|key| &key.expr));
        let mut input = self.operator(&limit.input, &needed)?;
        if let Some(rows) = fetch.map(|it| skip + it).filter(|it| *it <= TOP_ROWS_MAX) {
            let order = order.clone();
            let (kind, shape) = (StatefulKind::Top(TopRows { order, rows }), &input.shape);
            let described = (shape, input.unique_keys.clone());
            input = self.store(kind, input.clone(), described, Some(&[]))?;
        }
        // Ties are broken in the same way each time, so that the rows change only if they must.
        for column in input.columns().into_iter().map(Expr::Column) {
            if order.iter().all(|key| key.expr != column) {
                order.push(column.sort(true, true));
            }
        }
        let groups = OpenGroups::new(input, Vec::new());
        (groups.with_step(PlanStep::Limit { order, skip, fetch })).map(LoweredRows::Groups)
    }
}
