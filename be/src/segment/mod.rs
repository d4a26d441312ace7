//! Segments: immutable batches of rows, in memory or in a file, sorted by key, then TSO, then LSN.
//!
//! Staged writes, data parts and binlog runs all keep their rows in segments, so a staged file can
//! become table data without being copied. A secondary index is a segment too, in its own order. A
//! [`Segment`] is a cheap handle. Loading it gives [`SegmentRows`], and the [`SegmentStore`] writes
//! and deletes the files.
//!
//! A segment names its columns by id, and keeps the types that it was written with. Readers ask for
//! a column as the table now defines it, and get it cast or backfilled. So an ALTER rewrites no
//! file.

mod budget;
mod column_cache;
mod columns;
mod compressed;
mod gather;
mod index;
mod integers;
mod ipc;
mod keys;
mod row_ref;
mod rows;
mod sample;
mod store;
mod stored;
mod zone_map;

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use bytes::Bytes;
use freshet_env::memory::batch_bytes;
use freshet_env::memory::overhead_bytes;
use freshet_types::{Error, Result};
use serde::{Deserialize, Serialize};

pub use budget::BatchBudget;
pub use columns::{stored_batch, with_tsos};
pub use gather::RowGather;
pub use index::{index_batch, indexed_rows};
pub use keys::{KeyColumns, SPARSE_ROWS_MIN};
pub use row_ref::{RowRef, merge_by_key};
pub use rows::{SegmentRows, read_intact};
pub use sample::sampled_rows;
pub use store::{LARGE_SEGMENT_BYTES, SegmentStore};
pub use stored::{FileMapping, SegmentId, SegmentName, StoredSegment};
pub use zone_map::ZoneMap;

/// The cap on every buffer, whatever the settings say. A segment stays within twice this size,
/// which keeps the 32-bit offsets of its text columns from overflowing.
pub const BUFFER_BYTES_MAX: usize = 256 << 20;
/// The size to which buffers shrink while memory is tight.
pub const TIGHT_BUFFER_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub enum Segment {
    Memory {
        rows: Arc<SegmentRows>,
        bytes: usize,
    },
    File(Arc<StoredSegment>),
}

/// A segment as it appears in a log record or a tablet transfer: its rows, or the name of its file.
#[derive(Serialize, Deserialize)]
pub enum PackedSegment {
    Ipc(Bytes),
    File(SegmentName),
}

impl Segment {
    pub fn pack(&self) -> Result<PackedSegment> {
        Ok(match self {
            Self::File(file) => PackedSegment::File(file.name),
            Self::Memory { rows, .. } => {
                let mut bytes = Vec::new();
                ipc::write(rows.batch(), &mut bytes)?;
                PackedSegment::Ipc(bytes.into())
            }
        })
    }

    /// Decodes a segment that was packed with its rows. The caller must have verified their
    /// checksum.
    pub fn from_ipc(bytes: &[u8]) -> Result<Self> {
        let aligned = Buffer::from_slice_ref(bytes);
        Ok(Self::in_memory(ipc::read_verified(&aligned)?))
    }

    pub fn in_memory(batch: RecordBatch) -> Self {
        Self::Memory {
            bytes: batch_bytes(&batch),
            rows: Arc::new(SegmentRows::new(batch, None)),
        }
    }

    /// Returns the rows. It blocks unless the segment is already loaded.
    pub fn rows(&self) -> Result<Arc<SegmentRows>> {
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

    /// Returns `None` for a segment in memory.
    pub fn name(&self) -> Option<SegmentName> {
        match self {
            Self::Memory { .. } => None,
            Self::File(file) => Some(file.name),
        }
    }

    /// Returns `None` for a segment in memory.
    pub fn id(&self) -> Option<SegmentId> {
        match self {
            Self::Memory { .. } => None,
            Self::File(file) => Some(file.id()),
        }
    }

    pub fn is_compressed(&self) -> bool {
        self.name().is_some_and(|name| name.is_compressed)
    }

    /// Reads all of a stored segment from its file again, and compares it with its checksum.
    pub fn verify(&self) -> Result<()> {
        match self {
            Self::Memory { .. } => Ok(()),
            Self::File(file) => file.verified_bytes().map(drop),
        }
    }

    /// The size of the rows before compression.
    pub fn data_bytes(&self) -> u64 {
        let in_memory = self.heap_bytes() as u64;
        self.name().map_or(in_memory, |name| name.data_bytes)
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File(_))
    }

    /// Whether most of the segment's file is taken up by segments that are no longer used. It may
    /// block.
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

    /// [`Self::heap_bytes`] plus the overhead of the arrays and their fields.
    pub fn footprint(&self) -> usize {
        match self {
            Self::Memory { rows, bytes } => bytes + 2 * overhead_bytes(rows.batch()),
            Self::File(_) => 0,
        }
    }
}
