//! Derives the deferred error of an expression, which is the message of the first lossy conversion
//! that its value depends on.

use std::collections::HashMap;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{Case, Expr, Operator};
use freshet_functions::deferred;

use crate::conditions::balanced;
use crate::error::Result;
use crate::opaque::{derive_from_opaque, is_large, is_opaque};

/// The deferred error of each column that can have one.
pub type ColumnErrors = HashMap<Column, Expr>;

/// Derives the errors of expressions over one set of columns. A result of `None` means that no row
/// can have an error.
#[derive(Clone, Copy)]
pub struct ErrorDeriver<'a> {
    schema: &'a DFSchema,
    columns: &'a ColumnErrors,
}

/// A filter's or a join's condition, with its deferred error.
#[derive(Clone)]
pub struct CheckedCondition {
    pub expr: Expr,
    pub error: Option<Expr>,
}

/// What the reader of a boolean needs to know about it. A filter asks only whether it is true, so
/// there a NULL rules a row out just as FALSE does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BooleanUse {
    Value,
    IsTrue,
    IsFalse,
}

impl CheckedCondition {
    /// Returns a condition that is true unless the row is ruled out without any lossy conversion.
    pub fn may_pass(&self) -> Expr {
        match &self.error {
            Some(error) => self.expr.clone().or(error.clone().is_not_null()),
            None => self.expr.clone(),
        }
    }
}

impl<'a> ErrorDeriver<'a> {
    pub fn new(schema: &'a DFSchema, columns: &'a ColumnErrors) -> Self {
        Self { schema, columns }
    }

    pub fn of(self, value: &Expr) -> Result<Option<Expr>> {
        self.for_use(value, BooleanUse::Value)
    }

    pub fn of_all<'e>(self, values: impl IntoIterator<Item = &'e Expr>) -> Result<Option<Expr>> {
        let errors = values.into_iter().map(|value| self.of(value));
        let errors = errors.collect::<Result<Vec<_>>>()?;
        Ok(deferred::first(errors.into_iter().flatten()))
    }

    pub fn condition(self, expr: Expr) -> Result<CheckedCondition> {
        let error = self.for_use(&expr, BooleanUse::IsTrue)?;
        Ok(CheckedCondition { expr, error })
    }

    #[recursive::recursive]
    fn for_use(self, expr: &Expr, usage: BooleanUse) -> Result<Option<Expr>> {
        use BooleanUse::*;
        match expr {
            Expr::Column(column) => Ok(self.columns.get(column).cloned()),
            Expr::IsTrue(operand) | Expr::IsNotTrue(operand) => self.for_use(operand, IsTrue),
            Expr::IsFalse(operand) | Expr::IsNotFalse(operand) => self.for_use(operand, IsFalse),
            Expr::Not(operand) => match usage {
                Value => self.for_use(operand, Value),
                IsTrue => self.for_use(operand, IsFalse),
                IsFalse => self.for_use(operand, IsTrue),
            },
            Expr::BinaryExpr(sides) if matches!(sides.op, Operator::And | Operator::Or) => {
                self.connective(split_binary(expr, sides.op), sides.op, usage)
            }
            Expr::Case(case) if case.expr.is_none() => self.case(case, usage),
            Expr::ScalarFunction(call) if call.name() == "coalesce" => self.coalesce(&call.args),
            Expr::ScalarFunction(call) if is_opaque(&call.func) => self.opaque(call),
            Expr::ScalarFunction(call) => {
                let within = self.of_all(&call.args)?;
                let own = deferred::of_call(call, self.schema)?;
                Ok(deferred::first(within.into_iter().chain(own)))
            }
            _ => {
                let mut operands = Vec::new();
                expr.apply_children(|operand| {
                    operands.push(operand);
                    Ok(TreeNodeRecursion::Continue)
                })?;
                self.of_all(operands)
            }
        }
    }

    /// Derives the error of an AND or an OR. If an operand without an error decides the result by
    /// itself, the errors of the other operands do not count.
    fn connective(
        self,
        operands: Vec<&Expr>,
        operator: Operator,
        usage: BooleanUse,
    ) -> Result<Option<Expr>> {
        let decides = match (operator, usage) {
            (Operator::And, BooleanUse::IsTrue) => Expr::is_not_true,
            (Operator::And, _) => Expr::is_false,
            (_, BooleanUse::IsFalse) => Expr::is_not_false,
            _ => Expr::is_true,
        };
        // Operands with the same error are grouped, since a long list often compares one value many
        // times.
        let (mut groups, mut places) = (Vec::new(), HashMap::new());
        for operand in operands {
            let error = self.for_use(operand, usage)?;
            let place = *places.entry(error.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push((Vec::new(), error));
            }
            groups[place].0.push(operand);
        }
        if let [(_, only)] = &mut groups[..] {
            return Ok(only.take());
        }
        let groups = groups.into_iter().map(|(operands, error)| {
            let each = operands.into_iter().cloned().map(decides).collect();
            let any = balanced(each, Expr::or).expect("a group has members");
            (any, error)
        });
        Ok(Some(deferred::unless_decided(groups)))
    }

    fn case(self, case: &Case, usage: BooleanUse) -> Result<Option<Expr>> {
        let mut branches = Vec::new();
        for (condition, result) in &case.when_then_expr {
            let condition = self.condition(Expr::clone(condition))?;
            branches.push((condition, self.for_use(result, usage)?));
        }
        let otherwise = case.else_expr.as_ref();
        let otherwise = otherwise.map(|result| self.for_use(result, usage));
        choice(branches, otherwise.transpose()?.flatten())
    }

    fn coalesce(self, values: &[Expr]) -> Result<Option<Expr>> {
        let mut branches = Vec::new();
        for value in values {
            branches.push((self.condition(value.clone().is_not_null())?, None));
        }
        let last = branches.pop().and_then(|(condition, _)| condition.error);
        choice(branches, last)
    }

    fn opaque(self, call: &ScalarFunction) -> Result<Option<Expr>> {
        let errors = call.args.iter().map(|argument| self.of(argument));
        derive_from_opaque(
            call,
            errors.collect::<Result<_>>()?,
            |body, schema, columns| ErrorDeriver::new(schema, columns).of(body),
        )
    }
}

/// Derives the error of a CASE from each condition and the error of its result. The error is a CASE
/// itself, so it evaluates no branch for a row that the value would not.
fn choice(
    branches: Vec<(CheckedCondition, Option<Expr>)>,
    mut otherwise: Option<Expr>,
) -> Result<Option<Expr>> {
    let close = |mut reversed: Vec<_>, otherwise: Option<Expr>| {
        reversed.reverse();
        match reversed.is_empty() {
            true => otherwise,
            false => Some(Expr::Case(Case::new(
                None,
                reversed,
                otherwise.map(Box::new),
            ))),
        }
    };
    let mut later = Vec::new();
    for (condition, result) in branches.into_iter().rev() {
        if result.is_some() || otherwise.is_some() || !later.is_empty() {
            let result = result.unwrap_or_else(deferred::none);
            later.push((Box::new(condition.expr), Box::new(result)));
        }
        let Some(error) = condition.error else {
            continue;
        };
        // Giving the error a branch of its own keeps the CASE flat, but copies the error.
        if later.is_empty() || is_large(&error)? {
            let rest = close(std::mem::take(&mut later), otherwise);
            otherwise = deferred::first([error].into_iter().chain(rest));
        } else {
            later.push((Box::new(error.clone().is_not_null()), Box::new(error)));
        }
    }
    Ok(close(later, otherwise))
}

pub fn when(condition: Expr, then: Expr, otherwise: Expr) -> Expr {
    let branch = (Box::new(condition), Box::new(then));
    Expr::Case(Case::new(None, vec![branch], Some(Box::new(otherwise))))
}

/// Returns `error` for the rows that meet all the conditions, and no error for the others.
pub fn only_where(conditions: Vec<Expr>, error: Expr) -> Expr {
    match balanced(conditions, Expr::and) {
        Some(all) => when(all, error, deferred::none()),
        None => error,
    }
}
