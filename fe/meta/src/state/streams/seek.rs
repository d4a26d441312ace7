//! SEEK, which moves all of a stream's offsets to one version without consuming anything.

use freshet_types::{Result, StreamId, Tso, bail};
use serde::{Deserialize, Serialize};

use super::offset::{StreamOffset, StreamPosition};
use crate::state::MetaState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SeekTarget {
    Earliest,
    Latest,
    Version(Tso),
}

impl MetaState {
    pub(crate) fn seek(&mut self, id: StreamId, point: SeekTarget) -> Result<()> {
        let table = self.table(self.stream(id)?.table)?.clone();
        let tso = match point {
            SeekTarget::Earliest => table.earliest_version,
            SeekTarget::Latest => Some(Tso::MAX),
            // Retention may have passed this version since the statement checked it.
            SeekTarget::Version(tso) if Some(tso) < table.earliest_version => bail!(
                Conflict,
                "Version {tso} is before the earliest version of table '{}'",
                table.name
            ),
            SeekTarget::Version(tso) => Some(tso),
        };
        let before = self.clone();
        for partition in before.binlog_partitions(&table) {
            let offset = StreamOffset {
                position: StreamPosition::caught_up(tso.min(self.head(partition))),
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
        self.index_stream(id);
        Ok(())
    }
}
