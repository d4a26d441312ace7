//! Functions that are not MySQL's: `tuple_key`, which the planner uses for `COUNT(DISTINCT a, b)`,
//! `single_row`, which it uses for subqueries, and one with which tests inject errors. They are not
//! in `planner_only`, so they are among the named functions.

use std::fmt::Write;

use freshet_types::{Error, error};

use crate::function::SqlFunction;
use crate::function::rows::{Flag, Int, Rest, Text};

pub(crate) fn functions() -> Vec<SqlFunction> {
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
