//! Loads, and the labels that make loads and INSERTs safe to repeat.
//!
//! A load commits in one phase, or in two: it is first *prepared*, and its client later commits or
//! aborts it. The state machine first hears of a load when it is prepared, committed or aborted.
//! Until then it is listed only in a frontend's memory, in [`crate::coordination`].

mod decisions;
mod labels;
mod prepared;
#[cfg(test)]
mod tests;

pub use self::decisions::{DecidedLoad, LoadCommit, LoadStatus, LoadTransaction};
pub use self::labels::{LabelUse, WriteLabel, label_used_error};
