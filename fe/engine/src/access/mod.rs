//! Who may do what. Every check reads the statement's own snapshot, so a change to an account holds
//! on every frontend from the moment that it is acknowledged.
//!
//! [`authorize`] checks what a statement acts on, before anything else, so that a refusal never
//! tells whether an object exists. What a query reads is checked as each name is resolved, and
//! so is each stream that it would consume.

mod consume;
mod privileges;
mod statements;
mod visible;

pub use self::consume::authorize_consume;
pub use self::privileges::AccountPrivileges;
pub use self::statements::authorize;
pub use self::visible::VisibleCatalog;
