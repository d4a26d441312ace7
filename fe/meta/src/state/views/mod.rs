//! Materialized views.
//!
//! A view's rows are in an ordinary table, whose id and name are the view's. Whatever else it needs
//! to remember is in *state tables*, which have no name. A refresh is one commit that writes these
//! tables and records the TSO that they now stand for, so it takes effect exactly once.
//!
//! | Module | Holds |
//! |---|---|
//! | `view` | A view's definition, and the lookups that find it |
//! | `progress` | Refreshes, and whether a view is behind its sources |
//! | `change` | Creating, altering and dropping a view |
//! | `sources` | What a view needs of the tables that it reads |

mod change;
mod progress;
mod sources;
mod view;

pub use self::change::ViewChange;
pub use self::progress::{
    RefreshCause, RefreshOutcome, RefreshRun, ViewProgress, ViewRefresh, ViewStatus,
};
pub use self::view::{
    MaterializedView, RefreshPolicy, RefreshTrigger, ViewLayout, ViewReference, ViewSource,
    ViewTarget,
};
