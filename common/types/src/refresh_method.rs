//! The ways in which a user can ask for a materialized view to be refreshed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefreshMethod {
    /// From the changes if the query allows that, and otherwise by running it.
    Auto,
    /// From the changes. A query that does not allow that is refused.
    Incremental,
    /// Doris's other spelling of [`Self::Auto`].
    IncrementalFallback,
    /// By running the query.
    Complete,
}

impl RefreshMethod {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "AUTO",
            Self::Incremental => "INCREMENTAL",
            Self::IncrementalFallback => "INCREMENTAL FALLBACK",
            Self::Complete => "COMPLETE",
        }
    }
}
