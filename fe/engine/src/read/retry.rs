//! Why an attempt at a statement can end without a result, and still not have failed.
//!
//! The session catches each case, does what it asks, and runs the statement again. The attempt's
//! work is dropped, so nothing is written twice.

use std::collections::BTreeSet;

use arrow::error::ArrowError;
use freshet_types::{Error, ErrorKind, Result, TableId, Tso};

use super::next::NextBatch;

pub type AttemptResult<T> = Result<T, Unfinished>;

pub enum Unfinished {
    /// The statement reads up to a past TSO that a commit could still take.
    WaitForTso(Tso),
    /// The statement reads `@next` of a stream whose batch has not been chosen.
    WaitForBatch(NextBatch),
    /// The statement reads these views, which it must catch up for itself at the same snapshot.
    CatchUp(BTreeSet<TableId>),
    /// The statement uses the binlog of these views, whose stored rows are behind.
    Refresh(BTreeSet<TableId>),
    /// A backend failed while it ran a stage of the query. The frontend can run the query itself,
    /// where each scan can turn to another replica.
    StageLost(Error),
    /// Running again would not help.
    Failed(Error),
}

impl Unfinished {
    /// For a caller that only plans a query. Such a query never waits.
    pub fn into_error(self) -> Error {
        match self {
            Self::WaitForTso(_) | Self::WaitForBatch(_) | Self::CatchUp(_) | Self::Refresh(_) => {
                Error::internal("a query that is not run has asked to wait")
            }
            Self::StageLost(error) | Self::Failed(error) => error,
        }
    }
}

impl From<Error> for Unfinished {
    fn from(error: Error) -> Self {
        // A lost stage arrives as an error kind, since it crosses DataFusion and RPCs.
        match error.kind {
            ErrorKind::StageLost => Self::StageLost(error),
            _ => Self::Failed(error),
        }
    }
}

impl From<ArrowError> for Unfinished {
    fn from(error: ArrowError) -> Self {
        Self::Failed(error.into())
    }
}
