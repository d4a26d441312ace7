//! What a client binds to a `?` of a prepared statement.

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    Null,
    /// Spelled as a literal of its type: `-12`, `1.50`, or `1.5e0` for a DOUBLE.
    Number(String),
    Text(String),
    /// Such as `2026-01-31`. It may not be in the calendar.
    Date(String),
    /// Such as `2026-01-31 12:00:00.000500`.
    DateTime(String),
}
