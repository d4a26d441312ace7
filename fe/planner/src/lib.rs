//! Turns a parsed query into a DataFusion plan with MySQL's names, types and errors, and runs it.
//!
//! The planner knows nothing of the catalog or of backends: a [`Catalog`] gives it a provider for
//! each table that a query names, and an [`Environment`] describes the session.
//!
//! Names and types are settled here, not by DataFusion's own SQL front end. Every column of a plan
//! gets a name that is unique in its statement, every implicit conversion is spelled out, and every
//! subquery becomes a join. The [`optimizer`] then places conditions and limits, and DataFusion executes.

mod binder;
mod catalog;
mod column_names;
mod conditions;
mod environment;
mod error;
mod functions;
mod materialize;
mod nodes;
mod opaque;
mod optimizer;
mod plan;
mod planner;
mod row_scope;
mod strict;
mod typed;

pub use catalog::{Binding, Catalog, Relation, RelationColumn, mark_caseless};
pub use environment::{Environment, Guesses, Variables};
pub use plan::{MakeSink, Outflow, Plan};
pub use planner::Planner;
pub use row_scope::RowScope;
