//! Segments: immutable batches sorted by key, then TSO, then LSN, in memory or in a file.
//!
//! A segment names its columns by id and keeps the types it was written with. Readers ask for a
//! column as the table now defines it, and get it cast or backfilled.

mod budget;
mod columns;
mod compressed;
mod gather;
mod integers;
mod ipc;
mod keys;
mod row_ref;
mod rows;
mod store;
mod stored;
mod zone_map;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use bytes::Bytes;
pub use freshet_env::memory::batch_bytes;
use freshet_env::memory::overhead_bytes;
use freshet_types::{Error, Result};
use serde::{Deserialize, Serialize};

pub use budget::Budget;
pub use columns::stored_batch;
pub use gather::Gather;
pub use keys::Keys;
pub use row_ref::{RowRef, merge_by_key};
pub use rows::{Rows, read_intact};
pub use store::{LARGE_SEGMENT_BYTES, SegmentStore};
pub use stored::{Mapping, SegmentId, SegmentName, StoredSegment};
pub use zone_map::Zones;

/// No buffer setting may exceed this. A segment stays within twice as much, which keeps the 32-bit
/// offsets of its text columns from overflowing.
pub const BUFFER_BYTES_MAX: usize = 256 << 20;
/// What any buffer shrinks to while memory is tight.
pub const TIGHT_BUFFER_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub enum Segment {
    Memory { rows: Arc<Rows>, bytes: usize },
    File(Arc<StoredSegment>),
}

/// A segment as the log and parcels hold it.
#[derive(Serialize, Deserialize)]
pub enum Packed {
    Ipc(Bytes),
    File(SegmentName),
}

impl Segment {
    pub fn pack(&self) -> Result<Packed> {
        Ok(match self {
            Self::File(file) => Packed::File(file.name),
            Self::Memory { rows, .. } => {
                let mut bytes = Vec::new();
                ipc::write(rows.batch(), &mut bytes)?;
                Packed::Ipc(bytes.into())
            }
        })
    }

    /// The caller has verified a checksum of what held the bytes.
    pub fn from_ipc(bytes: &[u8]) -> Result<Self> {
        let aligned = Buffer::from_slice_ref(bytes);
        Ok(Self::in_memory(ipc::read_verified(&aligned)?))
    }

    pub fn in_memory(batch: RecordBatch) -> Self {
        Self::Memory {
            bytes: batch_bytes(&batch),
            rows: Arc::new(Rows::new(batch, None)),
        }
    }

    /// It blocks unless the segment is loaded.
    pub fn rows(&self) -> Result<Arc<Rows>> {
        match self {
            Self::Memory { rows, .. } => Ok(Arc::clone(rows)),
            Self::File(file) => file.rows(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        match self {
            Self::Memory { .. } => true,
            Self::File(file) => file.is_loaded(),
        }
    }

    pub fn row_count(&self) -> u32 {
        match self {
            Self::Memory { rows, .. } => rows.len(),
            Self::File(file) => file.name.rows,
        }
    }

    /// `None` for a segment in memory.
    pub fn name(&self) -> Option<SegmentName> {
        match self {
            Self::Memory { .. } => None,
            Self::File(file) => Some(file.name),
        }
    }

    /// `None` for a segment in memory.
    pub fn id(&self) -> Option<SegmentId> {
        match self {
            Self::Memory { .. } => None,
            Self::File(file) => Some(file.id()),
        }
    }

    pub fn is_compressed(&self) -> bool {
        self.name().is_some_and(|name| name.is_compressed)
    }

    /// Reads all of a stored segment again, to compare it with its checksum.
    pub fn verify(&self) -> Result<()> {
        match self {
            Self::Memory { .. } => Ok(()),
            Self::File(file) => file.verified_bytes().map(drop),
        }
    }

    /// The size of its rows before compression.
    pub fn data_bytes(&self) -> u64 {
        let in_memory = self.heap_bytes() as u64;
        self.name().map_or(in_memory, |name| name.data_bytes)
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File(_))
    }

    /// Whether most of its file is of segments that nothing holds. It may block.
    pub fn is_in_sparse_file(&self) -> bool {
        let bytes = match self {
            Self::Memory { .. } => None,
            Self::File(stored) => stored.file.held_and_unheld_bytes(),
        };
        bytes.is_some_and(|(held, unheld)| held < unheld)
    }

    pub fn damage(&self) -> Option<&Error> {
        match self {
            Self::Memory { .. } => None,
            Self::File(file) => file.damage(),
        }
    }

    pub fn file_bytes(&self) -> u64 {
        self.name().map_or(0, |name| name.bytes)
    }

    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Memory { bytes, .. } => *bytes,
            Self::File(_) => 0,
        }
    }

    /// [`Self::heap_bytes`], and what the arrays and their fields take besides.
    pub fn footprint(&self) -> usize {
        match self {
            Self::Memory { rows, bytes } => bytes + 2 * overhead_bytes(rows.batch()),
            Self::File(_) => 0,
        }
    }
}
