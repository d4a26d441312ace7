//! Undoes in the tree what `translate` did to the tokens, and checks the tree's height.

use std::ops::ControlFlow;

use freshet_common::{Error, Result, error};
use sqlparser::ast::{
    BinaryOperator, Expr, Query, SetExpr, TableFactor, Value, VisitMut, VisitorMut,
};

use super::offset_of;
use super::size::{HEIGHT_MAX, chain_too_long};
use super::translate::{DIV, IS_DISTINCT, MOD, Sources};

pub(super) fn restore(tree: &mut impl VisitMut, sources: Sources) -> Result<()> {
    match tree.visit(&mut Restorer { sources, height: 0 }) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(error) => Err(error),
    }
}

struct Restorer {
    sources: Sources,
    height: usize,
}

impl Restorer {
    fn descend(&mut self, levels: usize) -> ControlFlow<Error> {
        self.height += levels;
        if self.height > HEIGHT_MAX {
            return ControlFlow::Break(chain_too_long());
        }
        ControlFlow::Continue(())
    }
}

impl VisitorMut for Restorer {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.descend(set_height(&query.body))
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.height -= set_height(&query.body);
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Error> {
        self.descend(1)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.height -= 1;
        if let Expr::BinaryOp { left, op, right } = expr
            && let BinaryOperator::Custom(name) = op
        {
            let take =
                |side: &mut Expr| Box::new(std::mem::replace(side, Expr::value(Value::Null)));
            match name.as_str() {
                DIV => *op = BinaryOperator::MyIntegerDivide,
                MOD => *op = BinaryOperator::Modulo,
                IS_DISTINCT => *expr = Expr::IsDistinctFrom(take(left), take(right)),
                _ => *expr = Expr::IsNotDistinctFrom(take(left), take(right)),
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        match factor {
            TableFactor::Derived { lateral, .. } => *lateral = false,
            TableFactor::NestedJoin { .. } => {}
            TableFactor::Table {
                name,
                alias,
                args: None,
                with_hints,
                partitions,
                ..
            } if with_hints.is_empty()
                && partitions.is_empty()
                && let Some(first) = name.0[0].as_ident()
                && let Some(source) = self.sources.remove(&offset_of(first.span)) =>
            {
                *factor = source.into_factor_named(name.clone(), alias.take());
            }
            _ => {
                let error = error!(Syntax, "Syntax error in the table reference {factor}");
                return ControlFlow::Break(error);
            }
        }
        ControlFlow::Continue(())
    }
}

/// The height of a tree of UNION and the like, which the visitor has no hook for.
fn set_height(body: &SetExpr) -> usize {
    let mut tallest = 0;
    let mut pending = vec![(body, 0)];
    while let Some((set, depth)) = pending.pop() {
        tallest = tallest.max(depth);
        if let SetExpr::SetOperation { left, right, .. } = set {
            pending.extend([(left.as_ref(), depth + 1), (right.as_ref(), depth + 1)]);
        }
    }
    tallest
}
