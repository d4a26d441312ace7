//! DataFusion's errors as ours.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use freshet_env::memory;
use freshet_types::{Error, error};

use crate::wide_rows::too_much_text;

/// The errors that would be the same on any node: our own, and those of a query that is too large.
pub fn known_error(error: &DataFusionError) -> Option<Error> {
    if let Some(ours) = freshet_functions::recover(error) {
        return Some(ours);
    }
    match error.find_root() {
        // DataFusion gives no kind of its own to a spill that is past its limit.
        root if root
            .to_string()
            .contains("used disk space during the spilling") =>
        {
            Some(error!(
                Io,
                "The statement spills more than the disk has room for"
            ))
        }
        DataFusionError::ResourcesExhausted(_) => Some(memory::exhausted()),
        DataFusionError::ArrowError(cause, _)
            if matches!(**cause, ArrowError::OffsetOverflowError(_)) =>
        {
            Some(too_much_text())
        }
        DataFusionError::ArrowError(cause, _)
            if cause
                .to_string()
                .contains("Unable to build regex from LIKE") =>
        {
            Some(error!(
                LimitExceeded,
                "A LIKE pattern has too many wildcards"
            ))
        }
        _ => None,
    }
}
