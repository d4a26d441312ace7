//! MySQL's operators, casts and everyday functions, as DataFusion functions.
//!
//! Every function takes arguments of any type and converts them as MySQL does, so a planner inserts
//! no casts around them. None holds session state: the time and the zone come from the [`Clock`] in
//! the session's options. Failures hold a [`freshet_types::Error`], which
//! [`recover`] finds, and results have only the types that columns have, plus `UInt64`.
//!
//! A conversion never fails for what its text holds, and a zero divisor gives NULL. Each function
//! declares where it may guess in that way. From that a query gets its [`Warnings`], and a write its
//! [`deferred`] errors.
//!
//! A planner must
//! 1. register [`scalar_functions`], [`aggregate_functions`] and [`window_functions`] in place of
//!    DataFusion's defaults,
//! 2. put a [`Clock`] in each statement's options,
//! 3. register [`SettleCalls`] as a function rewrite, and then [`simplify`] each expression, and
//! 4. cast JSON columns to [`JSON_TYPE`].
//!
//! Syntax that is not a plain call maps to these functions:
//!
//! | Syntax | Call |
//! |---|---|
//! | `x + INTERVAL n unit`, `x - INTERVAL n unit` | `date_add(x, n, 'unit')`, `date_sub(x, n, 'unit')` |
//! | `ADDDATE(x, INTERVAL n unit)`, `SUBDATE` | the same; without a unit they count days |
//! | `TIMESTAMPADD(unit, n, x)`, `TIMESTAMPDIFF(unit, a, b)` | the same, with `'unit'` as text |
//! | `EXTRACT(unit FROM x)` | `extract('unit', x)` |
//! | `TRIM([BOTH \| LEADING \| TRAILING] [r] FROM x)` | `trim(x[, r])`, `ltrim(x[, r])`, `rtrim(x[, r])` |
//! | `SUBSTRING(x FROM p FOR n)`, `POSITION(a IN b)` | `substring(x, p, n)`, `locate(a, b)` |
//! | `x REGEXP p` | `regexp_like(x, p)` |
//! | `x -> p`, `x ->> p` | `json_extract(x, p)`, `json_unquote(json_extract(x, p))` |
//! | `GROUP_CONCAT(a, b ORDER BY c SEPARATOR s)` | `group_concat(a, b, s ORDER BY c)`; a lone argument is joined by commas |
//!
//! IF, IFNULL, NULLIF, COALESCE, GREATEST and LEAST only choose among values. The planner builds
//! them with [`common_type`] and [`convert`], and of them only DataFusion's `coalesce`, `nullif`,
//! `greatest` and `least` are listed here, unchanged; the last two skip NULLs, which MySQL's do not.

#[macro_use]
mod rows;

mod aggregate;
mod arithmetic;
mod casts;
mod check;
mod clock;
mod conversion;
mod dates;
mod decimal;
pub mod deferred;
mod error;
mod function;
mod json;
mod math;
mod settle;
mod simplify;
mod strings;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::functions::core;
use datafusion::functions_window::all_default_window_functions;
use datafusion::logical_expr::{AggregateUDF, Expr, ScalarUDF, ScalarUDFImpl, WindowUDF};

pub use aggregate::numeric_input;
pub use arithmetic::{Operator, arithmetic, arithmetic_chain, bit_not, negate};
pub use casts::{cast, common_type, convert, truth, try_cast};
pub use clock::Clock;
pub use dates::interval_length;
pub use error::{external, recover};
pub use function::wrong_count;
pub use json::{JSON_TYPE, is_json};
pub use settle::SettleCalls;
pub use simplify::{compile, simplify};
pub use warnings::Warnings;

static SCALARS: LazyLock<HashMap<String, Arc<ScalarUDF>>> = LazyLock::new(|| {
    let ours = [
        arithmetic::functions(),
        casts::functions(),
        dates::functions(),
        json::functions(),
        math::functions(),
        settle::functions(),
        strings::functions(),
        planner_only(),
    ];
    let ours = ours
        .into_iter()
        .flatten()
        .map(|function| Arc::new(ScalarUDF::from(function)));
    ours.chain([
        core::coalesce(),
        core::nullif(),
        core::greatest(),
        core::least(),
    ])
    .map(|function| (function.name().to_owned(), function))
    .collect()
});

/// Returns the functions that only the planner calls. SQL cannot call them by name, which keeps
/// them out of plans for nodes of cluster version 1.
fn planner_only() -> Vec<function::Function> {
    [
        deferred::functions(),
        json::planner_only(),
        vec![casts::try_cast_to()],
    ]
    .concat()
}

/// Returns the scalar functions that SQL can call by name.
pub fn named_functions() -> Vec<Arc<ScalarUDF>> {
    let hidden = planner_only();
    let mut all = scalar_functions();
    all.retain(|function| !hidden.iter().any(|it| it.name() == function.name()));
    all
}

/// Returns every scalar function, including those that operators and casts call.
pub fn scalar_functions() -> Vec<Arc<ScalarUDF>> {
    SCALARS.values().cloned().collect()
}

/// Returns every aggregate function. Each also works over a window.
pub fn aggregate_functions() -> Vec<Arc<AggregateUDF>> {
    aggregate::functions()
}

/// Returns the functions that work only over a window. These are DataFusion's, which behave as
/// MySQL's do.
pub fn window_functions() -> Vec<Arc<WindowUDF>> {
    all_default_window_functions()
}

/// Calls a scalar function by its main name, in lower case.
///
/// # Panics
///
/// If there is no such function.
pub fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    SCALARS[name].call(arguments)
}
