//! Reads of tables and streams as a session sees them, for checks and for the writes that they feed.

use itertools::Itertools;

use super::World;
use super::predicate::Predicate;
use super::reference::{
    AMOUNT, Commit, Event, Form, ID, Id, Kind, PART, Row, TAG, Transaction, Value,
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
    pub consumes: Option<Batch>,
}

/// What is read of a stream.
pub struct Batch {
    pub stream: Id,
    pub partitions: Vec<Id>,
    /// Where `@next` ends it, unless it is pinned already.
    pub end: Option<Commit>,
    pub resets_all: bool,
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
        let all = self.table(table).partitions.iter();
        all.filter(|partition| partitions.is_none_or(|ids| ids.contains(&partition.id)))
            .flat_map(|partition| transaction.rows(&self.reference, table, partition))
            .collect()
    }

    /// What the stream gives the session: its pinned batch if it has one.
    pub fn stream_events(
        &self,
        id: Id,
        form: Form,
        partitions: &[Id],
        end: Option<Commit>,
    ) -> Vec<Event> {
        let stream = &self.reference.streams[&id];
        let table = self.table(stream.table);
        let pin = self.transaction().and_then(|open| open.pins.get(&id));
        let events = partitions.iter().filter_map(|id| {
            let partition = table.partition(*id)?;
            let position = match pin {
                Some(pin) => *pin.positions.get(id)?,
                None => stream.position(partition).until(end),
            };
            Some(stream.read(table, partition, position, form))
        });
        events.flatten().collect()
    }

    /// Mostly a stream, and mostly only the rows for which `target` has a partition.
    pub fn pick_source(&mut self, target: Id) -> Source {
        let stream = self.pick_stream().filter(|_| self.chance(0.8));
        let base = match stream {
            Some(stream) => self.reference.streams[&stream].table,
            None => self.pick_table(|_| true).expect("there are tables"),
        };
        let (clause, partitions) = self.pick_partitions(base);
        let (form, next) = match stream {
            Some(id) if self.may_reset(id) && self.chance(0.15) => (Form::Reset, None),
            Some(id) if self.chance(0.4) => (Form::Changes, self.pick_next(id, &partitions)),
            _ => (Form::Changes, None),
        };
        let (suffix, end) = next.unwrap_or((form.suffix().to_owned(), None));
        let (name, mut rows): (_, Vec<_>) = match stream {
            Some(id) => {
                let events = self.stream_events(id, form, &partitions, end).into_iter();
                let name = format!("{}{suffix}", self.reference.streams[&id].name);
                (name, events.map(|event| (event.row, event.kind)).collect())
            }
            None => {
                let rows = self.visible_rows(base, Some(&partitions)).into_iter();
                (
                    self.table(base).name.clone(),
                    rows.map(|row| (row, Kind::Append)).collect(),
                )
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
            sql: format!("{name}{clause} WHERE {predicate}"),
            rows: rows.into_iter().map(source_row).collect_vec(),
            has_changes: stream.is_some() && form == Form::Changes && table.unique,
            consumes: stream.map(|stream| Batch {
                stream,
                partitions,
                end,
                resets_all: form == Form::Reset && clause.is_empty(),
            }),
        }
    }

    /// The values of `part` for which the table has a partition.
    pub fn parts(&self, table: Id) -> Vec<i64> {
        let all = 0..2 * super::definitions::SLOTS;
        all.filter(|part| self.table(table).partition_of(Some(*part)).is_some())
            .collect()
    }
}
