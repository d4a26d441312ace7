//! A staged write, and its form in the log.

use std::collections::BTreeMap;

use bytes::Bytes;
use freshet_api::backend::WriteKind;
use freshet_env::durable::Format;
use freshet_types::{Result, TabletId, Tso, WriteId};
use serde::{Deserialize, Serialize};

use super::StagedWrite;
use crate::segment::{Packed, Segment, SegmentStore};

const RECORD: Format = Format {
    name: "log record",
    tag: *b"FLOG",
    version: 2,
};

pub enum LogRecord {
    /// Replaces any earlier record of the same write.
    Staged(StagedWrite),
    Aborted(Vec<WriteId>),
}

#[derive(Serialize, Deserialize)]
enum Stored {
    Staged {
        id: WriteId,
        deadline: Tso,
        kind: WriteKind,
        runs: Vec<(TabletId, Packed)>,
    },
    Aborted(Vec<WriteId>),
}

impl LogRecord {
    pub fn encode_staged(write: &StagedWrite) -> Result<Bytes> {
        let mut runs = Vec::new();
        for (tablet, share) in &write.shares {
            for run in share {
                runs.push((*tablet, run.pack()?));
            }
        }
        let mut record = RECORD.encode(&Stored::Staged {
            id: write.id,
            deadline: write.deadline,
            kind: write.kind.clone(),
            runs,
        });
        // It is held until a checkpoint.
        record.shrink_to_fit();
        Ok(record.into())
    }

    pub fn encode_aborted(writes: Vec<WriteId>) -> Bytes {
        RECORD.encode(&Stored::Aborted(writes)).into()
    }

    /// Leaves out every share but that of `only`, if it is given.
    pub fn decode(record: &[u8], only: Option<TabletId>, segments: &SegmentStore) -> Result<Self> {
        match RECORD.decode(record)? {
            Stored::Aborted(writes) => Ok(Self::Aborted(writes)),
            Stored::Staged {
                id,
                deadline,
                kind,
                runs,
            } => {
                let mut shares = BTreeMap::<_, Vec<_>>::new();
                let is_wanted = |(tablet, _): &(_, _)| only.is_none_or(|only| only == *tablet);
                for (tablet, run) in runs.into_iter().filter(is_wanted) {
                    shares.entry(tablet).or_default().push(match run {
                        Packed::File(name) => segments.named(name),
                        Packed::Ipc(bytes) => Segment::from_ipc(&bytes)?,
                    });
                }
                Ok(Self::Staged(StagedWrite {
                    id,
                    deadline,
                    kind,
                    shares,
                }))
            }
        }
    }
}
