//! SEEK, which moves all of a stream's offsets to one version without consuming anything.

use freshet_types::{Result, StreamId, Tso, bail};
use serde::{Deserialize, Serialize};

use super::offset::{Position, StreamOffset};
use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SeekPoint {
    Earliest,
    Latest,
    Version(Tso),
}

impl State {
    pub(crate) fn seek(&mut self, id: StreamId, point: SeekPoint) -> Result<()> {
        let table = self.table(self.stream(id)?.table)?.clone();
        let tso = match point {
            SeekPoint::Earliest => table.earliest_version,
            SeekPoint::Latest => Some(Tso::MAX),
            // Retention may have passed this version since the statement checked it.
            SeekPoint::Version(tso) if Some(tso) < table.earliest_version => bail!(
                Conflict,
                "Version {tso} is before the earliest version of table '{}'",
                table.name
            ),
            SeekPoint::Version(tso) => Some(tso),
        };
        let before = self.clone();
        for partition in before.binlog_partitions(&table) {
            let offset = StreamOffset {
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
}
