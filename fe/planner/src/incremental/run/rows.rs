//! Reads the present rows of an operator: all of them, or those that a search finds.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{Column, JoinType, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::PlanRun;
use crate::error::Result;
use crate::incremental::operator::{
    InnerJoin, JoinPath, OperatorKind, Search, SearchPath, ViewOperator,
};
use crate::incremental::relations::{renamed_like, union_by_name, values};
use crate::incremental::search::wanted_column;
use crate::nodes;

pub fn scan(provider: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    let (name, source) = (TableReference::bare("stored"), provider_as_source(provider));
    Ok(LogicalPlanBuilder::scan(name, source, None)?.build()?)
}

impl PlanRun<'_> {
    pub(super) fn rows(&self, operator: &ViewOperator) -> Result<LogicalPlan> {
        let joined = |join: &InnerJoin, kind| {
            let (left, right) = (self.rows(&join.sides[0])?, self.rows(&join.sides[1])?);
            nodes::join(left, right, kind, join.conditions.clone())
        };
        match &operator.kind {
            OperatorKind::Scan { table, positions } => {
                let stored = match self.built.get(table) {
                    Some(rows) => rows.clone(),
                    None => scan(self.tables.rows(*table)?)?,
                };
                renamed_like(stored, positions, &operator.shape, Vec::new())
            }
            OperatorKind::Constant(rows) => Ok(rows.clone()),
            OperatorKind::Map(step, input) => step.apply(self.rows(input)?),
            OperatorKind::Union(inputs) => {
                let inputs = inputs.iter().map(|input| self.rows(input));
                union_by_name(inputs.try_collect()?, &operator.columns())
            }
            OperatorKind::Join(join) => joined(join, JoinType::Inner),
            OperatorKind::OuterJoin(outer) => joined(&outer.join, outer.kind),
        }
    }

    /// Joins some rows of one side, which are in a temporary table, with the other side.
    pub(super) async fn join_with_other_side(
        &self,
        join: &InnerJoin,
        (side, rows): (usize, LogicalPlan),
        kind: JoinType,
    ) -> Result<LogicalPlan> {
        let found = self.search(&join.searches[1 - side], &rows).await?;
        nodes::join(rows, found, kind, join.conditions.clone())
    }

    /// Returns the rows of the groups whose keys are in `asking`, which is a temporary table.
    pub(super) async fn rows_of_groups(
        &self,
        search: &Search,
        keys: &[Column],
        asking: &LogicalPlan,
    ) -> Result<LogicalPlan> {
        in_groups(self.search(search, asking).await?, keys, asking, keys)
    }

    /// Returns rows among which are all those that `asking` wants.
    async fn search(&self, search: &Search, asking: &LogicalPlan) -> Result<LogicalPlan> {
        self.follow(&search.path, &wanted(asking, &search.wanted)?)
            .await
    }

    fn follow<'a>(
        &'a self,
        path: &'a SearchPath,
        wanted: &'a LogicalPlan,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        let followed = async move {
            match path {
                SearchPath::Whole(operator) => self.rows(operator),
                SearchPath::Map(step, input) => step.apply(self.follow(input, wanted).await?),
                SearchPath::Union(paths, columns) => {
                    let mut inputs = Vec::new();
                    for path in paths {
                        inputs.push(self.follow(path, wanted).await?);
                    }
                    union_by_name(inputs, columns)
                }
                SearchPath::Join(path) => self.follow_join(path, wanted).await,
            }
        };
        followed.boxed()
    }

    async fn follow_join(&self, path: &JoinPath, wanted: &LogicalPlan) -> Result<LogicalPlan> {
        let (found, conditions) = (self.follow(&path.path, wanted).await?, &path.conditions);
        let found = nodes::join(
            wanted.clone(),
            found,
            JoinType::RightSemi,
            conditions.clone(),
        )?;
        let found = (path.side, self.hold(found).await?.scan);
        self.join_with_other_side(&path.join, found, path.kind)
            .await
    }
}

fn wanted(asking: &LogicalPlan, values: &[Expr]) -> Result<LogicalPlan> {
    let items = values.iter().cloned().enumerate();
    let items = items.map(|(position, value)| nodes::named(value, &wanted_column(position)));
    nodes::project(asking.clone(), items.collect())
}

/// Keeps the rows whose `keys` equal the `asked` columns of some row of `asking`, which has rows.
pub fn in_groups(
    rows: LogicalPlan,
    keys: &[Column],
    asking: &LogicalPlan,
    asked: &[Column],
) -> Result<LogicalPlan> {
    if keys.is_empty() {
        return Ok(rows);
    }
    let wanted = wanted(asking, &values(asked))?;
    let same = nodes::same_values(&nodes::columns(&wanted), &values(keys));
    nodes::join(wanted, rows, JoinType::RightSemi, same)
}
