//! Creates, alters and drops streams.

use anyhow::Result;
use rand::seq::IteratorRandom;

use super::World;
use super::reference::{Id, Mode, OnTruncate, Partition, Progress, Stream};

pub const STREAMS_MAX: usize = 6;

impl World<'_> {
    /// On a table without row binlog, turns that on instead.
    pub fn create_stream(&mut self, table: Id) -> Result<()> {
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
        let mode = match self.table(table).remembers_the_past() {
            true if self.chance(0.4) => Mode::MinDelta,
            true => self.pick(&Mode::ALL),
            false => Mode::AppendOnly,
        };
        let (initial_rows, on_truncate) = (self.chance(0.4), self.pick_on_truncate());
        let mut properties = format!(
            r#""type" = "{}", "show_initial_rows" = "{initial_rows}""#,
            mode.name()
        );
        if on_truncate != OnTruncate::Delete {
            properties += &format!(r#", "on_truncate" = "{}""#, on_truncate.name());
        }
        let base = &self.reference.tables[&table];
        self.sessions.execute(&format!(
            "CREATE STREAM s{id} ON TABLE {} PROPERTIES ({properties})",
            base.name
        ))?;
        let start = |partition: &Partition| {
            let owes = initial_rows && partition.is_live();
            let has_no_offset = owes && partition.head() == partition.last_write();
            let progress = Progress {
                offset: if has_no_offset { 0 } else { partition.head() },
                owes_initial_rows: owes,
                ..Progress::default()
            };
            (partition.id, progress)
        };
        let stream = Stream {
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

    pub fn alter_stream(&mut self, table: Id) -> Result<()> {
        let mut streams = self.reference.streams_on(table);
        streams.retain(|id| !self.may_refuse_alter(*id));
        let Some(id) = streams.into_iter().choose(&mut self.random) else {
            return self.create_stream(table);
        };
        let on_truncate = self.pick_on_truncate();
        self.unsettle_readers(id);
        let stream = self.reference.stream_mut(id);
        stream.on_truncate = on_truncate;
        self.sessions.execute(&format!(
            r#"ALTER STREAM {} SET ("on_truncate" = "{}")"#,
            stream.name,
            on_truncate.name()
        ))?;
        self.count("streams altered");
        self.audit(table)
    }

    /// `on_truncate` decides the rows of a batch that must be repeated, if its partition has been removed.
    fn may_refuse_alter(&self, id: Id) -> bool {
        let (stream, table) = self.reference.stream(id);
        stream.progress.iter().any(|(id, progress)| {
            let mut removals = table.partition(*id).removals(progress.offset + 1..);
            progress.delivered.is_some() && removals.next().is_some()
        })
    }

    /// Takes it out of the reference.
    pub fn remove_stream(&mut self, id: Id) -> Stream {
        self.unsettle_readers(id);
        let stream = self.reference.streams.remove(&id);
        stream.expect("the stream exists")
    }

    /// Nothing is promised to a transaction whose stream changes under it.
    fn unsettle_readers(&mut self, stream: Id) {
        for open in self.transactions.iter_mut().flatten() {
            open.undefined |= open.pins.contains_key(&stream);
        }
    }

    fn pick_on_truncate(&mut self) -> OnTruncate {
        use OnTruncate::{Delete, Ignore, Stale};
        self.pick(&[Delete, Delete, Delete, Delete, Ignore, Ignore, Stale])
    }
}
