//! Converts DataFusion's errors to ours.

use std::fmt::Display;

use datafusion::error::DataFusionError;
use freshet_exec::known_error;
use freshet_types::{Error, ErrorKind, error};

pub type Result<T, E = PlannerError> = std::result::Result<T, E>;

/// Wraps our [`Error`] within this crate, so that `?` also accepts DataFusion's errors.
#[derive(Debug)]
pub struct PlannerError(pub Error);

impl From<Error> for PlannerError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<DataFusionError> for PlannerError {
    fn from(error: DataFusionError) -> Self {
        Self(from_datafusion(error))
    }
}

impl From<PlannerError> for Error {
    fn from(failure: PlannerError) -> Self {
        failure.0
    }
}

/// Converts a DataFusion error. If one of our functions or scans raised it, that error is
/// recovered.
pub fn from_datafusion(error: DataFusionError) -> Error {
    if let Some(known) = known_error(&error) {
        return known;
    }
    match error.find_root() {
        DataFusionError::NotImplemented(cause) | DataFusionError::Plan(cause) => {
            error!(Unsupported, "This query is not supported: {cause}")
        }
        DataFusionError::Execution(cause) => error!(Invalid, "{cause}"),
        DataFusionError::IoError(cause) => Error::io("a query's spill file", cause),
        other => Error::internal(other),
    }
}

/// Converts an error of a query that runs in stages on the backends. An error that is neither ours
/// nor a lack of memory comes from the network between the nodes, and is reported as a lost stage.
/// So is an unavailable replica, since one that a backend cannot reach may answer another node.
pub fn from_stage_error(error: DataFusionError) -> Error {
    let is_lost = known_error(&error).is_none_or(|known| known.kind == ErrorKind::Unavailable);
    if !is_lost {
        return from_datafusion(error);
    }
    tracing::warn!("a stage of a query failed: {}", error.find_root());
    error!(
        StageLost,
        "A backend failed while it ran its part of the query; run the query again"
    )
}

pub fn unsupported<T>(what: impl Display) -> Result<T> {
    Err(freshet_syntax::unsupported(what).into())
}

pub fn wrong_operand_count<T>(expected: usize) -> Result<T> {
    Err(error!(
        OperandColumns,
        "Operand should contain {expected} column(s)"
    )
    .into())
}
