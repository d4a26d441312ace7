//! The format of a backup: a sequence of pieces, each encoded on its own.

use bytes::Bytes;
use freshet_env::durable::StoredFormat;
use freshet_meta::BackupItem;
use freshet_types::{ClusterVersion, TabletId, Tso};
use serde::{Deserialize, Serialize};

pub const PIECE_FORMAT: StoredFormat = StoredFormat {
    name: "backup's piece",
    tag: *b"FBPC",
    version: 2,
};

/// A restore makes one Raft entry of each piece.
pub const ITEMS_PER_PIECE: usize = 256;

/// A backup is these, in this order.
#[derive(Serialize, Deserialize)]
pub enum BackupPiece {
    Head {
        tso: Tso,
        /// Only releases at cluster version 1 read it.
        last_id: u64,
        #[serde(default)]
        cluster_version: ClusterVersion,
    },
    Items(Vec<BackupItem>),
    /// The chunks of its parcel follow. If the same tablet comes again, they were cut short.
    Tablet(TabletId),
    Chunk(Bytes),
    End,
}
