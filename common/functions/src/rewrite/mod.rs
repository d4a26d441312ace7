//! The rewrites that prepare an expression to run. The planner applies them to a plan's
//! expressions, and [`compile`] applies them to an expression on its own.

mod result_types;
mod simplify;

pub use result_types::FixResultTypes;
pub use simplify::{compile, prepare, simplify, to_physical};
