//! `@next`, SEEK and `FOR UPDATE`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use freshet_integration_tests::Rows;
use itertools::Itertools;
use rand::seq::IndexedRandom;

use super::World;
use super::reference::{Commit, Id, Transaction};

/// How often each row was added, less how often it was taken away.
type Sum = BTreeMap<Vec<String>, i64>;

impl World<'_> {
    /// An `@next` of some size, and where it ends the batch. Not while initial rows are owed, whose
    /// place among the commits may be that of a write which left no record.
    pub fn pick_next(&mut self, id: Id, partitions: &[Id]) -> Option<(String, Option<Commit>)> {
        let max_rows = self.pick(&[1, 2, 3, 5, 8, 20]);
        let stream = &self.reference.streams[&id];
        let table = self.table(stream.table);
        let end = stream.batch_end(table, partitions, max_rows);
        let owes = table
            .partitions
            .iter()
            .any(|p| stream.position(p).progress.owes_initial_rows);
        (!owes).then(|| (format!(r#"@next("max_rows" = "{max_rows}")"#), end))
    }

    pub fn may_reset(&self, id: Id) -> bool {
        let pin = self.transaction().and_then(|open| open.pins.get(&id));
        pin.is_none_or(|pin| !pin.is_shortened)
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
            // The reference cannot tell an offset before its first commit from none.
            _ if earliest != Some(0) && self.chance(0.7) => {
                ("EARLIEST".to_owned(), earliest.unwrap_or(0))
            }
            _ => ("LATEST".to_owned(), Commit::MAX),
        };
        self.sessions
            .execute(&format!("ALTER STREAM {name} SEEK TO {point}"))?;
        let stream = self.reference.streams.get_mut(&id).expect("it exists");
        stream.seek(&self.reference.tables[&table], commit);
        for open in self.transactions.iter_mut().flatten() {
            open.pins.entry(id).and_modify(|pin| pin.is_void = true);
        }
        self.count("seeks");
        match self.chance(0.5) {
            true => self.replay(id, &name, table),
            false => self.audit(table),
        }
    }

    /// Batches of any size add up to what one large batch gives.
    fn replay(&mut self, id: Id, name: &str, table: Id) -> Result<()> {
        let select = format!("SELECT *, __DORIS_STREAM_CHANGE_TYPE_COL__ FROM {name}");
        let (mut whole, mut in_parts) = (Sum::new(), Sum::new());
        add_up(&mut whole, self.sessions.query(&select)?);
        let partitions = self
            .table(table)
            .partitions
            .iter()
            .map(|p| p.id)
            .collect_vec();
        while let Some((next, end)) = self.pick_next(id, &partitions) {
            self.sessions.execute("BEGIN")?;
            add_up(
                &mut in_parts,
                self.sessions.query(&format!("{select}{next} FOR UPDATE"))?,
            );
            self.sessions.execute("COMMIT")?;
            let mut transaction = Transaction::default();
            transaction
                .pin(&self.reference, id, end)
                .consumed
                .extend(&partitions);
            self.commit(transaction);
            if end.is_none() {
                ensure!(
                    in_parts == whole,
                    "the batches add up to {in_parts:?}, not {whole:?}"
                );
                self.count("replays");
                break;
            }
        }
        self.audit(table)
    }
}

fn add_up(sum: &mut Sum, rows: Rows) {
    for mut row in rows {
        let takes_away = matches!(row.pop().as_deref(), Some("DELETE" | "UPDATE_BEFORE"));
        *sum.entry(row).or_default() += if takes_away { -1 } else { 1 };
    }
    sum.retain(|_, count| *count != 0);
}
