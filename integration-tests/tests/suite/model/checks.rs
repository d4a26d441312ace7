//! Random reads, each compared with the reference's answer.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, TimeDelta};
use freshet_integration_tests::Rows;
use freshet_integration_tests::script::Comparison;
use itertools::Itertools;
use rand::seq::IndexedRandom;

use super::World;
use super::predicate::Predicate;
use super::reference::{
    Column, Commit, Event, Form, Id, Kind, Mode, Partition, Row, Stream, Table, Value,
};
use super::sessions::UTC_OFFSET_HOURS;

/// The bits of a TSO below its milliseconds.
const COUNTER_BITS: u32 = 18;
const NEEDS_BEFORE_IMAGES: &[&str] = &["binlog.need_historical_value=true"];
/// In an expected row, matches any cell.
const ANY: &str = "_";

impl World<'_> {
    pub fn audit_everything(&mut self) -> Result<()> {
        self.reference
            .tables
            .keys()
            .copied()
            .collect_vec()
            .into_iter()
            .try_for_each(|id| self.audit(id))
    }

    /// Compares a table, its binlog and its streams in full, from a session with no transaction.
    pub fn audit(&mut self, table: Id) -> Result<()> {
        if self.transactions[self.sessions.current].take().is_some() {
            self.sessions.reconnect()?;
        }
        let partitions = self
            .table(table)
            .partitions
            .iter()
            .map(|p| p.id)
            .collect_vec();
        self.compare_table(table, "", &partitions, &Predicate::Always)?;
        if self.table(table).binlog.is_some() {
            self.compare_binlog(table)?;
        }
        let streams = self
            .reference
            .streams
            .iter()
            .filter(|(_, stream)| stream.table == table);
        for stream in streams.map(|(id, _)| *id).collect_vec() {
            self.compare_stream(stream, Form::Changes, "", &partitions, &Predicate::Always)?;
        }
        Ok(())
    }

    pub fn check_table(&mut self) -> Result<()> {
        let table = self.pick_table(|_| true).expect("there are tables");
        let (clause, partitions) = self.pick_partitions(table);
        let predicate = self.pick_filter(table);
        self.compare_table(table, &clause, &partitions, &predicate)
    }

    fn compare_table(
        &mut self,
        id: Id,
        clause: &str,
        partitions: &[Id],
        filter: &Predicate,
    ) -> Result<()> {
        let expected = shown(
            self.table(id),
            &self.visible_rows(id, Some(partitions)),
            filter,
        );
        let sql = format!(
            "SELECT * FROM {}{clause} WHERE {filter}",
            self.table(id).name
        );
        self.compare(&sql, expected)
    }

    pub fn check_binlog(&mut self) -> Result<()> {
        match self.pick_table(|table| table.binlog.is_some()) {
            Some(table) => self.compare_binlog(table),
            None => self.check_table(),
        }
    }

    fn compare_binlog(&mut self, id: Id) -> Result<()> {
        self.learn_tsos(id)?;
        let table = self.table(id);
        let before_images = table.unique && table.remembers_the_past();
        let mut expected = Vec::new();
        for (commit, record) in table.kept_records() {
            let mut values = table.values(record.row());
            if record.after.is_none() && !before_images {
                values[2..].fill(None);
            }
            if before_images {
                let old = |column: &Column| record.before.as_ref().and_then(|row| column.of(row));
                values.extend(table.visible_columns().skip(2).map(old));
            }
            let op = match (&record.before, &record.after) {
                (None, _) => 0,
                (_, Some(_)) => 1,
                (_, None) => 2,
            };
            values.extend([Some(op), Some(self.tsos[&commit])]);
            expected.push(values.into_iter().map(text).collect());
        }
        let sql = format!(r#"SELECT * FROM binlog("table" = "{}")"#, table.name);
        let mut rows = self.sessions.query(&sql)?;
        take_lsns(&mut rows, true).context(sql.clone())?;
        compare_rows(&sql, expected, rows)
    }

    pub fn check_stream(&mut self) -> Result<()> {
        let Some(id) = self.pick_stream() else {
            return self.check_table();
        };
        let table = self.reference.streams[&id].table;
        let filter = self.pick_filter(table);
        if self
            .transaction()
            .is_some_and(|open| !open.pins.contains_key(&id))
        {
            return self.check_first_read(id, &filter);
        }
        let form = self.pick(&[
            Form::Changes,
            Form::Changes,
            Form::Changes,
            Form::Snapshot,
            Form::Reset,
        ]);
        if form == Form::Reset && !self.may_reset(id) {
            return self.check_table();
        }
        let (clause, partitions) = self.pick_partitions(table);
        self.compare_stream(id, form, &clause, &partitions, &filter)
    }

    /// A transaction's first SELECT from a stream pins it, unless the window has no records.
    fn check_first_read(&mut self, id: Id, filter: &Predicate) -> Result<()> {
        let stream = &self.reference.streams[&id];
        let (mut has_records, mut is_idle) = (false, true);
        let mut partitions = Vec::new();
        for partition in &self.table(stream.table).partitions {
            let progress = stream.position(partition).progress;
            has_records |= partition.has_records(progress.offset + 1..);
            is_idle &= progress.offset == partition.head() && !progress.owes_initial_rows;
            partitions.push(partition.id);
        }
        let open = self.transactions[self.sessions.current]
            .as_mut()
            .expect("one is open");
        if has_records {
            open.pin(&self.reference, id, None);
        }
        open.undefined |= !has_records && !is_idle;
        self.compare_stream(id, Form::Changes, "", &partitions, filter)
    }

    fn compare_stream(
        &mut self,
        id: Id,
        form: Form,
        clause: &str,
        partitions: &[Id],
        filter: &Predicate,
    ) -> Result<()> {
        let stream = &self.reference.streams[&id];
        let (base, from) = (
            stream.table,
            format!("{}{}{clause} WHERE {filter}", stream.name, form.suffix()),
        );
        let mut events = self.stream_events(id, form, partitions, None);
        events.retain(|event| filter.holds(&event.row));
        if form != Form::Changes {
            let sql = format!("SELECT * FROM {from}");
            if form == Form::Snapshot && !self.table(base).remembers_the_past() {
                return self.sessions.expect_failure(&sql, NEEDS_BEFORE_IMAGES);
            }
            let rows = events.into_iter().map(|event| event.row).collect_vec();
            return self.compare(&sql, shown(self.table(base), &rows, filter));
        }

        // A transaction may still be reading initial rows that another has since consumed.
        let may_be_initial = self.transaction().is_some()
            || stream
                .progress
                .values()
                .any(|progress| progress.owes_initial_rows);
        self.learn_tsos(base)?;
        let table = self.table(base);
        let expected = events.iter().map(|event| {
            let partition = table
                .partition_of(event.row.key().0)
                .expect("the row is in one");
            let cells = table.values(&event.row).into_iter().map(text);
            cells
                .chain([
                    event.kind.name().to_owned(),
                    self.tso_in(partition, event.commit),
                ])
                .collect()
        });
        let expected = expected.collect();
        let sql = format!(
            "SELECT *, __DORIS_STREAM_CHANGE_TYPE_COL__, __DORIS_STREAM_SEQUENCE_COL__, __DORIS_STREAM_LSN_COL__
             FROM {from} ORDER BY __DORIS_STREAM_SEQUENCE_COL__, __DORIS_STREAM_LSN_COL__"
        );
        let mut rows = self.sessions.query(&sql)?;
        take_lsns(&mut rows, !may_be_initial).context(sql.clone())?;
        check_befores_come_first(&rows).context(sql.clone())?;
        compare_rows(&sql, expected, rows)
    }

    pub fn check_consumption(&mut self) -> Result<()> {
        let bases: BTreeSet<_> = self
            .reference
            .streams
            .values()
            .map(|stream| stream.table)
            .collect();
        bases
            .into_iter()
            .try_for_each(|table| self.learn_tsos(table))?;
        let expected = self.reference.streams.values().flat_map(|stream| {
            let partitions = self.table(stream.table).partitions.iter();
            partitions.map(|partition| self.consumption_row(stream, partition))
        });
        let expected = expected.collect();
        let sql = "SELECT STREAM_NAME, UNIT, CONSUMPTION_STATUS, LAG, LAST_CONSUMPTION_TIME <> -1, PENDING_RECORDS
                   FROM information_schema.table_stream_consumption";
        compare_rows(sql, expected, self.sessions.observe(sql)?)
    }

    fn consumption_row(&self, stream: &Stream, partition: &Partition) -> Vec<String> {
        let (progress, head) = (stream.position(partition).progress, partition.head());
        let [offset_tso, head_tso] =
            [progress.offset, head].map(|commit| self.tso_in(partition, commit));
        let (status, lag) = match (
            progress.offset,
            offset_tso.parse::<i64>(),
            head_tso.parse::<i64>(),
        ) {
            (0, ..) if head == 0 => ("N/A", "0".to_owned()),
            (0, ..) if partition.has_records(..) => ("N/A", "N/A".to_owned()),
            (0, ..) => ("N/A", ANY.to_owned()),
            (offset, ..) if offset == head => (&*offset_tso, "0".to_owned()),
            (_, Ok(offset), Ok(head)) => (&*offset_tso, (head - offset).to_string()),
            _ => (&*offset_tso, ANY.to_owned()),
        };
        let consumed = u8::from(progress.ever_consumed).to_string();
        let pending = match progress.owes_initial_rows {
            true => partition.contents.rows.len(),
            false => partition.records(progress.offset + 1..).count(),
        };
        vec![
            stream.name.clone(),
            partition.name.clone(),
            status.to_owned(),
            lag,
            consumed,
            pending.to_string(),
        ]
    }

    pub fn check_incr(&mut self) -> Result<()> {
        let Some(id) = self.pick_table(|table| table.binlog.is_some()) else {
            return self.check_table();
        };
        self.learn_tsos(id)?;
        let mode = self.pick(&Mode::ALL);
        let mut parameters = vec![format!(r#""incrementType" = "{}""#, mode.name())];
        let (mut start, mut end) = (self.history_start(id), Commit::MAX);
        for (name, bound) in [("startTimestamp", &mut start), ("endTimestamp", &mut end)] {
            if let Some(tso) = self.pick_tso(id).filter(|_| self.chance(0.7)) {
                let millisecond = (tso >> COUNTER_BITS) + self.pick(&[0, 1]);
                parameters.push(format!(r#""{name}" = "{}""#, time_text(millisecond)));
                *bound = self.last_commit_before(id, millisecond << COUNTER_BITS);
            }
        }
        let (clause, partitions) = self.pick_partitions(id);
        let filter = self.pick_filter(id);
        let table = self.table(id);
        let sql = format!(
            "SELECT *, __DORIS_BINLOG_OP__, __DORIS_BINLOG_TSO__ FROM {}@incr({}){clause} WHERE {filter}",
            table.name,
            parameters.join(", ")
        );
        let mut refusals = Vec::new();
        if mode == Mode::MinDelta && !table.remembers_the_past() {
            refusals.extend(NEEDS_BEFORE_IMAGES);
        }
        if table.cleaned_through().is_some() && !sql.contains("startTimestamp") {
            refusals.push("earliest version");
        }
        if !refusals.is_empty() {
            return self.sessions.expect_failure(&sql, &refusals);
        }
        let partitions = partitions.iter().filter_map(|id| table.partition(*id));
        let events = partitions.flat_map(|partition| partition.events(table, mode, start, end));
        let expected = events.filter_map(
            |Event {
                 kind,
                 mut row,
                 commit,
             }| {
                if !table.remembers_the_past() && matches!(kind, Kind::Delete | Kind::UpdateBefore)
                {
                    row.cells
                        .extend(table.columns[2..].iter().map(|column| (column.id, None)));
                }
                let values = table
                    .values(&row)
                    .into_iter()
                    .chain([Some(kind as i64), Some(self.tsos[&commit])]);
                filter.holds(&row).then(|| values.map(text).collect())
            },
        );
        self.compare(&sql, expected.collect())
    }

    pub fn check_past(&mut self) -> Result<()> {
        let Some(id) = self.pick_table(Table::remembers_the_past) else {
            return self.check_table();
        };
        self.learn_tsos(id)?;
        let Some(tso) = self.pick_tso(id) else {
            return self.check_table();
        };
        let (point, version) = if self.chance(0.5) {
            let version = tso - self.pick(&[0, 1]);
            (format!("VERSION AS OF {version}"), version)
        } else {
            let millisecond = (tso >> COUNTER_BITS) - self.pick(&[0, 1]);
            (
                format!("TIME AS OF '{}'", time_text(millisecond)),
                ((millisecond + 1) << COUNTER_BITS) - 1,
            )
        };
        let commit = self.last_commit_before(id, version + 1);
        let filter = self.pick_filter(id);
        let table = self.table(id);
        let rows = table
            .partitions
            .iter()
            .flat_map(|partition| partition.rows_at(commit));
        let expected = shown(table, &rows.cloned().collect_vec(), &filter);
        self.compare(
            &format!("SELECT * FROM {} FOR {point} WHERE {filter}", table.name),
            expected,
        )
    }

    /// Pairs the table's commits with the TSOs in its binlog. A commit has one TSO, in every table and for
    /// good, and TSOs rise with commits.
    pub fn learn_tsos(&mut self, table: Id) -> Result<()> {
        let commits = self.recorded_commits(table);
        if commits.iter().all(|commit| self.tsos.contains_key(commit)) {
            return Ok(());
        }
        let name = &self.reference.tables[&table].name;
        let sql = format!(
            r#"SELECT DISTINCT __DORIS_BINLOG_TSO__ FROM binlog("table" = "{name}") ORDER BY 1"#
        );
        let tsos = self.sessions.observe(&sql)?.concat();
        ensure!(
            tsos.len() == commits.len(),
            "{sql}: expected {} rows, got {}",
            commits.len(),
            tsos.len()
        );
        for (commit, tso) in commits.into_iter().zip(tsos) {
            let tso = tso.parse()?;
            let known = *self.tsos.entry(commit).or_insert(tso);
            let earlier = self.tsos.range(..commit).next_back().map(|(_, tso)| *tso);
            let later = self.tsos.range(commit + 1..).next().map(|(_, tso)| *tso);
            ensure!(
                known == tso && earlier < Some(tso) && later.is_none_or(|later| tso < later),
                "{sql}: {tso} should be {known}, after {earlier:?} and before {later:?}"
            );
        }
        Ok(())
    }

    pub fn recorded_commits(&self, table: Id) -> Vec<Commit> {
        let records = self.table(table).kept_records();
        records.map(|(commit, _)| commit).sorted().dedup().collect()
    }

    /// The millisecond before it is still within the table's history.
    fn pick_tso(&mut self, table: Id) -> Option<i64> {
        let tso = self.tsos[self.recorded_commits(table).choose(&mut self.random)?];
        let cleaned = self.table(table).cleaned_through();
        let is_clear = |commit| (tso >> COUNTER_BITS) > (self.tsos[&commit] >> COUNTER_BITS);
        cleaned.is_none_or(is_clear).then_some(tso)
    }

    fn history_start(&self, table: Id) -> Commit {
        self.table(table).earliest().unwrap_or(0)
    }

    fn last_commit_before(&self, table: Id, tso: i64) -> Commit {
        let commit = self
            .recorded_commits(table)
            .into_iter()
            .rfind(|commit| self.tsos[commit] < tso);
        commit.unwrap_or(self.history_start(table))
    }

    /// A write that left no record may or may not count as the partition's head, so its TSO is open.
    fn tso_in(&self, partition: &Partition, commit: Commit) -> String {
        match partition.has_records(commit..=commit) {
            true => self.tsos[&commit].to_string(),
            false => ANY.to_owned(),
        }
    }

    fn pick_filter(&mut self, table: Id) -> Predicate {
        Predicate::seldom(&mut self.random, &self.reference.tables[&table])
    }

    fn compare(&mut self, sql: &str, expected: Rows) -> Result<()> {
        compare_rows(sql, expected, self.sessions.query(sql)?)
    }
}

pub fn text(value: Value) -> String {
    value.map_or("NULL".to_owned(), |value| value.to_string())
}

fn shown(table: &Table, rows: &[Row], filter: &Predicate) -> Rows {
    let rows = rows.iter().filter(|row| filter.holds(row));
    rows.map(|row| table.values(row).into_iter().map(text).collect())
        .collect()
}

fn time_text(unix_milliseconds: i64) -> String {
    let time = DateTime::from_timestamp_millis(unix_milliseconds).expect("a TSO holds a time");
    (time + TimeDelta::hours(UTC_OFFSET_HOURS))
        .format("%Y-%m-%d %H:%M:%S%.3f")
        .to_string()
}

/// Order does not matter.
fn compare_rows(sql: &str, mut expected: Rows, mut rows: Rows) -> Result<()> {
    // Sorted, each expected row finds its match at once.
    expected.sort();
    rows.sort();
    let lines = |rows: &Rows| rows.iter().map(|row| row.join(" | ")).collect_vec();
    let expected = lines(&expected);
    if !Comparison::AnyOrder.accepts(&expected, &rows) {
        bail!(
            "{sql}\nexpected:\n{}\ngot:\n{}",
            expected.join("\n"),
            lines(&rows).join("\n")
        );
    }
    Ok(())
}

/// Removes the last column, the LSN. If `distinct`, no two rows may share it and the TSO before it.
fn take_lsns(rows: &mut Rows, distinct: bool) -> Result<()> {
    let places = rows
        .iter_mut()
        .map(|row| (row.pop(), row.last().cloned()))
        .collect_vec();
    let repeat = places.iter().duplicates().next();
    ensure!(
        !distinct || repeat.is_none(),
        "two rows have the LSN and TSO {repeat:?}"
    );
    Ok(())
}

/// Of a stream's rows in order of events. A filter may have taken either half of a pair.
fn check_befores_come_first(rows: &Rows) -> Result<()> {
    let mut updated = BTreeSet::new();
    for row in rows {
        let [part, id, .., kind, tso] = &row[..] else {
            bail!("too few columns in {row:?}");
        };
        if kind == Kind::UpdateAfter.name() {
            updated.insert((part, id, tso));
        }
        let is_late = kind == Kind::UpdateBefore.name() && updated.contains(&(part, id, tso));
        ensure!(!is_late, "{row:?} comes after its UPDATE_AFTER");
    }
    Ok(())
}
