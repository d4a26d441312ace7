//! Groups rows by JSON values, for GROUP BY and DISTINCT.
//!
//! Equal documents can differ in their text, as `20` and `20.0` do. So the rows are grouped by each
//! document's sort key, and each group shows one of its documents.

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::{Case, Expr, ExprSchemable, LogicalPlan};
use freshet_functions::{JSON_TYPE, is_json};

use crate::binder::Binder;
use crate::error::Result;
use crate::nodes;
use crate::typed::TypedExpr;

/// The JSON columns among the keys of a grouping.
pub struct JsonGroupKeys(Vec<JsonGroupKey>);

struct JsonGroupKey {
    column: Column,
    key: Column,
    /// The result of the aggregate that picks the document to show for the group.
    shown: Column,
}

impl Binder<'_> {
    /// Removes duplicate rows, comparing JSON by value.
    pub(super) fn distinct(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let (columns, names) = (nodes::columns(&plan), plan.schema().columns());
        let (plan, documents) = self.add_json_keys(plan, names.into_iter())?;
        if documents.0.is_empty() {
            return Ok(nodes::distinct(plan));
        }
        let keys = columns.iter().map(|it| documents.replace(it.clone()));
        let keys = keys.collect::<Result<_>>()?;
        let groups = nodes::aggregate(plan, keys, documents.calls().collect())?;
        nodes::project(
            nodes::extend(groups, documents.values().collect())?,
            columns,
        )
    }

    /// Adds a column with the sort key of each JSON column among `keys`.
    pub(super) fn add_json_keys(
        &mut self,
        plan: LogicalPlan,
        keys: impl Iterator<Item = Column>,
    ) -> Result<(LogicalPlan, JsonGroupKeys)> {
        let (mut documents, mut added) = (Vec::new(), Vec::new());
        for column in keys {
            let value = Expr::Column(column.clone());
            if is_json(&value.get_type(plan.schema())?) {
                let (key, shown) = (self.fresh_column("key"), self.fresh_column("document"));
                added.push(nodes::named(
                    TypedExpr::new(value, JSON_TYPE).into_key(),
                    &key,
                ));
                documents.push(JsonGroupKey { column, key, shown });
            }
        }
        Ok((nodes::extend(plan, added)?, JsonGroupKeys(documents)))
    }
}

impl JsonGroupKeys {
    /// Returns the column to group by in place of `column`: its sort key if it is JSON, or else
    /// itself.
    pub fn key_of<'a>(&'a self, column: &'a Column) -> &'a Column {
        let document = self.0.iter().find(|it| it.column == *column);
        document.map_or(column, |it| &it.key)
    }

    pub fn replace(&self, item: Expr) -> Result<Expr> {
        let replaced = item.transform_up(|part| {
            Ok(match &part {
                Expr::Column(column) => Transformed::yes(self.key_of(column).clone().into()),
                _ => Transformed::no(part),
            })
        });
        Ok(replaced?.data)
    }

    pub fn calls(&self) -> impl Iterator<Item = Expr> {
        (self.0.iter()).map(|it| nodes::named(min(it.column.clone().into()), &it.shown))
    }

    /// Rebuilds the JSON columns from the grouped rows. A column is NULL where ROLLUP leaves its
    /// key out.
    pub fn values(&self) -> impl Iterator<Item = Expr> {
        self.0.iter().map(|it| {
            let has_key = Expr::Column(it.key.clone()).is_not_null();
            let branch = (Box::new(has_key), Box::new(it.shown.clone().into()));
            nodes::named(Expr::Case(Case::new(None, vec![branch], None)), &it.column)
        })
    }
}
