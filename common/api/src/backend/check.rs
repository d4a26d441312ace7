//! Checks of a staged write against the rows that a tablet has committed.

use std::sync::Arc;

use freshet_types::schema::TableSchema;
use freshet_types::{TabletId, Tso, WriteId};

/// A question about one tablet's share of a staged write.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub tablet: TabletId,
    /// As in [`super::Scan`].
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    pub write: WriteId,
    pub condition: Condition,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Each key has the same row, by TSO and LSN, as at this earlier version, or is absent at
    /// both. For a removal: each committed row that it names is still live.
    UnchangedSince(Tso),
    /// Each key that the write puts is live, once the `earlier` staged writes are laid on top.
    KeysLive { earlier: Vec<WriteId> },
}
