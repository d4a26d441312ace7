//! Creates, alters and drops streams.

use anyhow::Result;
use rand::seq::IteratorRandom;

use super::ModelTest;
use super::reference::{
    ModelId, ModelOnTruncate, ModelPartition, ModelProgress, ModelStream, ModelStreamType,
};

pub const STREAMS_MAX: usize = 6;

impl ModelTest<'_> {
    /// Creates a stream. If the table has no row binlog, turns that on instead.
    pub fn create_stream(&mut self, table: ModelId) -> Result<()> {
        if self.table(table).binlog.is_none() {
            return self.turn_binlog_on(table);
        }
        while self.reference.streams.len() >= STREAMS_MAX {
            let victim = self.reference.streams.keys().choose(&mut self.random);
            let victim = *victim.expect("there are streams");
            let sql = format!("DROP STREAM {}", self.remove_stream(victim).name);
            self.sessions.execute(&sql)?;
        }
        let id = self.reference.new_id();
        let mode = match self.table(table).has_old_values() {
            true if self.chance(0.4) => ModelStreamType::MinDelta,
            true => self.pick(&ModelStreamType::ALL),
            false => ModelStreamType::AppendOnly,
        };
        let (initial_rows, on_truncate) = (self.chance(0.4), self.pick_on_truncate());
        let mut properties = format!(
            r#""type" = "{}", "show_initial_rows" = "{initial_rows}""#,
            mode.name()
        );
        if on_truncate != ModelOnTruncate::Delete {
            properties += &format!(r#", "on_truncate" = "{}""#, on_truncate.name());
        }
        let base = &self.reference.tables[&table];
        self.sessions.execute(&format!(
            "CREATE STREAM s{id} ON TABLE {} PROPERTIES ({properties})",
            base.name
        ))?;
        let start = |partition: &ModelPartition| {
            let owes = initial_rows && partition.is_live();
            let has_no_offset = owes && partition.head() == partition.last_write();
            let progress = ModelProgress {
                offset: if has_no_offset { 0 } else { partition.head() },
                initial_rows_pending: owes,
                ..ModelProgress::default()
            };
            (partition.id, progress)
        };
        let stream = ModelStream {
            name: format!("s{id}"),
            table,
            mode,
            on_truncate,
            is_stale: false,
            epoch: 0,
            created_after: self.reference.last_commit,
            progress: base.partitions.iter().map(start).collect(),
        };
        self.reference.streams.insert(id, stream);
        Ok(())
    }

    pub fn alter_stream(&mut self, table: ModelId) -> Result<()> {
        let mut streams = self.reference.streams_on(table);
        streams.retain(|id| !self.may_refuse_alter(*id));
        let Some(id) = streams.into_iter().choose(&mut self.random) else {
            return self.create_stream(table);
        };
        let on_truncate = self.pick_on_truncate();
        self.mark_readers_undefined(id);
        let stream = self.reference.stream_mut(id);
        stream.on_truncate = on_truncate;
        self.sessions.execute(&format!(
            r#"ALTER STREAM {} SET ("on_truncate" = "{}")"#,
            stream.name,
            on_truncate.name()
        ))?;
        self.count("streams altered");
        self.compare_in_full(table)
    }

    /// Whether the server may refuse to change `on_truncate`. That property decides the rows of a
    /// batch that awaits repeating, if the batch's partition has had a removal.
    fn may_refuse_alter(&self, id: ModelId) -> bool {
        let (stream, table) = self.reference.stream(id);
        stream.progress.iter().any(|(id, progress)| {
            let mut removals = table.partition(*id).removals(progress.offset + 1..);
            progress.delivered.is_some() && removals.next().is_some()
        })
    }

    /// Removes a stream from the reference, and returns it.
    pub fn remove_stream(&mut self, id: ModelId) -> ModelStream {
        self.mark_readers_undefined(id);
        let stream = self.reference.streams.remove(&id);
        stream.expect("the stream exists")
    }

    /// The outcome of a transaction is undefined once a stream that it has pinned is changed.
    fn mark_readers_undefined(&mut self, stream: ModelId) {
        for open in self.transactions.iter_mut().flatten() {
            open.undefined |= open.pins.contains_key(&stream);
        }
    }

    fn pick_on_truncate(&mut self) -> ModelOnTruncate {
        use ModelOnTruncate::{Delete, Ignore, Stale};
        self.pick(&[Delete, Delete, Delete, Delete, Ignore, Ignore, Stale])
    }
}
