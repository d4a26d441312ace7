//! The ids of the cluster's objects. No id is ever reused, so an object that is created with a
//! dropped object's name never inherits that object's state.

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
    /// A random id, chosen when the first frontend starts.
    ClusterId(u64);
    /// A random id, chosen by a backend when it initialises its data directory.
    BackendId(u64);
    DatabaseId(u64);
    TableId(u64);
    StreamId(u64);
    PartitionId(u64);
    TabletId(u64);
    /// One copy of a tablet on one backend.
    ReplicaId(u64);
    /// Identifies a column within its table. Stored rows refer to columns by id, never by name or
    /// position.
    ColumnId(u32);
    /// Identifies one attempt at staging one statement's rows.
    WriteId(u64);
}

impl WriteId {
    /// The top bit is clear, because Stream Load reports the id as a signed transaction id.
    pub fn random() -> Self {
        Self(rand::random::<u64>() >> 1)
    }
}
