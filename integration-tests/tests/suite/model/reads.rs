//! Chooses what to read of a table or a stream, among the reads whose answer the manual specifies.

use itertools::Itertools;
use rand::Rng;
use rand::seq::IteratorRandom;

use super::ModelTest;
use super::reference::{
    CommitNumber, ModelBatch, ModelId, ModelPartition, ModelRead, ModelReadForm, ModelTable,
    ModelTransaction,
};

impl ModelTest<'_> {
    /// Picks a PARTITION clause, which may be empty, and returns it with the live partitions that
    /// it covers.
    pub fn pick_partitions(&mut self, table: ModelId) -> (String, Vec<ModelId>) {
        let table = &self.reference.tables[&table];
        let live = table.live_partitions().map(|partition| partition.id);
        if self.random.random_bool(0.7) {
            return (String::new(), live.collect());
        }
        let count = self.random.random_range(1..=2);
        let named = live.choose_multiple(&mut self.random, count);
        (partition_clause(table, &named), named)
    }

    /// Picks the partitions that a read of history covers. `None` means all of them.
    pub fn pick_history(&mut self, table: ModelId) -> Option<Vec<ModelId>> {
        let (clause, named) = self.pick_partitions(table);
        let table = self.table(table);
        let is_covered =
            |it: &&ModelPartition| named.iter().any(|id| table.partition(*id).overlaps(it));
        let covered = table.partitions.iter().filter(is_covered);
        (!clause.is_empty()).then(|| covered.map(|it| it.id).collect())
    }

    /// Picks a stream. It prefers one that a transaction has pinned or that has a batch to repeat,
    /// to provoke races and repeated reads. It returns `None` if the session's transaction has
    /// consumed past a batch that awaits repeating, since what it would see is undefined.
    pub fn pick_stream(&mut self) -> Option<ModelId> {
        let streams = &self.reference.streams;
        let is_busy = |id: &&ModelId| {
            let mut open = self.transactions.iter().flatten();
            let mut progress = streams[id].progress.values();
            open.any(|it| it.pins.contains_key(id)) || progress.any(|it| it.delivered.is_some())
        };
        let busy = streams.keys().filter(is_busy).choose(&mut self.random);
        let busy = busy.filter(|_| self.random.random_bool(0.5));
        let id = *busy.or_else(|| streams.keys().choose(&mut self.random))?;
        let pin = self.transaction().and_then(|open| open.pins.get(&id));
        pin.is_none_or(|pin| !pin.passed_over_delivered())
            .then_some(id)
    }

    /// A plain SELECT of all the stream's pending changes.
    pub fn whole_read(&self, id: ModelId) -> ModelRead {
        ModelRead {
            stream: id,
            form: ModelReadForm::Changes,
            partitions: self.reference.stream(id).1.partition_ids(),
            is_whole: true,
            max_rows: None,
            consumes: false,
        }
    }

    /// Picks a read of the stream, sometimes with a PARTITION clause or through `@next`.
    pub fn pick_read(&mut self, id: ModelId, form: ModelReadForm, consumes: bool) -> ModelRead {
        let mut read = ModelRead {
            form,
            consumes,
            ..self.whole_read(id)
        };
        let (clause, named) = self.pick_partitions(self.reference.streams[&id].table);
        if let Some(partitions) = self.narrow(&read, &named).filter(|_| !clause.is_empty()) {
            (read.partitions, read.is_whole) = (partitions, false);
        }
        if form == ModelReadForm::Changes && self.chance(0.35) {
            read.max_rows = self.pick_max_rows(&read);
        }
        read
    }

    /// Returns the partitions that the read would cover if it named `named`, or `None` in the cases
    /// below, where the reference cannot predict the result.
    fn narrow(&self, read: &ModelRead, named: &[ModelId]) -> Option<Vec<ModelId>> {
        let (stream, table) = self.reference.stream(read.stream);
        let batch = self.batch(read);
        let ids = table.with_overlapping(named, |_| true);
        let covered = || ids.iter().map(|id| table.partition(*id));
        let offset = |it: &ModelPartition| batch.positions.get(&it.id).map(|at| at.progress.offset);
        let is_unconsumed = |it: &ModelPartition| offset(it) < Some(it.head());

        // The partitions have changed since the transaction fixed its batch.
        let pin = self.transaction().and_then(|it| it.pins.get(&read.stream));
        let pinned_after = pin.map_or(CommitNumber::MAX, |pin| pin.pinned_after);
        if covered().any(|it| offset(it).is_none() || it.dropped_at() > Some(pinned_after)) {
            return None;
        }

        // A partition is reached only through a dropped one that has no pending changes, which the
        // server may have forgotten.
        let has_input = |it: &ModelPartition| {
            batch
                .positions
                .get(&it.id)
                .is_some_and(|at| at.size(it) > 0)
        };
        let links = table.with_overlapping(named, has_input);
        let is_linked =
            |it: &ModelPartition| links.iter().any(|id| table.partition(*id).overlaps(it));
        if covered().any(|it| is_unconsumed(it) && !is_linked(it)) {
            return None;
        }

        // The read would cover another partition's truncated rows, which the reference cannot read
        // apart from the rest of that partition.
        let others = table.live_partitions().filter(|it| !named.contains(&it.id));
        let mut truncated =
            others.filter(|it| it.removals(offset(it).unwrap_or(0) + 1..).count() > 0);
        if truncated.any(|other| covered().any(|it| it.overlaps(other))) {
            return None;
        }

        // The server may refuse the reset. The SQL scripts cover that.
        let is_within =
            |it: &ModelPartition| named.iter().any(|id| table.partition(*id).covers(it));
        let reaches_beyond = covered().any(|it| is_unconsumed(it) && !is_within(it));
        if read.form == ModelReadForm::Reset && (stream.is_stale || reaches_beyond) {
            return None;
        }
        Some(ids)
    }

    /// Picks a `max_rows`. Returns `None` if a new batch would hold initial rows, whose position
    /// among the commits may be that of a write which left no record.
    pub fn pick_max_rows(&mut self, read: &ModelRead) -> Option<usize> {
        let max_rows = self.pick(&[1, 2, 3, 5, 8, 20]);
        let batch = self.batch(read);
        let owes = batch.initial_rows_pending(&self.whole_read(read.stream));
        (!owes || batch.is_repeated_to(read)).then_some(max_rows)
    }

    /// Whether the session may read `@reset()`. It may not if its transaction has pinned a bounded
    /// batch, or has consumed any partition while a batch awaits repeating.
    pub fn may_reset(&self, id: ModelId) -> bool {
        let pin = self.transaction().and_then(|open| open.pins.get(&id));
        pin.is_none_or(|pin| {
            let mut positions = pin.batch.positions.values();
            let is_free =
                pin.consumed.is_empty() || positions.all(|at| at.progress.delivered.is_none());
            is_free && !pin.batch.is_bounded
        })
    }

    /// The batch that the session would get.
    pub fn batch(&self, read: &ModelRead) -> ModelBatch {
        let none = ModelTransaction::default();
        let transaction = self.transaction().unwrap_or(&none);
        transaction.batch(&self.reference, read)
    }

    /// The SQL for the read, as an item of a FROM clause.
    pub fn read_sql(&self, read: &ModelRead) -> String {
        let (stream, table) = self.reference.stream(read.stream);
        let suffix = match (read.form, read.max_rows) {
            (ModelReadForm::Changes, None) => String::new(),
            (ModelReadForm::Changes, Some(max_rows)) => {
                format!(r#"@next("max_rows" = "{max_rows}")"#)
            }
            (ModelReadForm::Snapshot, _) => "@snapshot()".to_owned(),
            (ModelReadForm::Reset, _) => "@reset()".to_owned(),
        };
        match read.is_whole {
            true => format!("{}{suffix}", stream.name),
            false => format!(
                "{}{suffix}{}",
                stream.name,
                partition_clause(table, &read.partitions)
            ),
        }
    }
}

/// The names of the live ones among these partitions.
pub fn partition_names(table: &ModelTable, partitions: &[ModelId]) -> String {
    let live = table.live_partitions();
    let named = live.filter(|partition| partitions.contains(&partition.id));
    named.map(|partition| &partition.name).join(",")
}

pub fn partition_clause(table: &ModelTable, partitions: &[ModelId]) -> String {
    format!(" PARTITION ({})", partition_names(table, partitions))
}
