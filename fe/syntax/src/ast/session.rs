//! The items of a SET statement.

use crate::AssignedValue;

/// One item of a SET statement.
#[derive(Clone, Debug, PartialEq)]
pub enum SetItem {
    /// A system variable, with its name in lower case. A bare word such as `ON`, `OFF` or `utf8mb4`
    /// is given as text. `TRANSACTION ISOLATION LEVEL READ COMMITTED` sets `transaction_isolation`
    /// to `READ-COMMITTED`.
    System {
        scope: VariableScope,
        name: String,
        value: AssignedValue,
    },
    /// A user variable, with its name in lower case and without the `@`. The value is never
    /// DEFAULT.
    User { name: String, value: AssignedValue },
    /// `NAMES` or `CHARACTER SET`, with the names in lower case. `None` as the character set stands
    /// for `DEFAULT`.
    Names {
        character_set: Option<String>,
        collation: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariableScope {
    Session,
    Global,
}
