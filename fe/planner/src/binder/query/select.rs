//! Binds one SELECT, and builds its nodes in the order of evaluation: FROM, WHERE, GROUP BY,
//! HAVING, windows, QUALIFY, the select list, DISTINCT and ORDER BY.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr};
use freshet_syntax::NAME_CHARACTERS_MAX;
use freshet_types::{ClusterVersion, bail};
use sqlparser::ast::{
    self, Distinct, OrderByExpr, Select, SelectItem, SelectItemQualifiedWildcardKind, Value,
};

use super::SelectCalls;
use crate::binder::Binder;
use crate::binder::scope::{BoundRelation, ClauseScope, NamedColumn, QueryClause, QueryContext};
use crate::column_names::label;
use crate::conditions::reads_only;
use crate::error::{Result, unsupported};
use crate::nodes;

impl Binder<'_> {
    pub(super) fn bind_select(
        &mut self,
        select: &Select,
        order: &[OrderByExpr],
        context: QueryContext,
    ) -> Result<BoundRelation> {
        self.count_select()?;
        let distinct = match &select.distinct {
            None | Some(Distinct::All) => false,
            Some(Distinct::Distinct) => true,
            Some(Distinct::On(_)) => return unsupported("DISTINCT ON"),
        };
        let BoundRelation { mut plan, columns } = self.bind_from(&select.from, context)?;
        let scope = ClauseScope {
            level: self.calls.len(),
            windows: &select.named_window,
            ..ClauseScope::new(QueryClause::Select, &columns, context)
        };
        self.calls.push(SelectCalls::default());
        let mut items = self.bind_select_list(&select.projection, &scope)?;
        if let Some(condition) = &select.selection {
            let condition =
                self.bind_expression(condition, &scope.in_clause(QueryClause::Where))?;
            plan = self.filter(plan, condition.into_boolean())?;
        }

        let scope = ClauseScope {
            selected: &items,
            ..scope
        };
        let group_by =
            self.bind_group_by(&select.group_by, &scope.in_clause(QueryClause::GroupBy))?;
        let scope = ClauseScope {
            group_keys: &group_by.keys,
            ..scope
        };
        let mut having = match &select.having {
            Some(having) => {
                Some(self.bind_expression(having, &scope.in_clause(QueryClause::Having))?)
            }
            None => None,
        };
        let mut qualify = None;
        if let Some(condition) = &select.qualify {
            (self.environment.require_version)(ClusterVersion::V2, "QUALIFY")?;
            qualify =
                Some(self.bind_expression(condition, &scope.in_clause(QueryClause::Qualify))?);
        }
        let mut order = self.bind_order_by(order, &scope.in_clause(QueryClause::OrderBy))?;
        let mut calls = self.calls.pop().expect("they were pushed above");

        if !group_by.is_empty() || !calls.aggregates.is_empty() {
            let values = items.iter_mut().map(|item| &mut item.value);
            let later = values
                .chain(&mut having)
                .chain(&mut qualify)
                .map(|value| &mut value.expr);
            let later = later
                .chain(order.iter_mut().map(|key| &mut key.expr))
                .chain(calls.windows.iter_mut().map(|(call, _)| call));
            plan = self.apply_grouping(plan, group_by, calls.aggregates, later)?;
        }
        if having.is_some() || qualify.is_some() {
            let readers = having.iter_mut().chain(&mut qualify).map(|it| &mut it.expr);
            let readers = readers.chain(order.iter_mut().map(|key| &mut key.expr));
            plan = self.compute_random_items(plan, &mut items, readers.collect())?;
        }
        if let Some(having) = having {
            plan = self.filter(plan, having.into_boolean())?;
        }
        plan = self.apply_windows(plan, calls.windows)?;
        if let Some(qualify) = qualify {
            plan = self.filter(plan, qualify.into_boolean())?;
        }
        if distinct {
            check_order_is_selected(&order, &items)?;
        }
        self.finish_select(plan, items, distinct, order)
    }

    /// Computes each volatile select item, such as `RAND()`, into a column. A HAVING or QUALIFY
    /// that names the item then tests the same value that the result shows.
    fn compute_random_items(
        &mut self,
        plan: LogicalPlan,
        items: &mut [NamedColumn],
        mut readers: Vec<&mut Expr>,
    ) -> Result<LogicalPlan> {
        let mut computed = Vec::new();
        for item in items.iter_mut().map(|item| &mut item.value.expr) {
            if !item.is_volatile() || !reads_only(item, plan.schema()) {
                continue;
            }
            let column = self.fresh_column("random");
            let value = std::mem::replace(item, column.clone().into());
            for reader in &mut readers {
                let replaced = std::mem::take(*reader).transform_down(|part| {
                    Ok(match part == value {
                        true => Transformed::yes(item.clone()),
                        false => Transformed::no(part),
                    })
                });
                **reader = replaced?.data;
            }
            computed.push(nodes::named(value, &column));
        }
        nodes::extend(plan, computed)
    }

    /// Adds the window nodes. Calls with the same PARTITION BY and ORDER BY share a node, and so a
    /// sort.
    fn apply_windows(
        &mut self,
        mut plan: LogicalPlan,
        mut calls: Vec<(Expr, Column)>,
    ) -> Result<LogicalPlan> {
        let keys = |call: &Expr| match call {
            Expr::WindowFunction(call) => (
                call.params.partition_by.clone(),
                call.params.order_by.clone(),
            ),
            _ => unreachable!("these are window calls"),
        };
        while let Some(first) = calls.first().map(|(call, _)| keys(call)) {
            let alike = calls.extract_if(.., |(call, _)| keys(call) == first);
            let alike: Vec<_> = alike.map(|(call, it)| nodes::named(call, &it)).collect();
            plan = nodes::window(self.join_subqueries(plan, &alike)?, alike)?;
        }
        Ok(plan)
    }

    fn bind_select_list(
        &mut self,
        list: &[SelectItem],
        scope: &ClauseScope,
    ) -> Result<Vec<NamedColumn>> {
        let mut items = Vec::new();
        for item in list {
            match item {
                SelectItem::UnnamedExpr(expr) => {
                    let value = self.bind_expression(expr, scope)?;
                    items.push(NamedColumn::new(name_of(expr), value));
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    items.push(NamedColumn::new(
                        &alias.value,
                        self.bind_expression(expr, scope)?,
                    ));
                }
                SelectItem::Wildcard(_) => items.extend(expand_wildcard(&[], scope)?),
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(table),
                    _,
                ) => {
                    let parts = table.0.iter().filter_map(|part| part.as_ident());
                    let prefix: Vec<_> = parts.map(|part| part.value.as_str()).collect();
                    items.extend(expand_wildcard(&prefix, scope)?);
                }
                other => return unsupported(other),
            }
        }
        let origins = scope
            .columns
            .iter()
            .filter_map(|column| Some((column.value.expr.try_as_col()?, column.origin.as_ref()?)));
        let origins: HashMap<_, _> = origins.collect();
        for item in &mut items {
            let origin = item.value.expr.try_as_col().and_then(|it| origins.get(it));
            item.origin = origin.map(|origin| Arc::clone(origin));
        }
        Ok(items)
    }
}

fn expand_wildcard(prefix: &[&str], scope: &ClauseScope) -> Result<Vec<NamedColumn>> {
    let shown = scope
        .columns
        .iter()
        .filter(|column| !column.hidden && column.matches_qualifier(prefix));
    let items: Vec<_> = shown
        .map(|column| NamedColumn::new(&column.name, column.value.clone()))
        .collect();
    match prefix {
        _ if !items.is_empty() => Ok(items),
        [] => bail!(Invalid, "No tables used"),
        _ => bail!(UnknownTable, "Unknown table '{}'", prefix.join(".")),
    }
}

fn name_of(expr: &ast::Expr) -> String {
    let name = match expr {
        ast::Expr::Identifier(name) => return name.value.clone(),
        ast::Expr::CompoundIdentifier(path) if !path[0].value.starts_with('@') => {
            return path[path.len() - 1].value.clone();
        }
        ast::Expr::Nested(inner) if matches!(**inner, ast::Expr::Identifier(_)) => {
            return name_of(inner);
        }
        ast::Expr::Value(literal) => match &literal.value {
            Value::SingleQuotedString(text) => text.clone(),
            Value::Boolean(truth) => truth.to_string().to_uppercase(),
            other => other.to_string(),
        },
        other => other.to_string(),
    };
    name.chars().take(NAME_CHARACTERS_MAX).collect()
}

/// Checks that a SELECT DISTINCT sorts only by what it selects. Any other sort key would keep rows
/// apart that look equal in the result.
fn check_order_is_selected(order: &[SortExpr], items: &[NamedColumn]) -> Result<()> {
    let mut unselected = None;
    for key in order {
        key.expr.apply(|part| {
            Ok(match part {
                _ if items.iter().any(|item| item.value.expr == *part) => TreeNodeRecursion::Jump,
                Expr::Column(column) => {
                    unselected = Some(label(column));
                    TreeNodeRecursion::Stop
                }
                _ if part.is_volatile_node() => {
                    unselected = Some("a random value");
                    TreeNodeRecursion::Stop
                }
                _ => TreeNodeRecursion::Continue,
            })
        })?;
    }
    if let Some(name) = unselected {
        bail!(
            Grouping,
            "ORDER BY uses '{name}', which is not in the SELECT list; this is incompatible with DISTINCT"
        );
    }
    Ok(())
}
