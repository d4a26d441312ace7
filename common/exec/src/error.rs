//! Converts DataFusion's errors to Freshet's.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use freshet_env::memory;
use freshet_types::{Error, error};

/// Returns the error if it would be the same on any node: one of our own, or one from a query that
/// is too large. Other errors give `None`.
pub fn known_error(error: &DataFusionError) -> Option<Error> {
    if let Some(ours) = freshet_functions::recover_error(error) {
        return Some(ours);
    }
    match error.find_root() {
        // DataFusion has no error kind for a spill that passes its disk limit, so match the text.
        root if root
            .to_string()
            .contains("used disk space during the spilling") =>
        {
            Some(error!(
                Io,
                "The statement spills more than the disk has room for"
            ))
        }
        DataFusionError::ResourcesExhausted(_) => Some(memory::out_of_memory_error()),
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

pub fn too_much_text() -> Error {
    error!(
        LimitExceeded,
        "One batch of rows has more than 2 GiB of text in a column; SET batch_size to fewer rows"
    )
}
