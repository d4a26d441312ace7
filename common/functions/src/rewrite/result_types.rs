//! The rewrite that fixes each call's result type before the optimizer runs.

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Expr, ScalarUDF};

use crate::function::SqlFunction;

/// Fixes the result type of each call, so that constant folding cannot change it, as it would for
/// `ROUND(x, 1 + 1)`.
#[derive(Debug)]
pub struct FixResultTypes;

impl FunctionRewrite for FixResultTypes {
    fn name(&self) -> &str {
        "fix_result_types"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        _: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        if let Expr::ScalarFunction(call) = &mut expr
            && let Some(function) = call.func.inner().downcast_ref::<SqlFunction>()
            && let Some(fixed) = function.with_fixed_type(&call.args)
        {
            call.func = ScalarUDF::from(fixed).into();
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    }
}
