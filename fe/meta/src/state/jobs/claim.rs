//! The part of a stream that a job or a statement consumes. [`super::ownership`] compares them.

use std::collections::BTreeSet;

use freshet_types::DatabaseId;
use serde::{Deserialize, Serialize};

use crate::state::streams::Stream;

/// What a job or a statement consumes of one stream. It refers to the stream and its partitions by
/// name, as statements do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamClaim {
    pub database: DatabaseId,
    pub(super) stream: String,
    /// The partitions' names, in lower case. `None` means the whole stream.
    partitions: Option<BTreeSet<String>>,
}

impl StreamClaim {
    pub fn new(stream: &Stream, partitions: Option<BTreeSet<String>>) -> Self {
        Self {
            database: stream.database,
            stream: stream.name.clone(),
            partitions,
        }
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let both = self.partitions.as_ref().zip(other.partitions.as_ref());
        (self.database, &self.stream) == (other.database, &other.stream)
            && both.is_none_or(|(own, others)| !own.is_disjoint(others))
    }
}
