//! Who may do what. Every check reads the statement's own snapshot, so a change to an account holds
//! on every frontend from the moment that it is acknowledged.
//!
//! [`authorize`] checks the objects that a statement acts on before anything else happens, so that
//! a refusal never reveals whether an object exists. The tables that a query reads, and the streams
//! that it would consume, are checked as each name is resolved.

mod consume;
mod privileges;
mod statements;
mod visible;

pub use self::consume::authorize_consume;
pub use self::privileges::AccountPrivileges;
pub use self::statements::authorize;
pub use self::visible::{ListedView, VisibleCatalog};
