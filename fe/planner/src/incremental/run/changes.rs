//! Works out the deltas of the operators that keep no rows.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use freshet_api::backend::ChangeOp;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::PlanRun;
use super::rows::scan;
use crate::error::Result;
use crate::incremental::operator::{InnerJoin, OperatorKind, OuterJoin, ViewOperator};
use crate::incremental::relations::{
    if_else, null_of, renamed_like, sign, sum_of, type_of, values, with_sign,
};
use crate::nodes;

/// The delta of a table: its columns in their order, and then the sign.
#[derive(Clone)]
pub struct ViewChanges(pub(super) LogicalPlan);

/// What has happened to one source since the last refresh.
#[derive(Default)]
pub struct SourceChanges {
    /// The net changes that have committed: the source's columns, and then each row's [`ChangeOp`].
    pub committed: Option<Arc<dyn TableProvider>>,
    /// What this transaction has done to a source that is a view, with the positions there of the
    /// source's columns.
    pub uncommitted: Option<(ViewChanges, Vec<usize>)>,
}

#[derive(Clone)]
pub struct OperatorDelta {
    plan: LogicalPlan,
    /// Whether the plan reads a temporary table in which no two rows cancel out.
    is_consolidated: bool,
}

impl SourceChanges {
    pub(super) fn into_delta(self) -> Result<Option<ViewChanges>> {
        let name = |position| Column::new_unqualified(format!("COLUMN {position}"));
        let delta = |plan: LogicalPlan, columns: Vec<Expr>, value| {
            let items = columns.into_iter().enumerate();
            let items = items.map(|(position, value)| nodes::named(value, &name(position)));
            nodes::project(plan, items.chain([nodes::named(value, &sign())]).collect())
        };
        let mut parts = Vec::new();
        if let Some(provider) = self.committed {
            let changes = scan(provider)?;
            let mut columns = nodes::columns(&changes);
            let op = columns.pop().expect("each change has its kind");
            let adding = [ChangeOp::Append, ChangeOp::UpdateAfter].map(|it| lit(it as i8));
            let value = if_else(
                op.in_list(adding.into(), false),
                lit(1_i64),
                Some(lit(-1_i64)),
            );
            parts.push(delta(changes, columns, value)?);
        }
        if let Some((ViewChanges(changes), positions)) = self.uncommitted {
            let all = nodes::columns(&changes);
            let columns = positions.into_iter().map(|it| all[it].clone()).collect();
            parts.push(delta(changes, columns, sign().into())?);
        }
        let count = parts.first().map_or(0, |it| it.schema().fields().len() - 1);
        Ok(sum_of(parts, &(0..count).map(name).collect_vec())?.map(ViewChanges))
    }
}

impl PlanRun<'_> {
    /// Returns `None` if the operator is known not to have changed. Rows of the delta may cancel
    /// out, and those may be rows that the operator never had.
    pub(super) fn delta<'a>(
        &'a mut self,
        operator: &'a ViewOperator,
    ) -> BoxFuture<'a, Result<Option<LogicalPlan>>> {
        let delta = async move {
            if let Some(known) = self.deltas.get(&address(operator)) {
                return Ok(known.clone().map(|it| it.plan));
            }
            let plan = self.new_delta(operator).await?;
            self.remember(operator, &plan, false);
            Ok(plan)
        };
        delta.boxed()
    }

    /// Returns the operator's net changes, in a temporary table, if it has any.
    pub(super) async fn consolidated_delta(
        &mut self,
        operator: &ViewOperator,
    ) -> Result<Option<LogicalPlan>> {
        let delta = self.delta(operator).await?;
        let known = self.deltas[&address(operator)].as_ref();
        let Some(pending) = known.filter(|it| !it.is_consolidated) else {
            return Ok(delta);
        };
        let (delta, columns) = (pending.plan.clone(), operator.columns());
        let net = self.consolidate(delta, &columns).await?.if_any();
        self.remember(operator, &net, true);
        Ok(net)
    }

    fn remember(
        &mut self,
        operator: &ViewOperator,
        plan: &Option<LogicalPlan>,
        is_consolidated: bool,
    ) {
        let delta = plan.clone().map(|plan| OperatorDelta {
            plan,
            is_consolidated,
        });
        self.deltas.insert(address(operator), delta);
    }

    async fn new_delta(&mut self, operator: &ViewOperator) -> Result<Option<LogicalPlan>> {
        let parts = match &operator.kind {
            OperatorKind::Scan { table, positions } => {
                let changes = self.changes.get(table).cloned();
                let renamed = |ViewChanges(changes)| {
                    renamed_like(changes, positions, &operator.shape, vec![sign().into()])
                };
                return changes.map(renamed).transpose();
            }
            OperatorKind::Constant(_) => Vec::new(),
            OperatorKind::Map(step, input) => {
                let delta = self.delta(input).await?;
                return delta.map(|it| step.apply_to_delta(it)).transpose();
            }
            OperatorKind::Union(inputs) => {
                let mut parts = Vec::new();
                for input in inputs {
                    parts.extend(self.delta(input).await?);
                }
                parts
            }
            OperatorKind::Join(join) => self.join_terms(join, &operator.columns()).await?,
            OperatorKind::OuterJoin(outer) => self.outer_join_terms(outer, operator).await?,
        };
        sum_of(parts, &operator.columns())
    }

    /// The delta of a join is each side's delta joined with the other side's present rows. That
    /// counts the join of the two deltas twice, so it is taken off once.
    async fn join_terms(
        &mut self,
        join: &InnerJoin,
        columns: &[Column],
    ) -> Result<Vec<LogicalPlan>> {
        let (mut terms, mut deltas) = (Vec::new(), Vec::new());
        for (side, rows) in join.sides.iter().enumerate() {
            if let Some(delta) = self.consolidated_delta(rows).await? {
                let joined =
                    self.join_with_other_side(join, (side, delta.clone()), JoinType::Inner);
                terms.push(joined.await?);
                deltas.push(delta);
            }
        }
        if let Some((left, right)) = deltas.into_iter().collect_tuple() {
            let other_sign = Column::new_unqualified("OTHER SIGN");
            let mut items = values(&join.sides[1].columns());
            items.push(nodes::named(sign().into(), &other_sign));
            let right = nodes::project(right, items)?;
            let both = nodes::join(left, right, JoinType::Inner, join.conditions.clone())?;
            let product = Expr::Column(sign()) * Expr::Column(other_sign);
            terms.push(with_sign(both, columns, -product)?);
        }
        Ok(terms)
    }

    /// The rows of a side that have no match are its rows less its matched rows.
    async fn outer_join_terms(
        &mut self,
        outer: &OuterJoin,
        operator: &ViewOperator,
    ) -> Result<Vec<LogicalPlan>> {
        let mut terms = Vec::new();
        if outer.kind != JoinType::LeftAnti {
            terms.extend(self.consolidated_delta(&outer.pairs).await?);
        }
        for (side, matched) in outer.join.sides.iter().zip(&outer.matched) {
            let mut padded = Vec::new();
            for column in operator.columns() {
                padded.push(match side.has_column(&column) {
                    true => column.into(),
                    false => nodes::named(null_of(&type_of(&column, &operator.shape)?)?, &column),
                });
            }
            let signed = [
                (self.consolidated_delta(side).await?, Expr::Column(sign())),
                (self.delta(matched).await?, -Expr::Column(sign())),
            ];
            for (delta, value) in signed {
                let items = [padded.clone(), vec![nodes::named(value, &sign())]].concat();
                terms.extend(delta.map(|it| nodes::project(it, items)).transpose()?);
            }
        }
        Ok(terms)
    }
}

fn address(operator: &ViewOperator) -> usize {
    std::ptr::from_ref(operator).addr()
}
