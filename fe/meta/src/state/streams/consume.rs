//! Consuming a batch of a stream: moving its offsets in a commit, and recording that the batch was
//! sent to a client that has yet to acknowledge it.
//!
//! An offset moves by compare-and-set. The commit names where the batch began, and is refused if
//! the offset is no longer there, so two consumers never both commit the same changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_types::{ClusterVersion, Error, PartitionId, Result, StreamId, bail, error};
use serde::{Deserialize, Serialize};

use super::offset::{Position, StreamOffset};
use super::stream::Stream;
use crate::state::State;

/// One batch of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumption {
    pub stream: StreamId,
    /// The stream's, when the batch was read.
    pub generation: u64,
    pub moves: Vec<OffsetMove>,
    /// The batch is its partitions' whole rows, so it revives a stale stream.
    pub resets: bool,
    /// It stands for the whole table, so also for partitions that were added after it was read.
    pub resets_all: bool,
    /// The partitions that its PARTITION clauses named, in lower case. `None` is the whole stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetMove {
    pub partition: PartitionId,
    pub from: Position,
    pub to: Position,
}

impl State {
    /// Fails as a commit would if another consumer has taken this batch.
    pub fn check_unconsumed(&self, consumption: &Consumption) -> Result<()> {
        self.clone().consume(consumption).map(drop)
    }

    /// Moves a stream's offsets. Returns false if the batch holds changes of a partition that is
    /// gone: its offset went with it, so another consumer may have taken the same changes.
    pub(crate) fn consume(&mut self, consumption: &Consumption) -> Result<bool> {
        let stream = self.consumed_stream(consumption)?;
        if consumption.resets && stream.stale.is_some() {
            self.stream_mut(stream.id)?.stale = None;
        }
        let live = self.live_partitions(&stream);
        if consumption.resets_all {
            // The reset would replace what was consumed of them, and they would not be sent again.
            let read: BTreeSet<_> = consumption.moves.iter().map(|it| it.partition).collect();
            let mut added = self
                .offsets_of(stream.id)
                .filter(|(id, _)| !read.contains(id));
            if added.any(|(_, offset)| offset.position.tso().is_some()) {
                return Err(already_consumed(&stream));
            }
        }
        for offset_move in &consumption.moves {
            let key = (stream.id, offset_move.partition);
            let retired = self.retired_partition(stream.table, offset_move.partition);
            let removal = retired.map(|retired| retired.at);
            if !live.contains(&offset_move.partition) && !self.offsets.contains_key(&key) {
                // A stale stream holds no retired partition, so a reset may have missed its deletes.
                let misses_deletes = consumption.resets
                    && offset_move.to.tso().is_some()
                    && self.cluster_version() >= ClusterVersion::V2;
                match (offset_move.is_empty() && !misses_deletes, removal) {
                    (true, _) => continue,
                    (false, Some(_)) => return Err(already_consumed(&stream)),
                    (false, None) => return Ok(false),
                }
            }
            let old = self.offset(stream.id, offset_move.partition);
            if old.position.tso() != offset_move.from.tso() {
                return Err(already_consumed(&stream));
            }
            // The client that was sent another batch would miss the changes that undo it.
            if !consumption.resets && offset_move.differs_from_delivered(old) {
                return Err(sent_to_another(&stream));
            }
            if removal.is_some() && offset_move.to.tso() >= removal {
                self.offsets.remove(&key);
                continue;
            }
            let offset = StreamOffset {
                position: offset_move.to,
                consumed_by: Some(self.last_tso()),
                delivered: old
                    .delivered
                    .filter(|_| offset_move.is_empty() && !consumption.resets),
            };
            self.offsets.insert(key, offset);
        }
        // Whole rows hold back no record, so those that followed them may have gone since the read.
        let mut moves = consumption.moves.iter();
        if consumption.resets || moves.any(|it| it.from == Position::OwesInitialRows) {
            self.turn_stale_if_records_lost(stream.id);
        }
        Ok(true)
    }

    /// It is refused if the batch has been consumed, or another one has been sent in its place.
    pub(crate) fn record_delivery(&mut self, batch: &Consumption) -> Result<()> {
        let stream = self.consumed_stream(batch)?;
        let live = self.live_partitions(&stream);
        for offset_move in batch
            .moves
            .iter()
            .filter(|offset_move| !offset_move.is_empty())
        {
            let key = (stream.id, offset_move.partition);
            let old = self.offset(stream.id, offset_move.partition);
            let exists = live.contains(&offset_move.partition) || self.offsets.contains_key(&key);
            if !exists || old.position.tso() != offset_move.from.tso() {
                return Err(already_consumed(&stream));
            }
            if offset_move.differs_from_delivered(old) {
                return Err(sent_to_another(&stream));
            }
            let delivered = offset_move.to.tso();
            self.offsets.insert(key, StreamOffset { delivered, ..old });
        }
        self.turn_stale_if_records_lost(stream.id);
        Ok(())
    }

    fn consumed_stream(&self, consumption: &Consumption) -> Result<Arc<Stream>> {
        let stream = self.stream(consumption.stream)?;
        if stream.generation != consumption.generation {
            bail!(
                Conflict,
                "Stream '{}' was moved by SEEK or turned stale after its batch was read, so the \
                 transaction was rolled back",
                stream.name
            );
        }
        Ok(stream.clone())
    }

    fn live_partitions(&self, stream: &Stream) -> BTreeSet<PartitionId> {
        let table = self.tables.get(&stream.table);
        let partitions = table.iter().flat_map(|table| &table.partitions);
        partitions.map(|partition| partition.id).collect()
    }
}

impl OffsetMove {
    /// Whether it passes no commit.
    pub fn is_empty(&self) -> bool {
        self.from.tso() == self.to.tso()
    }

    /// Whether it passes other commits than a batch that was sent and not acknowledged.
    fn differs_from_delivered(&self, offset: StreamOffset) -> bool {
        !self.is_empty() && offset.delivered.is_some() && offset.delivered != self.to.tso()
    }
}

fn sent_to_another(stream: &Stream) -> Error {
    error!(
        Conflict,
        "Stream '{}' has just sent its batch to another consumer; try restarting transaction",
        stream.name
    )
}

fn already_consumed(stream: &Stream) -> Error {
    error!(
        Conflict,
        "Stream '{}': target offset already consumed by another transaction, so this one was rolled \
         back",
        stream.name
    )
}
