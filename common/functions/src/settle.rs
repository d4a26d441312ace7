//! The rewrites that need the types of a call's arguments, or must come before the optimizer.

use std::fmt::Write;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, ScalarUDF};
use freshet_common::{Error, error};

use crate::function::Function;
use crate::rows::{Flag, Int, Rest, Text};
use crate::{call, is_json};

/// Fixes the result type of each call, so that folding `ROUND(x, 1 + 1)` cannot change it. It also
/// makes JSON compare with text by its content, and gives `COUNT(DISTINCT a, b)` a single argument.
#[derive(Debug)]
pub struct SettleCalls;

impl FunctionRewrite for SettleCalls {
    fn name(&self) -> &str {
        "settle_calls"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        schema: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        let changed = match &mut expr {
            Expr::ScalarFunction(scalar) => {
                let ours = scalar.func.inner().downcast_ref::<Function>();
                let settled = ours.and_then(|function| function.settled(&scalar.args));
                settled
                    .map(|function| scalar.func = ScalarUDF::from(function).into())
                    .is_some()
            }
            Expr::AggregateFunction(count)
                if count.func.name() == "count" && count.params.args.len() > 1 =>
            {
                count.params.args = vec![call("tuple_key", std::mem::take(&mut count.params.args))];
                true
            }
            Expr::BinaryExpr(binary) if is_comparison(binary.op) => {
                unquote_for(&mut binary.left, &binary.right, schema)
                    || unquote_for(&mut binary.right, &binary.left, schema)
            }
            Expr::InList(list) => list
                .list
                .first()
                .is_some_and(|first| unquote_for(&mut list.expr, first, schema)),
            _ => false,
        };
        Ok(Transformed::new_transformed(expr, changed))
    }
}

fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(
        operator,
        Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
    )
}

/// Unquotes `side` if it is JSON and `other` is plain text, and says whether it did.
fn unquote_for(side: &mut Expr, other: &Expr, schema: &DFSchema) -> bool {
    let field = |expr: &Expr| expr.to_field(schema).ok().map(|(_, field)| field);
    let applies = field(side).is_some_and(|side| is_json(&side))
        && field(other).is_some_and(|other| other.data_type().is_string() && !is_json(&other));
    if applies {
        *side = call("json_unquote", vec![std::mem::take(side)]);
    }
    applies
}

pub(crate) fn functions() -> Vec<Function> {
    let mut functions = vec![
        // Equal only for equal tuples, and NULL if any member is.
        function!("tuple_key", |members: Rest<Text>| -> Option<Text> {
            { members }.try_fold(String::new(), |mut key, member| {
                write!(key, "{}:{}", member?.len(), member?).ok()?;
                Some(key)
            })
        }),
        // Guards a subquery that stands for one value.
        function!("single_row", |rows: Int| -> freshet_common::Result<Flag> {
            match rows {
                ..=1 => Ok(true),
                _ => Err(error!(SubqueryRows, "Subquery returns more than 1 row")),
            }
        }),
    ];
    functions.extend(Error::injector().map(|inject| {
        function!(
            "inject_error",
            |choice: Int| -> freshet_common::Result<Int> { inject(choice).map(|()| choice) }
        )
        .volatile()
    }));
    functions
}
