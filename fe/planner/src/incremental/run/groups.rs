//! Works out the delta of the operators that compute some of their rows again.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, lit};
use futures::TryStreamExt;

use super::rows::in_groups;
use super::{HeldRows, PlanRun};
use crate::error::Result;
use crate::incremental::relations::{difference, is_added, sum_of, values, with_sign};
use crate::incremental::stateful::{RecomputedGroups, StatefulOperator, TopRows};
use crate::nodes;

impl PlanRun<'_> {
    pub(super) async fn recompute_groups(
        &mut self,
        operator: &StatefulOperator,
        groups: &RecomputedGroups,
    ) -> Result<Option<LogicalPlan>> {
        let Some(delta) = self.consolidated_delta(&operator.input).await? else {
            return Ok(None);
        };
        let rows = self.rows_of_groups(&groups.search, &groups.keys, &delta);
        let new = groups.compute(rows.await?)?;
        let old = in_groups(
            self.rows(&operator.stored)?,
            &groups.stored_keys,
            &delta,
            &groups.keys,
        )?;
        self.net_difference(operator, new, old).await
    }

    pub(super) async fn update_top(
        &mut self,
        operator: &StatefulOperator,
        top: &TopRows,
    ) -> Result<Option<LogicalPlan>> {
        let Some(mut delta) = self.delta(&operator.input).await? else {
            return Ok(None);
        };
        let columns = operator.stored.columns();
        let backwards = top.order.iter().map(SortExpr::reverse).collect();
        let old = self
            .hold(nodes::sort(self.rows(&operator.stored)?, backwards))
            .await?;
        let held_all = old.count < top.rows;
        if !held_all {
            // A later row may have rows before it that the table lacks.
            delta = nodes::filter(delta, vec![is_not_after_first(&old, &top.order).await?])?;
        }
        let Some(delta) = self.consolidate(delta, &columns).await?.if_any() else {
            return Ok(None);
        };
        let parts = vec![with_sign(old.scan.clone(), &columns, lit(1_i64))?, delta];
        let merged = sum_of(parts, &columns)?.expect("there are two parts");
        // A deleted row may have tied with the last one that was held, and not been held itself.
        let kept = nodes::filter(
            self.consolidate(merged, &columns).await?.scan,
            vec![is_added()],
        )?;
        let kept = self.hold(nodes::project(kept, values(&columns))?).await?;
        let new = match kept.count {
            count if count < top.rows && !held_all => top.fill(self.rows(&operator.input)?)?,
            count if count > 2 * top.capacity() => top.fill(kept.scan)?,
            _ => kept.scan,
        };
        self.net_difference(operator, new, old.scan).await
    }

    async fn net_difference(
        &self,
        operator: &StatefulOperator,
        new: LogicalPlan,
        old: LogicalPlan,
    ) -> Result<Option<LogicalPlan>> {
        let columns = operator.stored.columns();
        let net = self.consolidate(difference(new, old, &columns)?, &columns);
        Ok(net.await?.if_any())
    }
}

/// Returns the condition that a row does not sort after the first of `rows`. The keys are columns.
async fn is_not_after_first(rows: &HeldRows, order: &[SortExpr]) -> Result<Expr> {
    let mut batches = rows.table.rows();
    let mut condition = lit(true);
    while let Some(batch) = batches.try_next().await? {
        if batch.num_rows() == 0 {
            continue;
        }
        for key in order.iter().rev() {
            let column = key.expr.try_as_col().expect("the binder sorts by columns");
            let position = rows.scan.schema().index_of_column(column)?;
            let last = ScalarValue::try_from_array(batch.column(position), 0)?;
            condition = is_before_or_tied(key, last, condition);
        }
        break;
    }
    Ok(condition)
}

/// Whether a key's value sorts before `last`, or equals it and `if_tied` holds.
fn is_before_or_tied(key: &SortExpr, last: ScalarValue, if_tied: Expr) -> Expr {
    let value = || key.expr.clone();
    match (last.is_null(), key.nulls_first) {
        (true, true) => value().is_null().and(if_tied),
        (true, false) => value().is_not_null().or(if_tied),
        (false, nulls_first) => {
            let is_before = match key.asc {
                true => value().lt(lit(last.clone())),
                false => value().gt(lit(last.clone())),
            };
            let passes = is_before.or(value().eq(lit(last)).and(if_tied));
            match nulls_first {
                true => value().is_null().or(passes),
                false => passes,
            }
        }
    }
}
