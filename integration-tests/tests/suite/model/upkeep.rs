//! Compaction, which changes no answer, and retention, which takes only what no stream wants.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::World;
use super::reference::{Commit, Id};

const SHORT_TTL: Duration = Duration::from_secs(1);
const LONG_TTL: Duration = Duration::from_secs(86_400);
const CLOCK_MARGIN: Duration = Duration::from_millis(20);

impl World<'_> {
    /// Other sessions' transactions stay open, and must go on reading what they could before.
    pub fn compact(&mut self) -> Result<()> {
        let table = self.pick_table(|_| true).expect("there are tables");
        match self.last_unwanted(table)? {
            Some(commit) if self.chance(0.6) => self.clean_up(table, commit)?,
            _ => self.order_compaction(table)?,
        }
        self.audit(table)
    }

    /// No commit runs under the short TTL, so no delete sign expires.
    fn clean_up(&mut self, table: Id, through: Commit) -> Result<()> {
        self.set_ttl(table, SHORT_TTL)?;
        thread::sleep(SHORT_TTL + CLOCK_MARGIN);
        self.order_compaction(table)?;
        self.set_ttl(table, LONG_TTL)?;
        let binlog = self.reference.table_mut(table).binlog.as_mut();
        binlog.expect("it had records").cleaned_through = Some(through);
        self.count("clean-ups");
        Ok(())
    }

    /// The last commit that retention would take. Not while initial rows are owed, since what is
    /// kept then depends on the snapshots that are open.
    fn last_unwanted(&mut self, id: Id) -> Result<Option<Commit>> {
        if self.table(id).binlog.is_none() {
            return Ok(None);
        }
        self.learn_tsos(id)?;
        let mut first_wanted = Commit::MAX;
        for stream in self.reference.streams.values().filter(|it| it.table == id) {
            for partition in &self.table(id).partitions {
                let progress = stream.position(partition).progress;
                if progress.owes_initial_rows {
                    return Ok(None);
                }
                if let Some((commit, _)) = partition.records(progress.offset + 1..).next() {
                    first_wanted = first_wanted.min(commit);
                }
            }
        }
        let mut commits = self.recorded_commits(id).into_iter();
        Ok(commits.rfind(|commit| *commit < first_wanted))
    }

    fn order_compaction(&mut self, table: Id) -> Result<()> {
        self.count("compactions");
        let sql = format!("ADMIN COMPACT TABLE {}", self.table(table).name);
        self.sessions.execute(&sql).map(drop)
    }

    fn set_ttl(&mut self, table: Id, ttl: Duration) -> Result<()> {
        let seconds = ttl.as_secs();
        self.alter(
            table,
            &format!(r#"SET ("binlog.ttl_seconds" = "{seconds}")"#),
        )
    }
}
