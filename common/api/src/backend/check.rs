//! Checks of a write against a tablet's committed rows. A frontend uses them before it
//! commits: to detect a conflict, or to find a partial update that would add a key.

use std::sync::Arc;

use freshet_types::schema::TableSchema;
use freshet_types::{TabletId, Tso};

use super::WriteFragment;

/// Asks whether a condition holds for one tablet's fragment of a write.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckRequest {
    pub tablet: TabletId,
    /// The version of the tablet to check against, as in [`super::ScanRequest`].
    pub version: Tso,
    pub schema: Arc<TableSchema>,
    pub write: WriteFragment,
    pub condition: CheckCondition,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckCondition {
    /// Each key that the write touches has the same row, by TSO and LSN, as it had at this earlier
    /// version, or is absent at both. For a removal, each committed row that it names is still
    /// live.
    UnchangedSince(Tso),
    /// Each key that the write puts is live, once the transaction's `earlier` writes are
    /// applied on top of the tablet.
    KeysLive { earlier: Vec<WriteFragment> },
}
