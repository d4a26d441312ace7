//! Runs compaction, which must change no answer, and retention, which must purge only the records
//! that no stream needs.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::ModelTest;
use super::reference::{CommitNumber, ModelId};

const SHORT_TTL: Duration = Duration::from_secs(1);
const LONG_TTL: Duration = Duration::from_secs(86_400);
const CLOCK_MARGIN: Duration = Duration::from_millis(20);

impl ModelTest<'_> {
    /// Other sessions' transactions stay open, and must go on reading what they could before.
    pub fn compact(&mut self) -> Result<()> {
        let table = self.pick_table(|_| true).expect("there are tables");
        if self.table(table).binlog.is_some() && self.chance(0.6) {
            self.purge_binlog(table)?;
        } else {
            self.run_compaction(table)?;
        }
        self.compare_in_full(table)
    }

    /// Purges the table's binlog by shortening its TTL for a moment. No commit runs under the short
    /// TTL, so no delete sign expires.
    fn purge_binlog(&mut self, table: ModelId) -> Result<()> {
        self.learn_tsos(table)?;
        let commits = self.recorded_commits(table);
        let [least, most] = self
            .first_needed(table)
            .map(|wanted| commits.partition_point(|commit| *commit < wanted));
        if most == 0 {
            return self.run_compaction(table);
        }
        self.set_ttl(table, SHORT_TTL)?;
        thread::sleep(SHORT_TTL + CLOCK_MARGIN);
        self.run_compaction(table)?;
        self.set_ttl(table, LONG_TTL)?;
        self.mark_readers_of_removals_undefined(table);

        let taken = commits.len().saturating_sub(self.binlog_tsos(table)?.len());
        ensure!(
            (least..=most).contains(&taken),
            "retention took {taken} commits, and not from {least} to {most}"
        );
        if let Some(last) = commits[..taken].last() {
            let binlog = self.reference.table_mut(table).binlog.as_mut();
            binlog.expect("it had records").purged_through = Some(*last);
            self.count("purges");
        }
        Ok(())
    }

    /// A transaction may fail if retention purges a removal in its batch. A stream does not protect
    /// a removal that gives it no deletes, and a stale stream protects none.
    fn mark_readers_of_removals_undefined(&mut self, id: ModelId) {
        let table = &self.reference.tables[&id];
        let streams = self.reference.streams_on(id);
        for open in self.transactions.iter_mut().flatten() {
            let mut pins = streams
                .iter()
                .filter_map(|id| Some((id, open.pins.get(id)?)));
            open.undefined |= pins.any(|(stream, pin)| {
                let is_stale = self.reference.streams[stream].is_stale;
                pin.batch.positions.iter().any(|(id, at)| {
                    let mut removals = table.partition(*id).removals(at.progress.offset + 1..);
                    let is_unkept =
                        is_stale || at.progress.initial_rows_pending || !at.sees_removals;
                    is_unkept && removals.next().is_some()
                })
            });
        }
    }

    /// Returns the first commit that streams may protect from retention, and the first that they
    /// must. It is unspecified what is kept for a stale stream, for pending initial rows, and for a
    /// removal that gives no deletes.
    fn first_needed(&self, id: ModelId) -> [CommitNumber; 2] {
        let (mut may, mut must) = (CommitNumber::MAX, CommitNumber::MAX);
        let table = self.table(id);
        for stream in self.reference.streams.values().filter(|it| it.table == id) {
            for partition in &table.partitions {
                let mut at = stream.position(table, partition);
                may = partition
                    .removals(at.progress.offset + 1..)
                    .fold(may, CommitNumber::min);
                if stream.is_stale || at.progress.initial_rows_pending {
                    may = 0;
                }
                if let (true, Some(end)) = (at.progress.initial_rows_pending, at.progress.delivered)
                {
                    // The stream needs the changes after the initial rows that were sent.
                    (at.progress.offset, at.progress.initial_rows_pending) = (end, false);
                    at.fresh_start = at.fresh_start.filter(|removal| *removal <= end);
                }
                if let Some(range) = at.range(partition).filter(|_| !stream.is_stale) {
                    must = range
                        .record_commits()
                        .into_iter()
                        .fold(must, CommitNumber::min);
                }
            }
        }
        [may.min(must), must]
    }

    fn run_compaction(&mut self, table: ModelId) -> Result<()> {
        self.count("compactions");
        let sql = format!("ADMIN COMPACT TABLE {}", self.table(table).name);
        self.sessions.execute(&sql).map(drop)
    }

    fn set_ttl(&mut self, table: ModelId, ttl: Duration) -> Result<()> {
        let seconds = ttl.as_secs();
        self.alter(
            table,
            &format!(r#"SET ("binlog.ttl_seconds" = "{seconds}")"#),
        )
    }
}
