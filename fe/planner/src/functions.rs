//! Looks up SQL functions by name.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};

use crate::error::Result;
use crate::typed::TypedExpr;

/// A table of functions by each of their names.
macro_rules! by_name {
    ($functions:expr) => {
        LazyLock::new(|| {
            let mut table = HashMap::new();
            for function in $functions {
                table.insert(function.name().to_owned(), function.clone());
                for alias in function.aliases() {
                    table.insert(alias.clone(), function.clone());
                }
            }
            table
        })
    };
}

type FunctionTable<T> = LazyLock<HashMap<String, Arc<T>>>;

pub static SCALARS: FunctionTable<ScalarUDF> = by_name!(freshet_functions::named_functions());
pub static AGGREGATES: FunctionTable<AggregateUDF> =
    by_name!(freshet_functions::aggregate_functions());
pub static WINDOWS: FunctionTable<WindowUDF> = by_name!(freshet_functions::window_functions());

/// Calls a function that is known to exist.
pub fn scalar(name: &str, arguments: Vec<TypedExpr>) -> Result<TypedExpr> {
    TypedExpr::build(arguments, |arguments| SCALARS[name].call(arguments))
}
