//! Creating, altering and dropping a stream, and turning it stale.

use std::sync::Arc;

use freshet_types::{Result, StreamId, TableId, bail};

use super::offset::{StreamOffset, StreamPosition};
use super::stream::{OnTruncate, Stream};
use crate::state::MetaState;
use crate::state::catalog::CatalogObject;

impl MetaState {
    pub(crate) fn create_stream(&mut self, stream: &Arc<Stream>) -> Result<()> {
        self.claim_name(
            stream.database,
            &stream.name,
            CatalogObject::Stream(stream.id),
        )?;
        for partition in &self.table(stream.table)?.clone().partitions {
            let offset = StreamOffset {
                position: match stream.show_initial_rows {
                    true => StreamPosition::InitialRowsPending,
                    false => StreamPosition::caught_up(self.head(partition)),
                },
                ..StreamOffset::default()
            };
            self.offsets.insert((stream.id, partition.id), offset);
        }
        self.insert_stream(stream.clone());
        self.index_stream(stream.id);
        Ok(())
    }

    pub(crate) fn set_on_truncate(&mut self, id: StreamId, on_truncate: OnTruncate) -> Result<()> {
        let stream = self.stream(id)?;
        let is_sent = self
            .unconsumed_retired_partitions(stream)
            .any(|it| self.offset(id, it.partition.id).delivered.is_some());
        // An unacknowledged batch must be sent again unchanged, and `on_truncate` decides which
        // rows it has.
        if stream.on_truncate != Some(on_truncate) && is_sent {
            bail!(
                Invalid,
                "Stream '{}' has sent a batch with a truncation in it, which is not acknowledged \
                 yet. Consume that batch before changing on_truncate",
                stream.name
            );
        }
        self.stream_mut(id)?.on_truncate = Some(on_truncate);
        Ok(())
    }

    pub(crate) fn discard_stream(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.remove(&id) {
            self.backlog_index.forget_stream(stream.table, id);
            if (self.materialized_view(stream.table)).is_some_and(|it| it.stream == Some(id)) {
                self.discard_table(stream.table);
            }
        }
        self.whole_consumptions.remove(&id);
        for (partition, _) in self.clone().offsets_of(id) {
            self.offsets.remove(&(id, partition));
        }
    }

    /// Marks a stream as stale, which voids its open batches. The stream may be in the recycle bin.
    pub(crate) fn turn_stale(&mut self, id: StreamId, reason: String) {
        let stream = Arc::make_mut(&mut self.streams[&id]);
        stream.generation += 1;
        stream.stale = Some(reason);
    }

    /// Turns stale the table's streams that have `on_truncate = stale`. `cause` names the
    /// statements that may have removed the rows.
    pub(crate) fn turn_stale_on_truncate(&mut self, table: TableId, cause: &str) {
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
