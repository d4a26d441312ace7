//! The syntax tree: statements as plain data, starting from [`Statement`].
//!
//! The engine must honour every field. A clause that has no field here is either refused by the
//! parser or documented as having no effect. Queries and expressions are held as sqlparser's types.

mod account;
mod definition;
mod job;
mod materialized_view;
mod name;
mod recycle_bin;
mod session;
mod show;
mod statement;
mod table_source;
mod write;

pub use account::*;
pub use definition::*;
pub use job::*;
pub use materialized_view::*;
pub use name::*;
pub use recycle_bin::*;
pub use session::*;
pub use show::*;
pub use statement::*;
pub use table_source::*;
pub use write::*;

/// `"key" = "value"` pairs in the order written. No key occurs twice.
pub type Properties = Vec<(String, String)>;
