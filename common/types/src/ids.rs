//! Identities. None is ever reused, so a namesake never inherits a dropped object's state.

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($integer:ty);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $integer);

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )+};
}

ids! {
    /// Random, chosen when the first frontend starts.
    ClusterId(u64);
    /// Random, chosen by a backend when it initialises its data directory.
    BackendId(u64);
    DatabaseId(u64);
    TableId(u64);
    StreamId(u64);
    PartitionId(u64);
    TabletId(u64);
    /// One copy of a tablet on one backend.
    ReplicaId(u64);
    /// Unique within a table. Stored rows name their columns by id, never by name or position.
    ColumnId(u32);
    /// One attempt at staging one statement's rows.
    WriteId(u64);
}

impl WriteId {
    /// Positive as a signed number too, since Stream Load reports it as a transaction id.
    pub fn random() -> Self {
        Self(rand::random::<u64>() >> 1)
    }
}
