//! Small pieces of plans that maintenance plans are put together from. They find columns by name.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Case, Expr, ExprSchemable, LogicalPlan, Union, cast, lit};

use crate::error::Result;
use crate::nodes;

pub type ColumnSet = BTreeSet<Column>;

/// The column of a delta that holds +1 or -1. Stored names are in lower case, and the binder's have
/// a number, so no other column has this name.
pub fn sign() -> Column {
    Column::new_unqualified("SIGN")
}

pub fn is_added() -> Expr {
    Expr::Column(sign()).gt(lit(0_i64))
}

pub fn is_removed() -> Expr {
    Expr::Column(sign()).lt(lit(0_i64))
}

pub fn values(columns: &[Column]) -> Vec<Expr> {
    columns.iter().cloned().map(Expr::Column).collect()
}

pub fn columns_read<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> ColumnSet {
    let columns = exprs.into_iter().flat_map(Expr::column_refs);
    columns.cloned().collect()
}

pub fn type_of(column: &Column, plan: &LogicalPlan) -> Result<DataType> {
    Ok(Expr::Column(column.clone()).get_type(plan.schema())?)
}

pub fn null_of(data_type: &DataType) -> Result<Expr> {
    Ok(lit(ScalarValue::try_from(data_type)?))
}

/// Gives a value another type that holds it exactly, as when it is stored or read back.
pub fn retyped(value: Expr, from: &DataType, to: &DataType) -> Result<Expr> {
    Ok(match (from, to) {
        _ if from == to => value,
        (DataType::Null, _) | (_, DataType::Null) => null_of(to)?,
        _ => cast(value, to.clone()),
    })
}

pub fn if_else(condition: Expr, value: Expr, otherwise: Option<Expr>) -> Expr {
    let branch = (Box::new(condition), Box::new(value));
    Expr::Case(Case::new(None, vec![branch], otherwise.map(Box::new)))
}

/// Makes a delta of these columns, with `value` as each row's sign.
pub fn with_sign(plan: LogicalPlan, columns: &[Column], value: Expr) -> Result<LogicalPlan> {
    let signed = [values(columns), vec![nodes::named(value, &sign())]];
    nodes::project(plan, signed.concat())
}

/// Gives a plan the names and types of `like`'s columns, from its own at `positions`. The `kept`
/// values follow.
pub fn renamed_like(
    plan: LogicalPlan,
    positions: &[usize],
    like: &LogicalPlan,
    kept: Vec<Expr>,
) -> Result<LogicalPlan> {
    let mut items = Vec::new();
    for (position, wanted) in positions.iter().zip(like.schema().fields()) {
        let (table, field) = plan.schema().qualified_field(*position);
        let value = Expr::Column(Column::from((table, field)));
        items.push(retyped(value, field.data_type(), wanted.data_type())?.alias(wanted.name()));
    }
    nodes::project(plan, [items, kept].concat())
}

/// Returns the rows of all the plans, which must each have these columns. There must be a plan.
pub fn union_by_name(plans: Vec<LogicalPlan>, columns: &[Column]) -> Result<LogicalPlan> {
    let aligned = |plan: LogicalPlan| match plan {
        LogicalPlan::Projection(_) if plan.schema().columns() == columns => Ok(plan),
        _ => nodes::project(plan, values(columns)),
    };
    let mut plans = plans.into_iter().map(aligned).collect::<Result<Vec<_>>>()?;
    if plans.len() == 1 {
        return Ok(plans.remove(0));
    }
    let inputs = plans.into_iter().map(Arc::new).collect();
    Ok(LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?))
}

/// Returns the sum of deltas that have these columns, or `None` if there is no delta.
pub fn sum_of(deltas: Vec<LogicalPlan>, columns: &[Column]) -> Result<Option<LogicalPlan>> {
    let signed = [columns, &[sign()]].concat();
    (!deltas.is_empty())
        .then(|| union_by_name(deltas, &signed))
        .transpose()
}

/// Returns the delta that turns the `old` rows into the `new`.
pub fn difference(new: LogicalPlan, old: LogicalPlan, columns: &[Column]) -> Result<LogicalPlan> {
    let both = vec![
        with_sign(new, columns, lit(1_i64))?,
        with_sign(old, columns, lit(-1_i64))?,
    ];
    union_by_name(both, &[columns, &[sign()]].concat())
}
