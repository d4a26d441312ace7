//! Consuming a batch of a stream: moving its offsets in a commit, and recording that the batch was
//! sent to a client that has yet to acknowledge it.
//!
//! An offset moves by compare-and-set. The commit names where the batch began, and is refused if
//! the offset is no longer there, so two consumers never both commit the same changes.
//!
//! That holds for a partition in which the batch is empty too, because a consumer may act on the
//! absence of changes. A batch of the whole stream need not list such partitions: it names the TSO
//! at which it was read, and is refused if one of their offsets has moved past that.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_types::{ClusterVersion, Error, PartitionId, Result, StreamId, Tso, bail, error};
use serde::{Deserialize, Serialize};

use super::offset::{StreamOffset, StreamPosition};
use super::progress::WholeConsumption;
use super::stream::Stream;
use crate::state::MetaState;

/// One batch of a stream, as the offset moves that consuming it makes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamConsumption {
    pub stream: StreamId,
    /// The stream's generation when the batch was read.
    pub generation: u64,
    pub moves: Vec<OffsetMove>,
    /// If set, the batch also consumes every partition that the table had at this TSO and that
    /// `moves` leaves out. The stream was caught up in those. A reset never leaves any out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub whole_at: Option<Tso>,
    /// Whether the batch is a reset: all the current rows of its partitions, rather than their
    /// changes. A reset makes a stale stream usable again.
    pub resets: bool,
    /// Whether the reset covers the whole table, and so also any partition added after it was read.
    pub resets_all: bool,
    /// The partitions that the read's PARTITION clauses named, in lower case. `None` means the
    /// whole stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named: Option<BTreeSet<String>>,
}

/// Moves a stream's offset in one partition, provided that it is still at `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffsetMove {
    pub partition: PartitionId,
    pub from: StreamPosition,
    pub to: StreamPosition,
}

impl MetaState {
    /// Fails, as the commit would, if another consumer has already consumed this batch.
    pub fn check_unconsumed(&self, consumption: &StreamConsumption) -> Result<()> {
        self.clone().consume(consumption).map(drop)
    }

    /// Moves a stream's offsets, or fails with a conflict if another consumer moved them first.
    ///
    /// Returns false if the batch holds changes of a partition that is gone. The offset went with
    /// the partition, so there is no way to tell whether another consumer took the same changes.
    pub(crate) fn consume(&mut self, consumption: &StreamConsumption) -> Result<bool> {
        let stream = self.consumed_stream(consumption)?;
        if consumption.resets && stream.stale.is_some() {
            self.stream_mut(stream.id)?.stale = None;
        }
        if consumption.resets_all {
            // Another consumer may have consumed a partition that this reset did not read. The
            // reset would replace those changes at the target, and they would not be sent again.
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
            if !self.has_offset(&stream, offset_move.partition) {
                // A stale stream does not keep a retired partition from being dropped, so a reset
                // may have missed that partition's deletes.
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
            // A client that was sent a different batch would miss the changes that undo it.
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
        if let Some(read_at) = consumption.whole_at {
            self.consume_unlisted(&stream, read_at)?;
        }
        self.advance_mark(stream.id, consumption.moves.iter().map(|it| it.partition));
        // A stream that reads current rows does not hold back retention, so the records after those
        // rows may have been purged since the read.
        let mut moves = consumption.moves.iter();
        if consumption.resets || moves.any(|it| it.from == StreamPosition::InitialRowsPending) {
            self.turn_stale_if_records_lost(stream.id);
        }
        Ok(true)
    }

    /// Records where a batch ends before it is sent to a client. Fails if the batch has been
    /// consumed, or if a different one has been sent in its place.
    pub(crate) fn record_delivery(&mut self, batch: &StreamConsumption) -> Result<()> {
        let stream = self.consumed_stream(batch)?;
        for offset_move in batch
            .moves
            .iter()
            .filter(|offset_move| !offset_move.is_empty())
        {
            let key = (stream.id, offset_move.partition);
            let old = self.offset(stream.id, offset_move.partition);
            let exists = self.has_offset(&stream, offset_move.partition);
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

    fn consumed_stream(&self, consumption: &StreamConsumption) -> Result<Arc<Stream>> {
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

    /// Consumes the partitions in which the stream was caught up at `read_at`. Another consumer has
    /// taken later changes from one of them exactly if its offset is now past that TSO.
    fn consume_unlisted(&mut self, stream: &Stream, read_at: Tso) -> Result<()> {
        if self.backlog_index.mark(stream.table, stream.id) > read_at
            && let Some(table) = self.tables.get(&stream.table)
        {
            let offsets = self.offsets_of(stream.id);
            let passed = offsets.filter(|(_, offset)| offset.position.tso() > Some(read_at));
            let mut passed = passed.filter_map(|(id, _)| match table.partitions.position_of(id) {
                Some(position) => Some(&table.partitions[position]),
                None => Some(&self.retired_partition(table.id, id)?.partition),
            });
            if passed.any(|partition| self.was_created_by(partition, read_at)) {
                return Err(already_consumed(stream));
            }
        }
        let earlier = self.whole_consumptions.get(&stream.id);
        let whole = WholeConsumption {
            committed: self.last_tso(),
            read_at: earlier.map_or(read_at, |earlier| earlier.read_at.max(read_at)),
        };
        self.whole_consumptions.insert(stream.id, whole);
        Ok(())
    }

    /// Whether a partition is in the stream's table, or is retired and not yet consumed.
    fn has_offset(&self, stream: &Stream, partition: PartitionId) -> bool {
        let table = self.tables.get(&stream.table);
        self.offsets.contains_key(&(stream.id, partition))
            || table.is_some_and(|table| table.partitions.position_of(partition).is_some())
    }
}

impl OffsetMove {
    /// Whether the move passes over no commit.
    pub fn is_empty(&self) -> bool {
        self.from.tso() == self.to.tso()
    }

    /// Whether the move ends somewhere other than a batch that was sent and not acknowledged.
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
