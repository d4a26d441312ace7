//! Picks the rows of a table or a stream, as the session sees them, to be the source of a write.

use itertools::Itertools;

use super::ModelTest;
use super::predicate::ModelPredicate;
use super::reference::{
    AMOUNT, ID, ModelEventKind, ModelId, ModelRead, ModelReadForm, ModelTransaction, ModelValue,
    PART, PARTS, ReferenceRow, TAG,
};

/// The most rows that one write copies, so that tables that feed each other stay small.
const COPIED_ROWS_MAX: usize = 40;

/// The input of an `INSERT ... SELECT` or of a joined write.
pub struct ModelSource {
    /// A FROM item and a WHERE clause.
    pub sql: String,
    pub rows: Vec<ModelSourceRow>,
    /// Whether the source has a stream's virtual columns, which give the order of each key's rows.
    pub has_changes: bool,
    pub consumes: Option<ModelRead>,
}

/// The columns that all tables have.
#[derive(Clone, Copy)]
pub struct ModelSourceRow {
    pub part: ModelValue,
    pub id: ModelValue,
    pub amount: ModelValue,
    pub tag: ModelValue,
    pub kind: ModelEventKind,
}

impl ModelTest<'_> {
    /// The rows of these partitions, with the session's own writes.
    pub fn visible_rows(
        &self,
        table: ModelId,
        partitions: Option<&[ModelId]>,
    ) -> Vec<ReferenceRow> {
        let none = ModelTransaction::default();
        let transaction = self.transaction().unwrap_or(&none);
        let all = self.table(table).live_partitions();
        all.filter(|partition| partitions.is_none_or(|ids| ids.contains(&partition.id)))
            .flat_map(|partition| transaction.rows(&self.reference, table, partition))
            .collect()
    }

    /// Picks a source. It is usually a stream, and usually has only rows for which `target` has a
    /// partition.
    pub fn pick_source(&mut self, target: ModelId) -> ModelSource {
        let stream = self.pick_stream().filter(|_| self.chance(0.8));
        let base = match stream {
            Some(stream) => self.reference.streams[&stream].table,
            None => self.pick_table(|_| true).expect("there are tables"),
        };
        let read = stream.map(|id| {
            let is_stale = self.reference.streams[&id].is_stale;
            let resets = self.may_reset(id) && self.chance(if is_stale { 0.8 } else { 0.15 });
            self.pick_read(
                id,
                if resets {
                    ModelReadForm::Reset
                } else {
                    ModelReadForm::Changes
                },
                true,
            )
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
                let rows = rows.map(|row| (row, ModelEventKind::Append));
                (format!("{}{clause}", self.table(base).name), rows.collect())
            }
        };

        let table = &self.reference.tables[&base];
        let mut predicate = ModelPredicate::seldom(&mut self.random, table);
        if self.chance(0.9) {
            predicate = predicate.and(ModelPredicate::In(
                self.table(base).columns[0].clone(),
                self.parts(target),
            ));
        }
        if rows.iter().filter(|(row, _)| predicate.holds(row)).count() > COPIED_ROWS_MAX {
            predicate = ModelPredicate::IsNull(self.table(base).columns[0].clone());
        }
        rows.retain(|(row, _)| predicate.holds(row));

        let table = self.table(base);
        let source_row = |(row, kind): (ReferenceRow, ModelEventKind)| {
            let [part, id, amount, tag] =
                [PART, ID, AMOUNT, TAG].map(|column| table.value(&row, column));
            ModelSourceRow {
                part,
                id,
                amount,
                tag,
                kind,
            }
        };
        ModelSource {
            sql: format!("{from} WHERE {predicate}"),
            rows: rows.into_iter().map(source_row).collect_vec(),
            has_changes: table.unique && read.as_ref().is_some_and(ModelRead::consumes_changes),
            consumes: read,
        }
    }

    /// The values of `part` for which the table has a partition.
    pub fn parts(&self, table: ModelId) -> Vec<i64> {
        (0..PARTS)
            .filter(|part| self.table(table).partition_of(Some(*part)).is_some())
            .collect()
    }
}
