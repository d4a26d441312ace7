//! Tables and streams as a session sees them, for the writes that they feed.

use itertools::Itertools;

use super::World;
use super::predicate::Predicate;
use super::reference::{
    AMOUNT, Form, ID, Id, Kind, PART, PARTS, Read, Row, TAG, Transaction, Value,
};

/// More rows than this are not copied, so that tables that feed each other stay small.
const COPIED_ROWS_MAX: usize = 40;

/// Rows to write somewhere.
pub struct Source {
    /// A FROM item and a WHERE clause.
    pub sql: String,
    pub rows: Vec<SourceRow>,
    /// It has the virtual columns, and they give the order of each key's rows.
    pub has_changes: bool,
    pub consumes: Option<Read>,
}

/// The columns that all tables have.
#[derive(Clone, Copy)]
pub struct SourceRow {
    pub part: Value,
    pub id: Value,
    pub amount: Value,
    pub tag: Value,
    pub kind: Kind,
}

impl World<'_> {
    /// The rows of these partitions, with the session's own writes.
    pub fn visible_rows(&self, table: Id, partitions: Option<&[Id]>) -> Vec<Row> {
        let none = Transaction::default();
        let transaction = self.transaction().unwrap_or(&none);
        let all = self.table(table).live_partitions();
        all.filter(|partition| partitions.is_none_or(|ids| ids.contains(&partition.id)))
            .flat_map(|partition| transaction.rows(&self.reference, table, partition))
            .collect()
    }

    /// Mostly a stream, and mostly only the rows for which `target` has a partition.
    pub fn pick_source(&mut self, target: Id) -> Source {
        let stream = self.pick_stream().filter(|_| self.chance(0.8));
        let base = match stream {
            Some(stream) => self.reference.streams[&stream].table,
            None => self.pick_table(|_| true).expect("there are tables"),
        };
        let read = stream.map(|id| {
            let is_stale = self.reference.streams[&id].is_stale;
            let resets = self.may_reset(id) && self.chance(if is_stale { 0.8 } else { 0.15 });
            self.pick_read(id, if resets { Form::Reset } else { Form::Changes }, true)
        });
        let (from, mut rows): (_, Vec<_>) = match &read {
            Some(read) => {
                let (stream, table) = self.reference.stream(read.stream);
                let events = self.batch(read).rows(table, stream.mode, read).into_iter();
                let rows = events.map(|event| (event.row, event.kind));
                (self.read_sql(read), rows.collect())
            }
            None => {
                let (clause, partitions) = self.pick_partitions(base);
                let rows = self.visible_rows(base, Some(&partitions)).into_iter();
                let rows = rows.map(|row| (row, Kind::Append));
                (format!("{}{clause}", self.table(base).name), rows.collect())
            }
        };

        let table = &self.reference.tables[&base];
        let mut predicate = Predicate::seldom(&mut self.random, table);
        if self.chance(0.9) {
            predicate = predicate.and(Predicate::In(
                self.table(base).columns[0].clone(),
                self.parts(target),
            ));
        }
        if rows.iter().filter(|(row, _)| predicate.holds(row)).count() > COPIED_ROWS_MAX {
            predicate = Predicate::IsNull(self.table(base).columns[0].clone());
        }
        rows.retain(|(row, _)| predicate.holds(row));

        let table = self.table(base);
        let source_row = |(row, kind): (Row, Kind)| {
            let [part, id, amount, tag] =
                [PART, ID, AMOUNT, TAG].map(|column| table.value(&row, column));
            SourceRow {
                part,
                id,
                amount,
                tag,
                kind,
            }
        };
        Source {
            sql: format!("{from} WHERE {predicate}"),
            rows: rows.into_iter().map(source_row).collect_vec(),
            has_changes: table.unique && read.as_ref().is_some_and(Read::consumes_changes),
            consumes: read,
        }
    }

    /// The values of `part` for which the table has a partition.
    pub fn parts(&self, table: Id) -> Vec<i64> {
        (0..PARTS)
            .filter(|part| self.table(table).partition_of(Some(*part)).is_some())
            .collect()
    }
}
