//! Jobs: SQL statements that frontends run on a schedule, or whenever a stream has changes.
//!
//! The state machine runs no job. It stores the definitions ([`job`]), decides which runs may
//! commit ([`runs`]), and keeps other consumers away from a job's streams ([`ownership`]).

mod claim;
mod job;
mod ownership;
mod runs;
#[cfg(test)]
mod tests;

pub use self::claim::StreamClaim;
pub use self::job::{
    Job, JobChange, JobProgress, JobStatus, RecurringSchedule, SavedSettings, Trigger,
};
pub use self::runs::{JobFailure, JobRun, JobRunToken};
