//! Refreshes materialized views.
//!
//! A refresh is one transaction at one snapshot. It covers the view and the `ON COMMIT` views below
//! it, so the rows of each stand for that snapshot. For each view it runs the maintenance plan over
//! the sources' binlogs, or else *rebuilds* the view from their present rows. The commit records
//! the snapshot, and the metadata refuses it if another refresh came first.
//!
//! | Module | Job |
//! |---|---|
//! | `commit` | A refresh that is stored: its lock, its commit and its failure |
//! | `refresh` | Choosing between changes and a rebuild, and doing either |
//! | `tables` | The tables that a maintenance plan reads and writes |
//! | `storage` | How a view's rows and state are laid out in tables |
//! | `plans` | Making maintenance plans, and describing them |
//!
//! `ddl/materialized_view.rs` has the statements, `read/views.rs` reads a view, and `jobs/views.rs`
//! starts refreshes in the background.

mod commit;
mod plans;
mod refresh;
mod storage;
mod tables;

pub use self::commit::{RefreshRequest, refresh};
pub use self::plans::{explain_refresh, new_plan};
pub use self::refresh::{is_passing, overlay};
pub use self::storage::arranged;
