//! The result of applying a command.

use std::ops::Range;

use freshet_types::Tso;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Applied(Tso),
    Reserved(Range<u64>),
    /// Nothing happened, because a tablet is not at the version that the commit requires.
    #[serde(rename = "Overtaken")]
    Overtaken,
    /// Nothing happened, because a partition that the commit writes or consumes was dropped.
    PartitionDropped,
    /// Nothing happened, because too few of a write's holders are still replicas.
    ReplicasMoved,
}
