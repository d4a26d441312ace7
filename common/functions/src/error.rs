//! Our errors inside DataFusion's.

use std::error::Error as StdError;
use std::{fmt, iter};

use datafusion::error::DataFusionError;
use freshet_types::Error;

/// Only an error's text travels from one node's stage to the next, so this one's holds its kind.
#[derive(Debug)]
struct Wrapped(Error);

impl fmt::Display for Wrapped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&serde_json::to_string(&self.0).map_err(|_| fmt::Error)?)
    }
}

impl StdError for Wrapped {}

pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(Wrapped(error)))
}

/// What was given to [`external`], here or on another node.
pub fn recover(error: &DataFusionError) -> Option<Error> {
    let mut causes = iter::successors(Some(error as &dyn StdError), |cause| (*cause).source());
    causes.find_map(|cause| serde_json::from_str(&cause.to_string()).ok())
}
