//! Maps the reference's commits to TSOs, which only the server knows.

use anyhow::{Result, ensure};
use chrono::{DateTime, TimeDelta};
use itertools::Itertools;
use rand::seq::IndexedRandom;

use super::ModelTest;
use super::reference::{CommitNumber, ModelId};
use super::rows::ANY;
use super::sessions::UTC_OFFSET_HOURS;

/// The bits of a TSO below its milliseconds.
pub const COUNTER_BITS: u32 = 18;

impl ModelTest<'_> {
    /// Pairs the table's commits with the TSOs in its binlog. Checks that a commit has the same TSO
    /// in every table and at every read, and that TSOs rise with commits.
    pub fn learn_tsos(&mut self, table: ModelId) -> Result<()> {
        let commits = self.recorded_commits(table);
        if commits.iter().all(|commit| self.tsos.contains_key(commit)) {
            return Ok(());
        }
        let tsos = self.binlog_tsos(table)?;
        ensure!(
            tsos.len() == commits.len(),
            "expected {} commits in the binlog, got {}",
            commits.len(),
            tsos.len()
        );
        for (commit, tso) in commits.into_iter().zip(tsos) {
            let known = *self.tsos.entry(commit).or_insert(tso);
            let earlier = self.tsos.range(..commit).next_back().map(|(_, tso)| *tso);
            let later = self.tsos.range(commit + 1..).next().map(|(_, tso)| *tso);
            ensure!(
                known == tso && earlier < Some(tso) && later.is_none_or(|later| tso < later),
                "the TSO {tso} should be {known}, after {earlier:?} and before {later:?}"
            );
        }
        Ok(())
    }

    /// The distinct TSOs in the table's binlog on the server, in order.
    pub fn binlog_tsos(&mut self, table: ModelId) -> Result<Vec<i64>> {
        let name = &self.reference.tables[&table].name;
        let sql = format!(
            r#"SELECT DISTINCT __DORIS_BINLOG_TSO__ FROM binlog("table" = "{name}") ORDER BY 1"#
        );
        let tsos = self.sessions.observe(&sql)?.concat();
        Ok(tsos.iter().map(|tso| tso.parse()).try_collect()?)
    }

    /// The commits that have records in the table's binlog, and that retention has not purged.
    pub fn recorded_commits(&self, table: ModelId) -> Vec<CommitNumber> {
        let table = self.table(table);
        let partitions = table.partitions.iter();
        let records = partitions.flat_map(|it| it.records(table.first_kept()..));
        records.map(|(commit, _)| commit).sorted().dedup().collect()
    }

    /// Picks the TSO of a commit such that the millisecond before it is still in the table's
    /// history.
    pub fn pick_tso(&mut self, table: ModelId) -> Option<i64> {
        let tso = self.tsos[self.recorded_commits(table).choose(&mut self.random)?];
        let purged = self.table(table).purged_through();
        let is_clear = |commit| (tso >> COUNTER_BITS) > (self.tsos[&commit] >> COUNTER_BITS);
        purged.is_none_or(is_clear).then_some(tso)
    }

    pub fn history_start(&self, table: ModelId) -> CommitNumber {
        self.table(table).earliest().unwrap_or(0)
    }

    pub fn last_commit_before(&self, table: ModelId, tso: i64) -> CommitNumber {
        let commit = self
            .recorded_commits(table)
            .into_iter()
            .rfind(|commit| self.tsos[commit] < tso);
        commit.unwrap_or(self.history_start(table))
    }

    /// The expected cell for a commit's TSO. It is a wildcard for a commit that left no record,
    /// whose TSO the server has never shown.
    pub fn tso_text(&self, commit: Option<CommitNumber>) -> String {
        let tso = commit.and_then(|commit| self.tsos.get(&commit));
        tso.map_or(ANY.to_owned(), i64::to_string)
    }
}

pub fn time_text(unix_milliseconds: i64) -> String {
    let time = DateTime::from_timestamp_millis(unix_milliseconds).expect("a TSO holds a time");
    (time + TimeDelta::hours(UTC_OFFSET_HOURS))
        .format("%Y-%m-%d %H:%M:%S%.3f")
        .to_string()
}
