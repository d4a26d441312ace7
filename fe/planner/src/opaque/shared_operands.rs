//! Evaluates an operand once, for the forms that repeat it.
//!
//! BETWEEN, for example, uses its operand twice, so nesting it would double the size at each level.
//! A large or volatile operand is instead passed as an argument to an opaque call, and the form
//! reads a *stand-in* for it.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::DataType;
use datafusion::common::internal_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ScalarUDF, Volatility, create_udf};

use super::is_coalesce;
use crate::error::Result;
use crate::typed::TypedExpr;

/// An operand of more nodes than this is not copied.
const COPIED_NODES_MAX: usize = 100;

/// A placeholder, called as `shared(operands..., body)`. It never runs: [`super::limit_height`]
/// replaces it with an opaque call before DataFusion sees it.
static SHARED: LazyLock<ScalarUDF> = LazyLock::new(|| {
    let never_called = Arc::new(|_: &_| internal_err!("a shared operand was not made opaque"));
    create_udf(
        "shared",
        Vec::new(),
        DataType::Null,
        Volatility::Immutable,
        never_called,
    )
});

/// Builds `form` from these operands, so that none that is large or volatile is evaluated twice.
/// The form may repeat an operand. It must not rely on skipping one, since all are evaluated first.
pub fn evaluating_once(
    mut operands: Vec<TypedExpr>,
    form: impl FnOnce(Vec<TypedExpr>) -> Result<TypedExpr>,
) -> Result<TypedExpr> {
    let mut shared = Vec::new();
    for operand in &mut operands {
        if needs_sharing(&operand.expr)? {
            let name = vec![shared.len().to_string()];
            let stand_in = Expr::ScalarVariable(operand.field.clone(), name);
            shared.push(std::mem::replace(&mut operand.expr, stand_in));
        }
    }
    let mut value = form(operands)?;
    if !shared.is_empty() {
        shared.push(value.expr);
        value.expr = SHARED.call(shared);
    }
    Ok(value)
}

/// Whether an operand must not be copied. Two copies of a volatile one would have different values.
pub fn needs_sharing(operand: &Expr) -> Result<bool> {
    Ok(is_large(operand)? || operand.is_volatile())
}

pub fn is_large(operand: &Expr) -> Result<bool> {
    Ok(copied_nodes(operand)? > COPIED_NODES_MAX)
}

/// Takes a `shared` call apart, into its operands and its body.
pub fn split(expr: &mut Expr) -> Option<(Vec<Expr>, Expr)> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == SHARED.name() => {
            let body = call.args.pop()?;
            Some((std::mem::take(&mut call.args), body))
        }
        _ => None,
    }
}

pub fn stand_in_index(name: &[String]) -> usize {
    name[0].parse().expect("a stand-in is named by its index")
}

/// Counts the nodes that an expression has once DataFusion has made its own copies. It stops
/// counting just past [`COPIED_NODES_MAX`].
fn copied_nodes(expr: &Expr) -> datafusion::error::Result<usize> {
    let copies = if is_coalesce(expr) { 2 } else { 1 };
    let mut nodes = 1;
    expr.apply_children(|child| {
        nodes += copies * copied_nodes(child)?;
        Ok(match nodes > COPIED_NODES_MAX {
            true => TreeNodeRecursion::Stop,
            false => TreeNodeRecursion::Continue,
        })
    })?;
    Ok(nodes.min(COPIED_NODES_MAX + 1))
}
