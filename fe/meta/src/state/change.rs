//! Applying changes to the catalog. Whatever a concurrent statement could make untrue is checked
//! here; the rest was checked when the change was built.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_common::partition::{Bounds, Partitioning};
use freshet_common::schema::Recording;
use freshet_common::settings::Limits;
use freshet_common::{DatabaseId, PartitionId, Result, StreamId, TableId, Tso, bail, error};
use itertools::Itertools;

use super::{
    Change, Definition, NewPartition, Object, Offset, Partition, Position, State, Stream, Table,
    Tablet,
};

impl State {
    pub(super) fn change(&mut self, change: &Change) -> Result<()> {
        self.check_not_restoring()?;
        match change {
            Change::CreateDatabase { id, name } => {
                if self.databases.insert(name.clone(), *id).is_some() {
                    bail!(
                        DatabaseExists,
                        "Can't create database '{name}'; database exists"
                    );
                }
            }
            Change::DropDatabase { name } => self.drop_database(name)?,
            Change::CreateTable {
                id,
                database,
                name,
                definition,
            } => {
                self.claim_name(*database, name, Object::Table(*id))?;
                let table = Table {
                    id: *id,
                    database: *database,
                    name: name.clone(),
                    definition: definition.clone(),
                    revision: 1,
                    partitions: Vec::new(),
                    earliest_version: None,
                    is_cleaned: false,
                };
                self.tables.insert(*id, Arc::new(table));
            }
            Change::Redefine {
                table,
                revision,
                definition,
            } => {
                self.redefine(*table, *revision, definition)?;
            }
            Change::RenameTable { table, name } => {
                self.release_table_name(*table)?;
                self.name_table(*table, name)?;
            }
            Change::ReplaceTable {
                table,
                replacement,
                swap,
            } => {
                let name = self.release_table_name(*table)?;
                let other_name = self.release_table_name(*replacement)?;
                self.name_table(*table, &other_name)?;
                self.name_table(*replacement, &name)?;
                if !swap {
                    self.drop_table(*table)?;
                }
            }
            Change::DropTable(table) => self.drop_table(*table)?,
            Change::AddPartitions { table, partitions } => {
                for new in partitions {
                    let partition = self.create_partition(*table, new, &new.name)?;
                    self.table_mut(*table)?.partitions.push(partition);
                }
                arrange_partitions(self.table_mut(*table)?)?;
            }
            Change::ReplacePartitions { table, partitions } => {
                for new in partitions {
                    self.replace_partition(*table, new)?;
                }
                self.note_truncation(*table, "TRUNCATE or INSERT OVERWRITE")?;
            }
            Change::RenamePartition { table, from, to } => {
                let table = self.table_mut(*table)?;
                let id = table.partition(from)?.id;
                for partition in table.partitions.iter_mut().filter(|p| p.id == id) {
                    Arc::make_mut(partition).name = to.clone();
                }
                arrange_partitions(table)?;
            }
            Change::DropPartition { table, name } => {
                let dropped = self.table(*table)?.partition(name)?.clone();
                self.table_mut(*table)?
                    .partitions
                    .retain(|p| p.id != dropped.id);
                self.discard_partition(*table, &dropped);
                self.note_truncation(*table, "DROP PARTITION")?;
            }
            Change::CreateView {
                database,
                name,
                view,
                replace,
            } => {
                if *replace && matches!(self.object(*database, name), Some(Object::View(_))) {
                    self.names.remove(&(*database, name.clone()));
                }
                self.claim_name(*database, name, Object::View(view.clone()))?;
            }
            Change::DropView { database, name } => {
                let dropped = self.names.remove(&(*database, name.clone()));
                if !matches!(dropped, Some(Object::View(_))) {
                    bail!(UnknownTable, "Unknown table '{name}'");
                }
            }
            Change::Account(name, change) => self.change_account(name, change)?,
            Change::CreateStream(stream) => self.create_stream(stream)?,
            Change::CommentStream { stream, comment } => {
                self.stream_mut(*stream)?.comment = comment.clone();
            }
            Change::SeekStream(stream, point) => self.seek(*stream, *point)?,
            Change::DropStream(stream) => self.drop_stream(*stream)?,
            Change::CreateJob(job) => self.create_job(job)?,
            Change::ChangeJob {
                name,
                since,
                change,
            } => self.change_job(name, *since, *change)?,
        }
        Ok(())
    }

    fn claim_name(&mut self, database: DatabaseId, name: &str, object: Object) -> Result<()> {
        self.database_name(database)?;
        if self
            .names
            .insert((database, name.to_owned()), object)
            .is_some()
        {
            bail!(TableExists, "Table '{name}' already exists");
        }
        Ok(())
    }

    fn drop_database(&mut self, name: &str) -> Result<()> {
        let id = self.database(name)?;
        for (name, object) in self.clone().objects(id) {
            match object {
                Object::Table(table) => self.drop_table(*table)?,
                Object::Stream(stream) => self.drop_stream(*stream)?,
                Object::View(_) => drop(self.names.remove(&(id, name.to_owned()))),
            }
        }
        self.drop_jobs_in(id);
        self.forget_labels(|database, _| database == id);
        self.databases.remove(name);
        Ok(())
    }

    pub(super) fn table_mut(&mut self, id: TableId) -> Result<&mut Table> {
        self.table(id)?;
        Ok(Arc::make_mut(&mut self.tables[&id]))
    }

    fn redefine(&mut self, id: TableId, revision: u64, definition: &Arc<Definition>) -> Result<()> {
        let tso = self.last_tso();
        let table = self.table_mut(id)?;
        if table.revision != revision {
            bail!(
                Conflict,
                "Table '{}' was altered by another statement",
                table.name
            );
        }
        let was_off = table.schema().recording == Recording::Off;
        if was_off && definition.schema.recording != Recording::Off {
            table.earliest_version = Some(tso);
        }
        table.definition = definition.clone();
        table.revision += 1;
        Ok(())
    }

    fn release_table_name(&mut self, id: TableId) -> Result<String> {
        let table = self.table(id)?.clone();
        self.names.remove(&(table.database, table.name.clone()));
        Ok(table.name.clone())
    }

    fn name_table(&mut self, id: TableId, name: &str) -> Result<()> {
        let table = self.table_mut(id)?;
        table.name = name.to_owned();
        if table.definition.partitioning == Partitioning::None {
            Arc::make_mut(&mut table.partitions[0]).name = name.to_owned();
        }
        let database = table.database;
        self.claim_name(database, name, Object::Table(id))
    }

    fn drop_table(&mut self, id: TableId) -> Result<()> {
        self.release_table_name(id)?;
        for partition in &self.table(id)?.clone().partitions {
            self.discard_partition(id, partition);
        }
        self.tables.remove(&id);
        Ok(())
    }

    fn create_partition(
        &mut self,
        table: TableId,
        new: &NewPartition,
        name: &str,
    ) -> Result<Arc<Partition>> {
        for (id, replicas) in &new.tablets {
            if let Some(gone) = replicas.iter().find(|r| self.backend(r.backend).is_none()) {
                bail!(
                    Unavailable,
                    "Backend {} was removed during the statement",
                    gone.backend
                );
            }
            let tablet = Tablet {
                table,
                replicas: replicas.clone(),
                moving: None,
                leaving: Vec::new(),
                version: Tso::ZERO,
                cleaned: Tso::ZERO,
                revision: 0,
            };
            self.tablets.insert(*id, tablet);
        }
        Ok(Arc::new(Partition {
            id: new.id,
            name: name.to_owned(),
            bounds: new.bounds.clone(),
            tablets: new.tablets.iter().map(|(id, _)| *id).collect(),
        }))
    }

    fn replace_partition(&mut self, id: TableId, new: &NewPartition) -> Result<()> {
        let partitions = &self.table(id)?.partitions;
        let position = partitions
            .binary_search_by(|partition| partition.bounds.cmp(&new.bounds))
            .map_err(|_| error!(UnknownPartition, "Partition '{}' was dropped", new.name))?;
        let old = partitions[position].clone();
        let partition = self.create_partition(id, new, &old.name)?;
        self.table_mut(id)?.partitions[position] = partition;
        self.discard_partition(id, &old);
        Ok(())
    }

    /// Removes a partition's tablets and offsets.
    fn discard_partition(&mut self, table: TableId, partition: &Partition) {
        for id in &partition.tablets {
            let tablet = self
                .tablets
                .remove(id)
                .expect("a partition's tablets exist");
            for replica in tablet.all_replicas() {
                self.drop_replica(*id, &tablet, replica);
            }
        }
        for stream in self.streams.values().filter(|stream| stream.table == table) {
            self.offsets.remove(&(stream.id, partition.id));
        }
    }

    fn create_stream(&mut self, stream: &Arc<Stream>) -> Result<()> {
        self.claim_name(stream.database, &stream.name, Object::Stream(stream.id))?;
        for partition in &self.table(stream.table)?.clone().partitions {
            let offset = Offset {
                position: match stream.show_initial_rows {
                    true => Position::OwesInitialRows,
                    false => Position::caught_up(self.head(partition)),
                },
                consumed_by: None,
            };
            self.offsets.insert((stream.id, partition.id), offset);
        }
        self.streams.insert(stream.id, stream.clone());
        Ok(())
    }

    fn drop_stream(&mut self, id: StreamId) -> Result<()> {
        let stream = self.stream(id)?.clone();
        self.names.remove(&(stream.database, stream.name.clone()));
        self.streams.remove(&id);
        let keys = (id, PartitionId(0))..=(id, PartitionId(u64::MAX));
        for (key, _) in self.offsets.clone().range(keys) {
            self.offsets.remove(key);
        }
        Ok(())
    }
}

/// Sorts a table's partitions, and checks that no two share a name or a value.
fn arrange_partitions(table: &mut Table) -> Result<()> {
    if table.partitions.len() > Limits::PARTITIONS_CEILING {
        bail!(
            LimitExceeded,
            "Table '{}' would have more than the limit of {} partitions",
            table.name,
            Limits::PARTITIONS_CEILING
        );
    }
    let names = table.partitions.iter().map(|partition| &partition.name);
    if let Some(name) = names.duplicates_by(|name| name.to_ascii_lowercase()).next() {
        bail!(
            DuplicatePartition,
            "Duplicate partition name '{name}': it already exists"
        );
    }
    table.partitions.sort_by(|a, b| a.bounds.cmp(&b.bounds));
    let mut owners = BTreeMap::new();
    let mut below = None;
    for partition in &table.partitions {
        let overlapped = match &partition.bounds {
            Bounds::All => None,
            Bounds::Range { low, high } => {
                let below = below.replace((high, &partition.name));
                below.filter(|(end, _)| *end > low).map(|(_, name)| name)
            }
            Bounds::List(tuples) => {
                let mut tuples = tuples.iter();
                tuples.find_map(|tuple| owners.insert(tuple, &partition.name))
            }
        };
        if let Some(other) = overlapped {
            bail!(
                DuplicatePartition,
                "Partitions '{other}' and '{}' overlap",
                partition.name
            );
        }
    }
    Ok(())
}
