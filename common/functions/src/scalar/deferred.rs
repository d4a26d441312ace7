//! Errors as values, so that a write can detect a lossy conversion in one part of its plan and fail
//! on it in another. The planner builds these expressions.
//!
//! A *deferred error* is a text expression. It gives the error message for a row on which a
//! function makes a lossy conversion, and NULL for other rows. Computing one never fails, so the
//! optimizer may fold, share and move it. Only [`raise`] turns it into a failure.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StringArray, new_null_array};
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result as PlanResult, ScalarValue};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use freshet_types::value::to_text;
use freshet_types::{Error, ErrorKind, Result, error};
use itertools::Itertools;

use crate::call;
use crate::function::check::{ArgumentCheck, CheckRule, DIVISION_BY_ZERO};
use crate::function::{BatchCall, PlannedCall, SqlFunction};
use crate::value::conversion::to_booleans;
use crate::value::{position, text_at};

/// `conversion_error('rule', arguments...)`
const CONVERSION: &str = "conversion_error";
const FIRST: &str = "first_error";
/// `error_unless_decided(decides, error, decides, error, ...)`
const UNLESS_DECIDED: &str = "error_unless_decided";
const PIN: &str = "pin_error";
/// `raise_error(value, error, columns that it ignores...)`
const RAISE: &str = "raise_error";

/// Returns the deferred errors of the call itself, not those of the calls within its arguments.
pub fn of_call(scalar: &ScalarFunction, schema: &DFSchema) -> PlanResult<Vec<Expr>> {
    let Some(function) = scalar.func.inner().downcast_ref::<SqlFunction>() else {
        return Ok(Vec::new());
    };
    let fields = scalar.args.iter().map(|it| Ok(it.to_field(schema)?.1));
    let fields = fields.collect::<PlanResult<Vec<_>>>()?;
    let literals = scalar.args.iter().map(Expr::as_literal).collect_vec();
    let error = |check: ArgumentCheck| {
        let settings = [lit(check.rule.name())];
        let values = check.arguments.iter().map(|at| scalar.args[*at].clone());
        call(CONVERSION, settings.into_iter().chain(values).collect())
    };
    let checks = function.checks(&fields, &literals);
    Ok(checks.into_iter().map(error).collect())
}

/// Returns the deferred error that no row has.
pub fn none() -> Expr {
    lit(ScalarValue::Utf8(None))
}

/// Combines errors into one that gives each row's first. Returns `None` if `errors` is empty.
pub fn first(errors: impl IntoIterator<Item = Expr>) -> Option<Expr> {
    let mut errors = errors.into_iter().flat_map(parts).unique().collect_vec();
    match errors.len() {
        0 | 1 => errors.pop(),
        _ => Some(call(FIRST, errors)),
    }
}

/// Splits an error that [`first`] combined back into its parts.
pub fn parts(error: Expr) -> Vec<Expr> {
    match error {
        Expr::ScalarFunction(first) if first.name() == FIRST => first.args,
        single => vec![single],
    }
}

/// Builds the error of an AND or an OR. Each operand is given as a condition, which is true where
/// the operand decides the result, and the operand's own error. A row has no error if an operand
/// without an error decides it.
pub fn unless_decided(operands: impl IntoIterator<Item = (Expr, Option<Expr>)>) -> Expr {
    let pairs = operands.into_iter();
    let pairs = pairs.flat_map(|(decides, error)| [decides, error.unwrap_or_else(none)]);
    call(UNLESS_DECIDED, pairs.collect())
}

/// Wraps an error in a volatile call, so that the optimizer does not push a filter on its column
/// below the projection that computes it.
pub fn pin(error: Expr) -> Expr {
    call(PIN, vec![error])
}

/// Builds an expression that gives `value`, or fails if a row has an error. It also takes `anchors`
/// as arguments, so the optimizer cannot move it to where one of them is not available.
pub fn raise(value: Expr, error: Expr, anchors: Vec<Expr>) -> Expr {
    call(RAISE, [vec![value, error], anchors].concat())
}

pub(crate) fn functions() -> Vec<SqlFunction> {
    let text = |_: &PlannedCall| Ok(DataType::Utf8);
    let same = |call: &PlannedCall| Ok(call.data_type(0).clone());
    vec![
        SqlFunction::new(CONVERSION, 2..=usize::MAX, text, find),
        SqlFunction::new(FIRST, 1..=usize::MAX, text, |call| {
            first_of(call.arguments.iter(), call.rows, |_| true)
        }),
        SqlFunction::new(UNLESS_DECIDED, 2..=usize::MAX, text, undecided),
        SqlFunction::new(PIN, 1..=1, same, |call| Ok(call.arguments[0].clone())).volatile(),
        SqlFunction::new(RAISE, 2..=usize::MAX, same, fail_on_error),
    ]
}

fn find(call: &BatchCall) -> Result<ArrayRef> {
    let name = to_text(&call.arguments[0])?;
    let rule = name.iter().next().flatten().and_then(CheckRule::named);
    let rule = rule.ok_or_else(|| error!(Invalid, "Unknown rule of conversion"))?;
    let values = &call.arguments[1..];
    let check = ArgumentCheck::new(rule, 0..values.len());
    let mut lengths = values.iter().map(|values| values.len());
    let rows = lengths.find(|length| *length != 1).unwrap_or(1);
    let mut messages = Vec::new();
    check.run(values, &mut |row, describe| {
        messages.resize(rows, None);
        messages[row].get_or_insert_with(|| describe().message);
    })?;
    Ok(match messages.is_empty() {
        true => no_errors(),
        false => Arc::new(StringArray::from(messages)),
    })
}

fn undecided(call: &BatchCall) -> Result<ArrayRef> {
    let errors = call.arguments.iter().skip(1).step_by(2);
    if !errors.clone().any(has_errors) {
        return Ok(no_errors());
    }
    let mut is_open = vec![true; call.rows];
    for (decides, errors) in call.arguments.iter().tuples() {
        let (decides, errors) = (to_booleans(decides)?, to_text(errors)?);
        for (row, is_open) in is_open.iter_mut().enumerate() {
            let decides = position(&decides, row).is_some_and(|at| decides.value(at));
            *is_open &= !decides || text_at(&errors, row).is_some();
        }
    }
    first_of(errors, call.rows, |row| is_open[row])
}

fn first_of<'a>(
    errors: impl Iterator<Item = &'a ArrayRef>,
    rows: usize,
    counts: impl Fn(usize) -> bool,
) -> Result<ArrayRef> {
    let errors = errors.filter(|errors| has_errors(errors));
    let errors: Vec<_> = errors.map(to_text).try_collect()?;
    if errors.is_empty() {
        return Ok(no_errors());
    }
    let first = |row| errors.iter().find_map(|errors| text_at(errors, row));
    let messages = (0..rows).map(|row| first(row).filter(|_| counts(row)));
    Ok(Arc::new(messages.collect::<StringArray>()))
}

fn fail_on_error(call: &BatchCall) -> Result<ArrayRef> {
    let errors = &call.arguments[1];
    if call.rows == 0 || !has_errors(errors) {
        return Ok(call.arguments[0].clone());
    }
    let errors = to_text(errors)?;
    Err(match errors.iter().flatten().next().unwrap_or_default() {
        message @ DIVISION_BY_ZERO => Error::new(ErrorKind::DivisionByZero, message),
        message => Error::new(ErrorKind::Truncated, message),
    })
}

fn has_errors(errors: &ArrayRef) -> bool {
    errors.logical_null_count() < errors.len()
}

/// Returns a single NULL, which stands for every row.
fn no_errors() -> ArrayRef {
    new_null_array(&DataType::Utf8, 1)
}
