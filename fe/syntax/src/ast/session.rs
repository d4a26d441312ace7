//! SET.

use crate::Cell;

/// One item of a SET statement.
#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    /// The name is in lower case. A bare word such as `ON`, `OFF` or `utf8mb4` is `Cell::Text`.
    /// `TRANSACTION ISOLATION LEVEL READ COMMITTED` sets `transaction_isolation` to `READ-COMMITTED`.
    System {
        scope: Scope,
        name: String,
        value: Cell,
    },
    /// `@name`, in lower case and without the `@`. The value is never `Cell::Default`.
    User { name: String, value: Cell },
    /// `NAMES` or `CHARACTER SET`, in lower case. No character set stands for `DEFAULT`.
    Names {
        character_set: Option<String>,
        collation: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Session,
    Global,
}
