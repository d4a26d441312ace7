//! The rewrite that fixes each call's result type before the optimizer runs.

use std::fmt::Write;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Expr, ScalarUDF};
use freshet_types::{Error, error};

use crate::function::Function;
use crate::rows::{Flag, Int, Rest, Text};

/// Fixes the result type of each call, so that constant folding cannot change it, as it would for
/// `ROUND(x, 1 + 1)`.
#[derive(Debug)]
pub struct SettleCalls;

impl FunctionRewrite for SettleCalls {
    fn name(&self) -> &str {
        "settle_calls"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        _: &DFSchema,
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
            _ => false,
        };
        Ok(Transformed::new_transformed(expr, changed))
    }
}

pub(crate) fn functions() -> Vec<Function> {
    let mut functions = vec![
        // Two keys are equal only if their tuples are. The key is NULL if any member is.
        function!("tuple_key", |members: Rest<Text>| -> Option<Text> {
            { members }.try_fold(String::new(), |mut key, member| {
                write!(key, "{}:{}", member?.len(), member?).ok()?;
                Some(key)
            })
        }),
        // Fails if a scalar subquery has more than one row.
        function!("single_row", |rows: Int| -> freshet_types::Result<Flag> {
            match rows {
                ..=1 => Ok(true),
                _ => Err(error!(SubqueryRows, "Subquery returns more than 1 row")),
            }
        }),
    ];
    functions.extend(Error::injector().map(|inject| {
        function!(
            "inject_error",
            |choice: Int| -> freshet_types::Result<Int> { inject(choice).map(|()| choice) }
        )
        .volatile()
    }));
    functions
}
