//! Expressions: what each form of syntax means.

mod call;
mod cast;
mod chain;
mod choice;
mod compare;
mod frame;
mod literal;
mod predicate;
mod window;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, Operator};
use freshet_functions::{bit_not, is_json, negate, try_cast};
use freshet_types::{ClusterVersion, bail};
use sqlparser::ast::{self, CeilFloorKind, Ident, TrimWhereField, UnaryOperator, Value};

pub use call::AGGREGATES;
pub use choice::{coalesce, shared_type};
pub use compare::{compare, compare_rows};

use self::call::scalar;
use crate::binder::Binder;
use crate::error::{Result, unsupported};
use crate::scope::Scope;
use crate::typed::Typed;

/// Literals do not count, so a list of them can be as long as a statement.
const OPERATIONS_MAX: usize = 100_000;

impl Binder<'_> {
    pub fn expression(&mut self, mut expr: &ast::Expr, scope: &Scope) -> Result<Typed> {
        while let ast::Expr::Nested(inner) = expr {
            expr = inner;
        }
        let bound = self.nested(1, |binder| binder.form(expr, scope))?;
        check_size(&bound.expr)?;
        Ok(bound)
    }

    fn expressions<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e ast::Expr>,
        scope: &Scope,
    ) -> Result<Vec<Typed>> {
        let bound = exprs.into_iter().map(|expr| self.expression(expr, scope));
        bound.collect()
    }

    /// The members of `(a, b)` or of a subquery's row, or a single value.
    fn row(&mut self, expr: &ast::Expr, scope: &Scope) -> Result<Vec<Typed>> {
        match expr {
            ast::Expr::Tuple(members) => self.expressions(members, scope),
            ast::Expr::Subquery(query) => self.nested(1, |it| it.row_subquery(query, scope)),
            single => self.expressions([single], scope),
        }
    }

    fn form(&mut self, expr: &ast::Expr, scope: &Scope) -> Result<Typed> {
        use ast::Expr::*;
        match expr {
            Identifier(name) => self.name(std::slice::from_ref(name), scope),
            CompoundIdentifier(path) => self.name(path, scope),
            Value(literal) => literal::value(&literal.value),
            TypedString(literal) => literal::typed(&literal.data_type, &literal.value.value),
            Prefixed { prefix, value } if literal::is_text_introducer(&prefix.value) => {
                self.expression(value, scope)
            }
            UnaryOp { op, expr } => self.unary(*op, expr, scope),
            BinaryOp { .. } => self.chain(expr, scope),
            Function(function) => self.call(function, scope),
            Subquery(query) => match <[_; 1]>::try_from(self.row_subquery(query, scope)?) {
                Ok([only]) => Ok(only),
                Err(_) => crate::error::wrong_operand_count(1),
            },
            Case {
                operand,
                conditions,
                else_result,
                ..
            } => self.case(
                operand.as_deref(),
                conditions,
                else_result.as_deref(),
                scope,
            ),
            Cast {
                kind: ast::CastKind::Cast,
                expr,
                data_type,
                array: false,
                format: None,
            }
            | Convert {
                is_try: false,
                expr,
                data_type: Some(data_type),
                ..
            } => cast::cast(self.expression(expr, scope)?, data_type),
            Cast {
                kind: ast::CastKind::TryCast,
                expr,
                data_type,
                array: false,
                format: None,
            } => {
                (self.environment.require_version)(ClusterVersion::V2, "TRY_CAST")?;
                let mut value = cast::cast(self.expression(expr, scope)?, data_type)?;
                value.expr = try_cast(value.expr);
                Ok(value)
            }
            Convert {
                expr,
                charset: Some(charset),
                ..
            } => cast::to_character_set(self.expression(expr, scope)?, &charset.to_string()),
            Tuple(_) => crate::error::wrong_operand_count(1),
            _ => match self.keyword_call(expr, scope)? {
                Some(value) => Ok(value),
                None => self.predicate(expr, scope).map(Typed::boolean),
            },
        }
    }

    fn name(&mut self, path: &[Ident], scope: &Scope) -> Result<Typed> {
        let first = &path[0];
        if first.quote_style.is_some() {
            return self.column(path, scope);
        }
        if path.len() == 1 && first.value.eq_ignore_ascii_case("current_user") {
            return Ok(Typed::literal(self.environment.account.as_str()));
        }
        if !first.value.starts_with('@') {
            return self.column(path, scope);
        }
        let parts: Vec<_> = path.iter().map(|part| part.value.to_lowercase()).collect();
        let name = parts.join(".");
        let variables = &self.environment.variables;
        let value = Typed::literal(match name.strip_prefix("@@") {
            None => variables.user(&name[1..]),
            Some(name) => match name.split_once('.') {
                Some(("session" | "global" | "local", name)) => variables.system(name)?,
                _ => variables.system(name)?,
            },
        });
        // As in MySQL, a variable holds a document as text.
        Ok(match is_json(value.data_type()) {
            true => value.convert(&DataType::Utf8),
            false => value,
        })
    }

    fn column(&mut self, path: &[Ident], scope: &Scope) -> Result<Typed> {
        let (value, binding) = scope.resolve(path)?;
        let name = path.last().expect("a name has a part");
        self.catalog.note_binding(&name.value, binding);
        Ok(value)
    }

    fn unary(&mut self, op: UnaryOperator, operand: &ast::Expr, scope: &Scope) -> Result<Typed> {
        // The lowest value of an integer type has no positive twin in it.
        if let (UnaryOperator::Minus, ast::Expr::Value(literal)) = (op, operand)
            && let Value::Number(digits, _) = &literal.value
            && let Some(number) = literal::number(&format!("-{digits}"))
        {
            return Ok(Typed::literal(number));
        }
        let operand = self.expression(operand, scope)?;
        match op {
            UnaryOperator::Plus => Ok(operand),
            UnaryOperator::Minus => operand.map(negate),
            UnaryOperator::BitwiseNot => operand.map(bit_not),
            UnaryOperator::Not => Ok(Typed::boolean(!operand.truth())),
            other => unsupported(format_args!("The operator {other}")),
        }
    }

    /// The functions that have a syntax of their own.
    fn keyword_call(&mut self, expr: &ast::Expr, scope: &Scope) -> Result<Option<Typed>> {
        use ast::Expr::*;
        let plain = CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime);
        let (name, arguments): (_, Vec<&ast::Expr>) = match expr {
            Ceil { expr, field } if *field == plain => ("ceil", vec![expr]),
            Floor { expr, field } if *field == plain => ("floor", vec![expr]),
            Position { expr, r#in } => ("locate", vec![expr, r#in]),
            Substring {
                expr,
                substring_from,
                substring_for,
                ..
            } => {
                let bounds = substring_from.iter().chain(substring_for);
                let arguments = std::iter::once(expr).chain(bounds);
                ("substring", arguments.map(Box::as_ref).collect())
            }
            Trim {
                trim_where,
                trim_what,
                expr,
                trim_characters,
            } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    Some(TrimWhereField::Both) | None => "trim",
                };
                let removed = trim_what.as_deref().into_iter();
                let removed = removed.chain(trim_characters.iter().flatten());
                (name, std::iter::once(&**expr).chain(removed).collect())
            }
            Extract { field, expr, .. } => {
                let unit = Typed::literal(field.to_string().as_str());
                return scalar("extract", vec![unit, self.expression(expr, scope)?]).map(Some);
            }
            _ => return Ok(None),
        };
        scalar(name, self.expressions(arguments, scope)?).map(Some)
    }
}

/// Some forms repeat their operands, so nesting them multiplies the size.
fn check_size(expr: &Expr) -> Result<()> {
    let mut operations = 0;
    expr.apply(|part| {
        operations += usize::from(part.as_literal().is_none());
        Ok(TreeNodeRecursion::Continue)
    })?;
    if operations > OPERATIONS_MAX {
        bail!(
            LimitExceeded,
            "An expression expands to more than {OPERATIONS_MAX} operations"
        );
    }
    Ok(())
}

fn comparison_operator(op: &ast::BinaryOperator) -> Option<Operator> {
    use ast::BinaryOperator::*;
    Some(match op {
        Eq => Operator::Eq,
        NotEq => Operator::NotEq,
        Lt => Operator::Lt,
        LtEq => Operator::LtEq,
        Gt => Operator::Gt,
        GtEq => Operator::GtEq,
        Spaceship => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

fn negated_if(negated: bool, condition: Expr) -> Expr {
    if negated { !condition } else { condition }
}
