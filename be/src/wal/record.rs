//! The records of the write-ahead log, and their stored format.

use std::collections::BTreeMap;

use bytes::Bytes;
use freshet_api::backend::WriteKind;
use freshet_env::durable::StoredFormat;
use freshet_types::{Result, TabletId, Tso, WriteId};
use serde::{Deserialize, Serialize};

use super::StagedRows;
use crate::segment::{PackedSegment, Segment, SegmentStore};

const RECORD: StoredFormat = StoredFormat {
    name: "log record",
    tag: *b"FLOG",
    version: 2,
};

pub enum WalRecord {
    /// Supersedes any earlier record of the same write.
    Staged(StagedRows),
    Aborted(Vec<WriteId>),
}

#[derive(Serialize, Deserialize)]
enum StoredWalRecord {
    Staged {
        id: WriteId,
        deadline: Tso,
        kind: WriteKind,
        runs: Vec<(TabletId, PackedSegment)>,
    },
    Aborted(Vec<WriteId>),
}

impl WalRecord {
    pub fn encode_staged(write: &StagedRows) -> Result<Bytes> {
        let mut runs = Vec::new();
        for (tablet, fragment) in &write.fragments {
            for run in fragment {
                runs.push((*tablet, run.pack()?));
            }
        }
        let mut record = RECORD.encode(&StoredWalRecord::Staged {
            id: write.id,
            deadline: write.deadline,
            kind: write.kind.clone(),
            runs,
        });
        // The record stays in memory until a checkpoint, so spare capacity would be wasted.
        record.shrink_to_fit();
        Ok(record.into())
    }

    pub fn encode_aborted(writes: Vec<WriteId>) -> Bytes {
        RECORD.encode(&StoredWalRecord::Aborted(writes)).into()
    }

    /// Decodes a record. If `only` is given, the fragments of all other tablets are skipped.
    pub fn decode(record: &[u8], only: Option<TabletId>, segments: &SegmentStore) -> Result<Self> {
        match RECORD.decode(record)? {
            StoredWalRecord::Aborted(writes) => Ok(Self::Aborted(writes)),
            StoredWalRecord::Staged {
                id,
                deadline,
                kind,
                runs,
            } => {
                let mut fragments = BTreeMap::<_, Vec<_>>::new();
                let is_wanted = |(tablet, _): &(_, _)| only.is_none_or(|only| only == *tablet);
                for (tablet, run) in runs.into_iter().filter(is_wanted) {
                    fragments.entry(tablet).or_default().push(match run {
                        PackedSegment::File(name) => segments.named(name),
                        PackedSegment::Ipc(bytes) => Segment::from_ipc(&bytes)?,
                    });
                }
                Ok(Self::Staged(StagedRows {
                    id,
                    deadline,
                    kind,
                    fragments,
                }))
            }
        }
    }
}
