//! How far a stream has consumed each partition of its table.

use freshet_types::{PartitionId, StreamId, TableId, Tso};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;

/// How far a stream has consumed one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamOffset {
    pub position: StreamPosition,
    /// The last commit whose batch listed the partition, even if it had no records there.
    pub consumed_by: Option<Tso>,
    /// The end of a batch that was sent to a client and has not been acknowledged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivered: Option<Tso>,
}

impl StreamOffset {
    /// The TSO after which the stream needs the partition's records. It is `None` if the stream has
    /// pending initial rows and has not sent them, since it will read the table as it is then.
    pub fn start(self) -> Option<Tso> {
        match self.position {
            StreamPosition::Start => Some(Tso::ZERO),
            StreamPosition::InitialRowsPending => self.delivered,
            StreamPosition::At(tso) => Some(tso),
        }
    }
}

/// Where a stream's next batch begins in one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamPosition {
    /// The next batch begins at the partition's first record.
    #[default]
    Start,
    /// The next batch is the partition's current rows.
    #[serde(rename = "OwesInitialRows")]
    InitialRowsPending,
    /// The next batch is the records after this TSO.
    At(Tso),
}

impl StreamPosition {
    /// The position of a stream that has consumed a partition up to `head`.
    pub fn caught_up(head: Option<Tso>) -> Self {
        head.map_or(Self::Start, Self::At)
    }

    pub fn tso(self) -> Option<Tso> {
        match self {
            Self::At(tso) => Some(tso),
            Self::Start | Self::InitialRowsPending => None,
        }
    }
}

impl MetaState {
    pub fn offset(&self, stream: StreamId, partition: PartitionId) -> StreamOffset {
        let offset = self.offsets.get(&(stream, partition));
        offset.copied().unwrap_or_default()
    }

    /// A stream's stored offsets. A partition that was added after the stream has none until the
    /// first batch that lists it is consumed.
    pub(crate) fn offsets_of(
        &self,
        stream: StreamId,
    ) -> impl Iterator<Item = (PartitionId, &StreamOffset)> {
        let keys = (stream, PartitionId(0))..=(stream, PartitionId(u64::MAX));
        self.offsets
            .range(keys)
            .map(|(key, offset)| (key.1, offset))
    }

    pub(crate) fn forget_offsets(&mut self, table: TableId, partition: PartitionId) {
        for stream in self.backlog_index.clone().streams_on(table) {
            self.offsets.remove(&(stream, partition));
            self.backlog_index.set_behind(stream, partition, false);
        }
    }
}
