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

/// One piece of a backup. The pieces come in the order of these variants.
#[derive(Serialize, Deserialize)]
pub enum BackupPiece {
    Head {
        tso: Tso,
        /// Only releases at cluster version 1 read this field.
        last_id: u64,
        #[serde(default)]
        cluster_version: ClusterVersion,
    },
    Items(Vec<BackupItem>),
    /// Starts a tablet transfer, whose chunks follow. If the same tablet starts again, the earlier
    /// transfer was cut short and is discarded.
    Tablet(TabletId),
    Chunk(Bytes),
    End,
}
