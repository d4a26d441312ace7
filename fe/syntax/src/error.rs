//! The error for SQL that is valid elsewhere but that Freshet does not run.

use freshet_types::{Error, error};

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    error!(Unsupported, "{:.200} is not supported", what.to_string())
}
