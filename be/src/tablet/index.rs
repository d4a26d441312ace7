//! Secondary indexes, as a tablet stores them.
//!
//! An index is local to a data part. It is a segment that lists the part's rows in the order of the
//! indexed columns. A part's rows never change and its delete bitmap still applies, so commits do
//! no work for an index and cannot make it wrong. A part that lacks an index is scanned instead.
//!
//! An index holds nothing that its part does not. So a damaged one is built again, and does not
//! damage the replica.

use std::sync::Arc;

use freshet_types::Tso;
use freshet_types::schema::IndexColumns;
use serde::{Deserialize, Serialize};

use crate::segment::Segment;

/// One index of one data part. A manifest stores this with the segment's name for `S`.
#[derive(Clone, Serialize, Deserialize)]
pub struct PartIndex<S = Segment> {
    pub columns: IndexColumns,
    pub segment: S,
}

/// The indexes that a tablet's table has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TabletIndexes {
    /// The feed entry that the list comes from. A later list always wins, so a replay of the feed or
    /// a copy from a lagging peer brings no earlier one back.
    pub since: Tso,
    pub columns: Arc<[IndexColumns]>,
}

impl TabletIndexes {
    /// Whether the tablet has never had an index.
    pub fn is_unset(&self) -> bool {
        self.since == Tso::ZERO && self.columns.is_empty()
    }
}
