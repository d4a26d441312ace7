//! What happens to a stream other than being consumed: it is moved, or it turns stale.

use std::sync::Arc;

use freshet_types::{Result, StreamId, TableId, Tso, bail};
use serde::{Deserialize, Serialize};

use super::{Offset, OnTruncate, Position, State, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SeekPoint {
    Earliest,
    Latest,
    Version(Tso),
}

impl State {
    pub(super) fn stream_mut(&mut self, id: StreamId) -> Result<&mut Stream> {
        self.stream(id)?;
        Ok(Arc::make_mut(&mut self.streams[&id]))
    }

    pub(super) fn seek(&mut self, id: StreamId, point: SeekPoint) -> Result<()> {
        let table = self.table(self.stream(id)?.table)?.clone();
        let tso = match point {
            SeekPoint::Earliest => table.earliest_version,
            SeekPoint::Latest => Some(Tso::MAX),
            // Clean-up may have passed the point since the statement checked it.
            SeekPoint::Version(tso) if Some(tso) < table.earliest_version => bail!(
                Conflict,
                "Version {tso} is before the earliest version of table '{}'",
                table.name
            ),
            SeekPoint::Version(tso) => Some(tso),
        };
        let before = self.clone();
        for partition in before.binlog_partitions(&table) {
            let offset = Offset {
                position: Position::caught_up(tso.min(self.head(partition))),
                delivered: None,
                ..self.offset(id, partition.id)
            };
            match self.retired_partition(table.id, partition.id) {
                Some(retired) if Some(retired.at) <= tso => {
                    self.offsets.remove(&(id, partition.id))
                }
                _ => self.offsets.insert((id, partition.id), offset),
            };
        }
        let stream = self.stream_mut(id)?;
        stream.generation += 1;
        stream.stale = None;
        Ok(())
    }

    /// The stream may be in the recycle bin.
    pub(super) fn turn_stale(&mut self, id: StreamId, reason: String) {
        let stream = Arc::make_mut(&mut self.streams[&id]);
        stream.generation += 1;
        stream.stale = Some(reason);
    }

    /// `cause` names the statements that can have taken the table's rows away.
    pub(super) fn note_truncation(&mut self, table: TableId, cause: &str) {
        for stream in self.clone().all_streams_on(table) {
            if stream.on_truncate() == OnTruncate::Stale {
                self.turn_stale(
                    stream.id,
                    format!("The base table was truncated by {cause}"),
                );
            }
        }
    }
}
