//! Carries Freshet's errors through DataFusion, which has an error type of its own.

use std::error::Error as StdError;
use std::{fmt, iter};

use datafusion::error::DataFusionError;
use freshet_types::Error;

/// An error that displays as JSON. Only an error's text travels between the stages of a distributed
/// query, so the text must include the error's kind.
#[derive(Debug)]
struct SerializedError(Error);

impl fmt::Display for SerializedError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&serde_json::to_string(&self.0).map_err(|_| fmt::Error)?)
    }
}

impl StdError for SerializedError {}

/// Wraps one of our errors in DataFusion's `External` error.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(SerializedError(error)))
}

/// Finds the error that was passed to [`external`], on this node or on another.
pub fn recover_error(error: &DataFusionError) -> Option<Error> {
    let mut causes = iter::successors(Some(error as &dyn StdError), |cause| (*cause).source());
    causes.find_map(|cause| serde_json::from_str(&cause.to_string()).ok())
}
