//! The operations of an outside consumer: reading batches with `FOR UPDATE`, and SEEK.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use freshet_integration_tests::TextRows;
use rand::seq::IndexedRandom;

use super::ModelTest;
use super::predicate::ModelPredicate;
use super::reference::{
    CommitNumber, ModelId, ModelOnTruncate, ModelRead, ModelReadForm, ModelStreamType,
};

/// For each row, the number of times that it was added less the number that it was removed.
type NetRowCounts = BTreeMap<Vec<String>, i64>;

impl ModelTest<'_> {
    /// Reads a batch `FOR UPDATE`. The transaction may then stay open, commit, or end
    /// unacknowledged.
    pub fn fetch(&mut self) -> Result<()> {
        let Some(read) = (0..4).find_map(|_| self.pick_fetch()) else {
            return self.insert_select();
        };
        if self.transaction().is_none() {
            self.begin()?;
        }
        let stream = &self.reference.streams[&read.stream];
        // Filter only `min_delta` streams. The other types repeat a batch only if an initial row
        // was sent, and a filter would hide whether one was.
        let filter = match stream.mode {
            ModelStreamType::MinDelta => self.pick_filter(stream.table),
            _ => ModelPredicate::Always,
        };
        self.select_for_update(&read, &filter)?;
        match self.pick(&[0, 1, 2, 3]) {
            0 | 1 => self.roll_back(),
            2 => self.end_transaction(),
            _ => Ok(()),
        }
    }

    /// Picks a read to fetch. It seldom picks one with no rows, which leaves nothing to repeat.
    fn pick_fetch(&mut self) -> Option<ModelRead> {
        let id = self.pick_stream()?;
        let read = self.pick_read(id, ModelReadForm::Changes, true);
        let (stream, table) = self.reference.stream(id);
        let has_rows = !self.batch(&read).rows(table, stream.mode, &read).is_empty();
        ((has_rows || self.chance(0.1)) && self.may_fetch(&read)).then_some(read)
    }

    /// Whether the manual fixes the outcome of this read. It does not for the loser of a race,
    /// which may get its error from the query or from COMMIT. Nor does it say whether a batch is
    /// repeated if initial rows were pending and there turned out to be none.
    fn may_fetch(&self, read: &ModelRead) -> bool {
        let (stream, table) = self.reference.stream(read.stream);
        let pin = self
            .transaction()
            .and_then(|open| open.pins.get(&read.stream));
        let batch = self.batch(read);
        let owes_none = batch.initial_rows_pending(read) && !batch.has_initial_rows(table, read);
        pin.is_none_or(|pin| !pin.is_outdated(stream))
            && (stream.mode == ModelStreamType::MinDelta || !owes_none)
    }

    fn select_for_update(&mut self, read: &ModelRead, filter: &ModelPredicate) -> Result<TextRows> {
        if self.batch(read).is_repeated_to(read) {
            self.count("batches repeated");
        }
        let rows = self.compare_stream(read, filter)?;
        self.pin_after_select(read);
        if !rows.is_empty() {
            let batch = self.batch(read);
            let stream = self.reference.streams.get_mut(&read.stream);
            let stream = stream.expect("the stream exists");
            stream.deliver(&self.reference.tables[&stream.table], &batch, read);
        }
        Ok(rows)
    }

    pub fn seek_and_replay(&mut self) -> Result<()> {
        let Some(id) = self.pick_stream() else {
            return self.check_table();
        };
        let (name, table) = {
            let stream = &self.reference.streams[&id];
            (stream.name.clone(), stream.table)
        };
        self.learn_tsos(table)?;
        let earliest = self.table(table).earliest();
        let (point, commit) = match self.recorded_commits(table).choose(&mut self.random) {
            Some(commit) if self.chance(0.7) => (format!("VERSION {}", self.tsos[commit]), *commit),
            // The reference uses commit 0 for "no offset", so it cannot model an offset there.
            _ if earliest != Some(0) && self.chance(0.7) => {
                ("EARLIEST".to_owned(), earliest.unwrap_or(0))
            }
            _ => ("LATEST".to_owned(), CommitNumber::MAX),
        };
        self.sessions
            .execute(&format!("ALTER STREAM {name} SEEK TO {point}"))?;
        let stream = self.reference.streams.get_mut(&id).expect("it exists");
        stream.seek(&self.reference.tables[&table], commit);
        self.count("seeks");
        // If a `min_delta` stream ignores truncations, its changes depend on where its batches end.
        let stream = &self.reference.streams[&id];
        let adds_up = stream.mode != ModelStreamType::MinDelta
            || stream.on_truncate != ModelOnTruncate::Ignore;
        if adds_up && self.chance(0.4) {
            self.replay(id)?;
        }
        self.compare_in_full(table)
    }

    /// Checks that consuming in batches of random sizes adds up to the same as one large batch.
    fn replay(&mut self, id: ModelId) -> Result<()> {
        let (mut whole, mut in_parts) = (NetRowCounts::new(), NetRowCounts::new());
        let mut read = self.whole_read(id);
        add_up(
            &mut whole,
            self.compare_stream(&read, &ModelPredicate::Always)?,
        );
        read.consumes = true;
        loop {
            read.max_rows = self.pick_max_rows(&read).map(|max_rows| 2 * max_rows);
            let is_last = !self.batch(&read).is_bounded;
            self.begin()?;
            add_up(
                &mut in_parts,
                self.select_for_update(&read, &ModelPredicate::Always)?,
            );
            self.commit_transaction()?;
            if is_last {
                break;
            }
        }
        ensure!(
            in_parts == whole,
            "the batches add up to {in_parts:?}, not {whole:?}"
        );
        self.count("replays");
        Ok(())
    }
}

fn add_up(sum: &mut NetRowCounts, rows: TextRows) {
    for mut row in rows {
        let _sequence = row.pop();
        let takes_away = matches!(row.pop().as_deref(), Some("DELETE" | "UPDATE_BEFORE"));
        *sum.entry(row).or_default() += if takes_away { -1 } else { 1 };
    }
    sum.retain(|_, count| *count != 0);
}
