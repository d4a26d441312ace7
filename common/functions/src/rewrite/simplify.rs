//! Simplifies an expression so that it is ready to run, and so that scans can prune by it.
//!
//! This replaces DataFusion's simplifier, which merges IN lists without regard to NULL, and turns a
//! CASE into ANDs and ORs that evaluate branches that are not taken. Each rule here keeps the value
//! of every row, NULL included, and evaluates nothing that the original would not.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef, Result, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, binary_expr, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};

use crate::FixResultTypes;

/// Simplifies `expr`, whose types must have been coerced. `schema` has the columns that it reads.
pub fn simplify(expr: Expr, schema: &DFSchemaRef, options: &Arc<ConfigOptions>) -> Result<Expr> {
    Simplifier::new(schema, options).all(expr)
}

/// Compiles an expression that is not part of a plan, through the same steps as a plan's
/// expressions.
pub fn compile(
    expr: Expr,
    schema: &DFSchemaRef,
    options: &Arc<ConfigOptions>,
) -> Result<Arc<dyn PhysicalExpr>> {
    to_physical(&prepare(expr, schema, options)?, schema, options)
}

/// Does the steps of [`compile`] that give a simplified expression.
pub fn prepare(expr: Expr, schema: &DFSchemaRef, options: &Arc<ConfigOptions>) -> Result<Expr> {
    let simplifier = Simplifier::new(schema, options);
    let typed = expr.transform_up(|part| FixResultTypes.rewrite(part, schema, options))?;
    simplifier.all(ExprSimplifier::new(simplifier.context.clone()).coerce(typed.data, schema)?)
}

/// Compiles an expression that has been simplified.
pub fn to_physical(
    expr: &Expr,
    schema: &DFSchema,
    options: &Arc<ConfigOptions>,
) -> Result<Arc<dyn PhysicalExpr>> {
    let mut properties = ExecutionProps::new();
    properties.mark_start_execution(options.clone());
    create_physical_expr(expr, schema, &properties, &Default::default())
}

struct Simplifier<'a> {
    schema: &'a DFSchema,
    options: &'a Arc<ConfigOptions>,
    context: SimplifyContext,
}

impl<'a> Simplifier<'a> {
    fn new(schema: &'a DFSchemaRef, options: &'a Arc<ConfigOptions>) -> Self {
        let context = SimplifyContext::builder()
            .with_schema(schema.clone())
            .with_config_options(options.clone());
        Self {
            schema,
            options,
            context: context.build(),
        }
    }

    fn all(&self, expr: Expr) -> Result<Expr> {
        let simplified = expr.transform_up(|part| self.node(part).map(Transformed::yes))?;
        Ok(simplified.data)
    }

    /// Simplifies one node whose children have already been simplified.
    fn node(&self, mut expr: Expr) -> Result<Expr> {
        if let Expr::InList(list) = &mut expr {
            add_other_zero(&mut list.list)?;
        }
        if let Some(value) = self.constant(&expr)? {
            return Ok(lit(value));
        }
        Ok(match expr {
            Expr::ScalarFunction(mut call) => match call.func.simplify(call.args, &self.context)? {
                ExprSimplifyResult::Simplified(simpler) => self.all(simpler)?,
                ExprSimplifyResult::Original(arguments) => {
                    call.args = arguments;
                    Expr::ScalarFunction(call)
                }
            },
            Expr::Not(operand) => negation(*operand),
            Expr::IsNull(operand) if self.is_never_null(&operand)? => lit(false),
            Expr::IsNotNull(operand) if self.is_never_null(&operand)? => lit(true),
            Expr::BinaryExpr(sides) if matches!(sides.op, Operator::And | Operator::Or) => {
                connective(sides)
            }
            Expr::BinaryExpr(sides) if sides.op.negate().is_some() => self.comparison(sides)?,
            Expr::InList(list) => self.in_list(list)?,
            Expr::Case(case) if case.expr.is_none() => self.case(case)?,
            Expr::Like(like)
                if let Some(ScalarValue::Utf8(Some(pattern))) = like.pattern.as_literal()
                    && !(like.negated || like.case_insensitive)
                    && !pattern.contains(['%', '_', '\\']) =>
            {
                binary_expr(*like.expr, Operator::Eq, *like.pattern)
            }
            other => other,
        })
    }

    /// Folds an operation on literals. If it fails, it is left to fail at run time, since it may
    /// never be evaluated.
    fn constant(&self, expr: &Expr) -> Result<Option<ScalarValue>> {
        use Expr::*;
        let is_operation = !matches!(
            expr,
            Literal(..)
                | Column(_)
                | Alias(_)
                | GroupingSet(_)
                | AggregateFunction(_)
                | WindowFunction(_)
        );
        if !is_operation || expr.is_volatile_node() {
            return Ok(None);
        }
        let walk = expr.apply_children(|child| {
            Ok(match child {
                Literal(..) => TreeNodeRecursion::Continue,
                _ => TreeNodeRecursion::Stop,
            })
        })?;
        if walk == TreeNodeRecursion::Stop {
            return Ok(None);
        }
        let one_row = RecordBatchOptions::new().with_row_count(Some(1));
        let row = RecordBatch::try_new_with_options(Schema::empty().into(), Vec::new(), &one_row)?;
        let value = to_physical(expr, self.schema, self.options).and_then(|it| it.evaluate(&row));
        let value = value.and_then(|it| ScalarValue::try_from_array(&it.into_array(1)?, 0));
        Ok(value.ok())
    }

    fn is_never_null(&self, value: &Expr) -> Result<bool> {
        Ok(matches!(value, Expr::Column(_)) && !value.nullable(self.schema)?)
    }

    /// Puts a constant on the right, in the type of the column on the left if it fits.
    fn comparison(&self, sides: BinaryExpr) -> Result<Expr> {
        let (left, op, right) = match (sides.left.as_literal(), sides.op.swap()) {
            (Some(_), Some(swapped)) => (*sides.right, swapped, *sides.left),
            _ => (*sides.left, sides.op, *sides.right),
        };
        if op.returns_null_on_null() && right.as_literal().is_some_and(ScalarValue::is_null) {
            return Ok(lit(ScalarValue::Boolean(None)));
        }
        Ok(match self.narrowed(&left, std::slice::from_ref(&right))? {
            Some((left, mut right)) => binary_expr(left, op, right.remove(0)),
            None => binary_expr(left, op, right),
        })
    }

    fn in_list(&self, list: InList) -> Result<Expr> {
        Ok(match self.narrowed(&list.expr, &list.list)? {
            Some((value, members)) => value.in_list(members, list.negated),
            None => Expr::InList(list),
        })
    }

    /// If `value` is a cast of an exact number, and every constant fits the type before the cast,
    /// returns the number without the cast and the constants in that type.
    fn narrowed(&self, value: &Expr, constants: &[Expr]) -> Result<Option<(Expr, Vec<Expr>)>> {
        let is_exact = |data_type: &DataType| data_type.is_integer() || data_type.is_decimal();
        let Expr::Cast(cast) = value else {
            return Ok(None);
        };
        let (narrow, wide) = (cast.expr.get_type(self.schema)?, cast.field.data_type());
        let narrow_one = |constant: &Expr| {
            let constant = constant.as_literal().filter(|_| is_exact(wide))?;
            let narrowed = constant
                .cast_to(&narrow)
                .ok()
                .filter(|_| is_exact(&narrow))?;
            (narrowed.cast_to(wide).ok()? == *constant).then(|| lit(narrowed))
        };
        let constants: Option<Vec<_>> = constants.iter().map(narrow_one).collect();
        Ok(constants.map(|constants| (Expr::clone(&cast.expr), constants)))
    }

    /// Drops the branches that are never taken.
    fn case(&self, mut case: Case) -> Result<Expr> {
        let branches = &mut case.when_then_expr;
        let is_true = |condition: &Expr| truth(condition) == Some(true);
        let is_never = |condition: &Expr| condition.as_literal().is_some() && !is_true(condition);
        if let Some(last) = branches.iter().position(|(it, _)| is_true(it)) {
            case.else_expr = branches.drain(last..).next().map(|(_, result)| result);
        }
        let dropped = branches.extract_if(.., |(it, _)| is_never(it)).last();
        Ok(match (branches.is_empty(), case.else_expr, dropped) {
            (true, Some(otherwise), _) => *otherwise,
            (true, None, Some((_, result))) => {
                lit(ScalarValue::try_from(result.get_type(self.schema)?)?)
            }
            (_, otherwise, _) => Expr::Case(Case::new(None, case.when_then_expr, otherwise)),
        })
    }
}

/// Adds the zero of the other sign to an IN list that has a float zero. DataFusion looks floats up
/// by their bits, in which zero and negative zero differ.
fn add_other_zero(members: &mut Vec<Expr>) -> Result<()> {
    use ScalarValue::{Float32, Float64};
    let mut constants = members.iter().filter_map(Expr::as_literal);
    if let Some(zero) = constants.find(|it| matches!(it, Float32(Some(0.0)) | Float64(Some(0.0)))) {
        members.push(lit(zero.arithmetic_negate()?));
    }
    Ok(())
}

fn truth(condition: &Expr) -> Option<bool> {
    match condition.as_literal()? {
        ScalarValue::Boolean(truth) => *truth,
        _ => None,
    }
}

fn connective(sides: BinaryExpr) -> Expr {
    let deciding = sides.op == Operator::Or;
    match (truth(&sides.left), truth(&sides.right)) {
        (Some(known), _) | (_, Some(known)) if known == deciding => lit(deciding),
        (Some(_), _) => *sides.right,
        (_, Some(_)) => *sides.left,
        _ => Expr::BinaryExpr(sides),
    }
}

/// Builds `NOT condition`, with the NOT moved inwards.
fn negation(condition: Expr) -> Expr {
    match condition {
        Expr::Not(operand) => *operand,
        Expr::IsNull(operand) => Expr::IsNotNull(operand),
        Expr::IsNotNull(operand) => Expr::IsNull(operand),
        Expr::InList(list) => list.expr.in_list(list.list, !list.negated),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (op, op.negate()) {
            (Operator::And, _) => negation(*left).or(negation(*right)),
            (Operator::Or, _) => negation(*left).and(negation(*right)),
            (_, Some(opposite)) => binary_expr(*left, opposite, *right),
            _ => !binary_expr(*left, op, *right),
        },
        Expr::Literal(ScalarValue::Boolean(truth), _) => {
            lit(ScalarValue::from(truth.map(|it| !it)))
        }
        other => Expr::Not(Box::new(other)),
    }
}
