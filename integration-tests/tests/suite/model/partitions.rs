//! Adds, truncates, drops and recovers partitions.

use std::ops::Range;

use anyhow::Result;
use itertools::Itertools;
use rand::Rng;
use rand::seq::IteratorRandom;

use super::ModelTest;
use super::reference::{
    ModelChange, ModelId, ModelPartition, ModelPartitionStatus, ModelPartitioning,
    ModelTransaction, PARTS,
};

impl ModelTest<'_> {
    /// Adds a partition with any free bounds, so it may overlap several dropped ones, or part of
    /// one.
    pub fn add_partition(&mut self, id: ModelId) -> Result<()> {
        let table = &self.reference.tables[&id];
        let is_free = |part: &i64| table.partition_of(Some(*part)).is_none();
        let Some(low) = (0..PARTS).filter(is_free).choose(&mut self.random) else {
            return self.drop_partition(id);
        };
        let free_values = (low..PARTS).take_while(is_free).count() as i64;
        let (layout, width) = (table.layout, self.random.random_range(1..=free_values));
        let partition = self.new_partition(low..low + width);
        self.alter(id, &format!("ADD {}", partition_sql(layout, &partition)))?;
        self.insert_partition(id, partition);
        self.count("partitions added");
        Ok(())
    }

    pub fn truncate(&mut self, table: ModelId) -> Result<()> {
        let (clause, partitions) = self.pick_partitions(table);
        let sql = format!("TRUNCATE TABLE {}{clause}", self.table(table).name);
        self.sessions.execute(&sql)?;
        self.remove_rows(table, &partitions);
        self.count("truncations");
        Ok(())
    }

    pub fn drop_partition(&mut self, table: ModelId) -> Result<()> {
        let live = self.table(table).live_partitions();
        let live = live.map(|partition| partition.id).collect_vec();
        if live.len() == 1 {
            return self.truncate(table);
        }
        let id = self.pick(&live);
        let (status, force) = match self.chance(0.8) {
            true => (ModelPartitionStatus::InRecycleBin, ""),
            false => (ModelPartitionStatus::Dropped, " FORCE"),
        };
        let name = &self.table(table).partition(id).name;
        self.alter(table, &format!("DROP PARTITION {name}{force}"))?;
        self.remove_rows(table, &[id]);
        self.reference.table_mut(table).partition_mut(id).status = status;
        self.count("partitions dropped");
        match self.chance(0.3) {
            true => self.add_partition(table),
            false => Ok(()),
        }
    }

    /// Recovers a dropped partition. The model treats it as a new partition, into which one commit
    /// inserts the old rows.
    pub fn recover_partition(&mut self, id: ModelId) -> Result<()> {
        let table = &self.reference.tables[&id];
        let partitions = table.partitions.iter();
        let in_bin = partitions.filter(|it| it.status == ModelPartitionStatus::InRecycleBin);
        let Some(name) = in_bin.clone().map(|it| &it.name).choose(&mut self.random) else {
            return self.drop_partition(id);
        };
        let namesakes = in_bin.filter(|it| it.name == *name);
        let old = namesakes
            .max_by_key(|it| it.dropped_at())
            .expect("there is one");
        let sql = format!("RECOVER PARTITION {name} FROM {}", table.name);
        if table.live_partitions().any(|live| live.overlaps(old)) {
            return self
                .sessions
                .expect_failure(&sql, &["overlap", "Duplicate partition"]);
        }
        self.sessions.execute(&sql)?;

        let dropped_at = old.dropped_at().expect("it is in the bin");
        let (old_id, rows) = (old.id, old.rows_at(dropped_at - 1).to_vec());
        let (name, parts) = (name.clone(), old.parts.clone());
        self.reference.table_mut(id).partition_mut(old_id).status = ModelPartitionStatus::Dropped;
        let partition = ModelPartition::new(self.reference.new_id(), name, parts);
        self.insert_partition(id, partition);
        let mut transaction = ModelTransaction::default();
        for row in rows {
            transaction.change(&self.reference, id, ModelChange::Put(row));
        }
        self.commit(transaction);
        self.count("partitions recovered");
        Ok(())
    }

    /// Makes a partition that is named after its lowest value, so that names are reused.
    pub fn new_partition(&mut self, parts: Range<i64>) -> ModelPartition {
        ModelPartition::new(self.reference.new_id(), format!("p{}", parts.start), parts)
    }

    /// The outcome of an open overwrite is undefined once its table gains a partition or a binlog.
    pub fn mark_overwrites_undefined(&mut self, table: ModelId) {
        for open in self.transactions.iter_mut().flatten() {
            open.undefined |= open.overwrites(table);
        }
    }

    fn insert_partition(&mut self, table: ModelId, partition: ModelPartition) {
        self.mark_overwrites_undefined(table);
        self.reference.table_mut(table).partitions.push(partition);
    }

    fn remove_rows(&mut self, table: ModelId, partitions: &[ModelId]) {
        let mut transaction = ModelTransaction::default();
        transaction.remove_rows(&self.reference, table, partitions);
        self.commit(transaction);
    }
}

pub fn partition_sql(layout: ModelPartitioning, partition: &ModelPartition) -> String {
    let (name, parts) = (&partition.name, partition.parts.clone());
    match layout {
        ModelPartitioning::List => format!("PARTITION {name} VALUES IN ({})", parts.format(", ")),
        _ => format!(
            "PARTITION {name} VALUES [('{}'), ('{}'))",
            parts.start, parts.end
        ),
    }
}
