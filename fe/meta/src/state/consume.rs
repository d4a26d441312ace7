//! Moving a stream's offsets, and noting a batch that has been sent but not yet acknowledged.

use std::collections::BTreeSet;
use std::sync::Arc;

use freshet_types::{ClusterVersion, Error, PartitionId, Result, bail, error};

use super::{Consumption, Offset, OffsetMove, Position, State, Stream};

impl State {
    /// Fails as a commit would if another consumer has taken this batch.
    pub fn check_unconsumed(&self, consumption: &Consumption) -> Result<()> {
        self.clone().consume(consumption).map(drop)
    }

    /// Moves a stream's offsets. Returns false if the batch holds changes of a partition that is
    /// gone: its offset went with it, so another consumer may have taken the same changes.
    pub(super) fn consume(&mut self, consumption: &Consumption) -> Result<bool> {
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
                return Err(taken(&stream));
            }
        }
        for step in &consumption.moves {
            let key = (stream.id, step.partition);
            let retired = self.retired_partition(stream.table, step.partition);
            let removal = retired.map(|retired| retired.at);
            if !live.contains(&step.partition) && !self.offsets.contains_key(&key) {
                // A stale stream holds no retired partition, so a reset may have missed its deletes.
                let misses_deletes = consumption.resets
                    && step.to.tso().is_some()
                    && self.cluster_version() >= ClusterVersion::V2;
                match (step.is_empty() && !misses_deletes, removal) {
                    (true, _) => continue,
                    (false, Some(_)) => return Err(taken(&stream)),
                    (false, None) => return Ok(false),
                }
            }
            let old = self.offset(stream.id, step.partition);
            if old.position.tso() != step.from.tso() {
                return Err(taken(&stream));
            }
            // The client that was sent another batch would miss the changes that undo it.
            if !consumption.resets && step.differs_from_delivered(old) {
                return Err(sent_to_another(&stream));
            }
            if removal.is_some() && step.to.tso() >= removal {
                self.offsets.remove(&key);
                continue;
            }
            let offset = Offset {
                position: step.to,
                consumed_by: Some(self.last_tso()),
                delivered: old
                    .delivered
                    .filter(|_| step.is_empty() && !consumption.resets),
            };
            self.offsets.insert(key, offset);
        }
        // Whole rows hold back no record, so those that followed them may have gone since the read.
        let mut moves = consumption.moves.iter();
        if consumption.resets || moves.any(|it| it.from == Position::OwesInitialRows) {
            self.note_lost_records(stream.id);
        }
        Ok(true)
    }

    /// It is refused if the batch has been consumed, or another one has been sent in its place.
    pub(super) fn record_delivery(&mut self, batch: &Consumption) -> Result<()> {
        let stream = self.consumed_stream(batch)?;
        let live = self.live_partitions(&stream);
        for step in batch.moves.iter().filter(|step| !step.is_empty()) {
            let key = (stream.id, step.partition);
            let old = self.offset(stream.id, step.partition);
            let exists = live.contains(&step.partition) || self.offsets.contains_key(&key);
            if !exists || old.position.tso() != step.from.tso() {
                return Err(taken(&stream));
            }
            if step.differs_from_delivered(old) {
                return Err(sent_to_another(&stream));
            }
            let delivered = step.to.tso();
            self.offsets.insert(key, Offset { delivered, ..old });
        }
        self.note_lost_records(stream.id);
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
    fn differs_from_delivered(&self, offset: Offset) -> bool {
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

fn taken(stream: &Stream) -> Error {
    error!(
        Conflict,
        "Stream '{}': target offset already consumed by another transaction, so this one was rolled \
         back",
        stream.name
    )
}
