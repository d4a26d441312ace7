//! One SELECT, from its tables to its list.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, SortExpr};
use freshet_common::bail;
use freshet_syntax::NAME_CHARACTERS_MAX;
use sqlparser::ast::{
    self, Distinct, OrderByExpr, Select, SelectItem, SelectItemQualifiedWildcardKind, Value,
};

use crate::binder::{Binder, label};
use crate::error::{Result, unsupported};
use crate::nodes;
use crate::scope::{Clause, Named, Rows, Scope, Surroundings};

impl Binder<'_> {
    pub(super) fn select(
        &mut self,
        select: &Select,
        order: &[OrderByExpr],
        around: Surroundings,
    ) -> Result<Rows> {
        self.count_query()?;
        let distinct = match &select.distinct {
            None | Some(Distinct::All) => false,
            Some(Distinct::Distinct) => true,
            Some(Distinct::On(_)) => return unsupported("DISTINCT ON"),
        };
        let outer_calls = std::mem::take(&mut self.calls);
        let Rows { mut plan, columns } = self.from(&select.from, around)?;
        let scope = Scope {
            windows: &select.named_window,
            ..Scope::new(Clause::Select, &columns, around)
        };
        let mut items = self.select_list(&select.projection, &scope)?;
        if let Some(condition) = &select.selection {
            let condition = self.expression(condition, &scope.within(Clause::Where))?;
            plan = self.filter(plan, condition.truth())?;
        }

        let scope = Scope {
            selected: &items,
            ..scope
        };
        let group_by = self.group_by(&select.group_by, &scope.within(Clause::GroupBy))?;
        let scope = Scope {
            group_keys: &group_by.keys,
            ..scope
        };
        let mut having = match &select.having {
            Some(having) => Some(self.expression(having, &scope.within(Clause::Having))?),
            None => None,
        };
        let mut order = self.order_by(order, &scope.within(Clause::OrderBy))?;
        let mut calls = std::mem::replace(&mut self.calls, outer_calls);

        if !group_by.is_empty() || !calls.aggregates.is_empty() {
            let values = items.iter_mut().map(|item| &mut item.value);
            let later = values.chain(&mut having).map(|value| &mut value.expr);
            let later = later
                .chain(order.iter_mut().map(|key| &mut key.expr))
                .chain(calls.windows.iter_mut().map(|(call, _)| call));
            plan = self.group(plan, group_by, calls.aggregates, later)?;
        }
        if let Some(having) = having {
            plan = self.filter(plan, having.truth())?;
        }
        for (call, column) in calls.windows {
            plan = self.join_subqueries(plan, [&call])?;
            plan = nodes::window(plan, nodes::named(call, &column))?;
        }
        if distinct {
            check_order_is_selected(&order, &items)?;
        }
        self.output(plan, items, distinct, order)
    }

    fn select_list(&mut self, list: &[SelectItem], scope: &Scope) -> Result<Vec<Named>> {
        let mut items = Vec::new();
        for item in list {
            match item {
                SelectItem::UnnamedExpr(expr) => {
                    let value = self.expression(expr, scope)?;
                    items.push(Named::new(name_of(expr), value));
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    items.push(Named::new(&alias.value, self.expression(expr, scope)?));
                }
                SelectItem::Wildcard(_) => items.extend(expand(&[], scope)?),
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(table),
                    _,
                ) => {
                    let parts = table.0.iter().filter_map(|part| part.as_ident());
                    let prefix: Vec<_> = parts.map(|part| part.value.as_str()).collect();
                    items.extend(expand(&prefix, scope)?);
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

fn expand(prefix: &[&str], scope: &Scope) -> Result<Vec<Named>> {
    let shown = scope
        .columns
        .iter()
        .filter(|column| !column.hidden && column.is_under(prefix));
    let items: Vec<_> = shown
        .map(|column| Named::new(&column.name, column.value.clone()))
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

/// Sorting by anything else would make rows distinct that the list shows as equal.
fn check_order_is_selected(order: &[SortExpr], items: &[Named]) -> Result<()> {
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
