//! Applying changes to the catalog. Whatever a concurrent statement could make untrue is checked
//! here; the rest was checked when the change was built.

use std::collections::BTreeMap;
use std::sync::Arc;

use freshet_env::settings::Limits;
use freshet_types::partition::{Bounds, Partitioning};
use freshet_types::schema::Recording;
use freshet_types::{ClusterVersion, DatabaseId, Result, StreamId, TableId, Tso, bail, error};
use itertools::Itertools;

use super::{
    Change, Definition, NewPartition, Object, Offset, OnTruncate, Partition, Position,
    RecycledObject, RetiredPartition, State, Stream, Table, Tablet,
};

impl State {
    pub(super) fn change(&mut self, change: &Change) -> Result<()> {
        self.check_not_restoring()?;
        match change {
            Change::CreateDatabase { id, name } => self.name_database(*id, name)?,
            Change::DropDatabase { name } => {
                let id = self.database(name)?;
                self.databases.remove(name);
                self.discard_database(id);
            }
            Change::RecycleDatabase { name } => self.recycle_database(name)?,
            Change::SetDatabaseProperty {
                database,
                key,
                value,
            } => {
                self.database_name(*database)?;
                let key = (*database, key.clone());
                match value {
                    Some(value) => self.database_properties.insert(key, value.clone()),
                    None => self.database_properties.remove(&key),
                };
            }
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
                    is_recycled: false,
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
                force,
            } => self.replace_table(*table, *replacement, *swap, *force)?,
            Change::DropTable(table) => self.drop_table(*table)?,
            Change::RecycleTable(id) => self.recycle_table(*id, &self.table(*id)?.name.clone())?,
            Change::Recover {
                id,
                name,
                rewritten,
            } => self.recover(*id, name, rewritten)?,
            Change::Purge(id) => self.purge(*id)?,
            Change::AddPartitions { table, partitions } => {
                for new in partitions {
                    let partition = self.create_partition(*table, new, &new.name)?;
                    self.table_mut(*table)?.partitions.push(partition);
                }
                arrange_partitions(self.table_mut(*table)?)?;
            }
            Change::ReplacePartitions {
                table,
                partitions,
                after_lsn,
            } => {
                let mut after_lsn = *after_lsn;
                for new in partitions {
                    let old = self.replace_partition(*table, new)?;
                    self.remove_partition(*table, &old, after_lsn)?;
                    self.release_tablets(*table, &old);
                    after_lsn = after_lsn.map(|lsn| lsn + RetiredPartition::lsn_count(&old));
                }
                self.note_truncation(*table, "TRUNCATE or INSERT OVERWRITE");
            }
            Change::RenamePartition { table, from, to } => {
                let table = self.table_mut(*table)?;
                let id = table.partition(from)?.id;
                for partition in table.partitions.iter_mut().filter(|p| p.id == id) {
                    Arc::make_mut(partition).name = to.clone();
                }
                arrange_partitions(table)?;
            }
            Change::DropPartition {
                table,
                name,
                after_lsn,
                recycles,
            } => {
                let dropped = self.table(*table)?.partition(name)?.clone();
                self.table_mut(*table)?
                    .partitions
                    .retain(|p| p.id != dropped.id);
                self.remove_partition(*table, &dropped, *after_lsn)?;
                if *recycles {
                    let object = RecycledObject::Partition(*table, dropped.clone());
                    self.recycle(&dropped.name, self.table(*table)?.database, object);
                }
                self.release_tablets(*table, &dropped);
                self.note_truncation(*table, "DROP PARTITION");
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
            Change::AlterView {
                database,
                name,
                old,
                new,
            } => {
                self.database_name(*database)?;
                let new = Object::View(new.clone());
                let replaced = self.names.insert((*database, name.clone()), new);
                if replaced != Some(Object::View(old.clone())) {
                    bail!(Conflict, "View '{name}' was changed by another statement");
                }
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
            Change::SetOnTruncate(stream, on_truncate) => {
                self.set_on_truncate(*stream, *on_truncate)?
            }
            Change::SeekStream(stream, point) => self.seek(*stream, *point)?,
            Change::DropStream(id) => {
                let stream = self.stream(*id)?.clone();
                self.names.remove(&(stream.database, stream.name.clone()));
                self.discard_stream(*id);
            }
            Change::CreateJob(job) => self.create_job(job)?,
            Change::ChangeJob {
                name,
                since,
                change,
            } => self.change_job(name, *since, *change)?,
        }
        Ok(())
    }

    fn set_on_truncate(&mut self, id: StreamId, on_truncate: OnTruncate) -> Result<()> {
        let stream = self.stream(id)?;
        let is_sent =
            |it: &Arc<RetiredPartition>| self.offset(id, it.partition.id).delivered.is_some();
        // The batch must be sent again as it was, and the setting decides its rows.
        if stream.on_truncate != Some(on_truncate) && self.retired_ahead_of(stream).any(is_sent) {
            bail!(
                Invalid,
                "Stream '{}' has sent a batch with a truncation in it, which is not acknowledged \
                 yet. Consume that batch before changing on_truncate",
                stream.name
            );
        }
        self.stream_mut(id)?.on_truncate = Some(on_truncate);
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

    pub(super) fn name_database(&mut self, id: DatabaseId, name: &str) -> Result<()> {
        if self.databases.insert(name.to_owned(), id).is_some() {
            bail!(
                DatabaseExists,
                "Can't create database '{name}'; database exists"
            );
        }
        Ok(())
    }

    /// For a database that has lost its name.
    pub(super) fn discard_database(&mut self, id: DatabaseId) {
        for (name, object) in self.clone().objects(id) {
            self.names.remove(&(id, name.to_owned()));
            match object {
                Object::Table(table) => self.discard_table(*table),
                Object::Stream(stream) => self.discard_stream(*stream),
                Object::View(_) => {}
            }
        }
        for (key, _) in self.clone().database_properties(id) {
            self.database_properties.remove(&(id, key.to_owned()));
        }
        self.purge_all(|recycled| recycled.database == id);
        self.drop_jobs_in(id);
        self.forget_labels(|database, _| database == id);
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

    pub(super) fn release_table_name(&mut self, id: TableId) -> Result<String> {
        let table = self.table(id)?.clone();
        self.names.remove(&(table.database, table.name.clone()));
        Ok(table.name.clone())
    }

    pub(super) fn name_table(&mut self, id: TableId, name: &str) -> Result<()> {
        let table = self.table_mut(id)?;
        table.name = name.to_owned();
        if table.definition.partitioning == Partitioning::None {
            Arc::make_mut(&mut table.partitions[0]).name = name.to_owned();
        }
        let database = table.database;
        self.claim_name(database, name, Object::Table(id))
    }

    fn replace_table(
        &mut self,
        id: TableId,
        replacement: TableId,
        swap: bool,
        force: bool,
    ) -> Result<()> {
        let is_careful = !force && self.cluster_version() >= ClusterVersion::V2;
        if is_careful
            && self
                .streams_on(id)
                .chain(self.streams_on(replacement))
                .next()
                .is_some()
        {
            bail!(
                Conflict,
                "A stream was created on one of the tables during the statement"
            );
        }
        let name = self.release_table_name(id)?;
        let other_name = self.release_table_name(replacement)?;
        self.name_table(id, &other_name)?;
        self.name_table(replacement, &name)?;
        match (swap, is_careful) {
            (true, _) => Ok(()),
            (false, true) => self.recycle_table(id, &name),
            (false, false) => self.drop_table(id),
        }
    }

    fn drop_table(&mut self, id: TableId) -> Result<()> {
        self.release_table_name(id)?;
        self.discard_table(id);
        Ok(())
    }

    /// For a table that has lost its name.
    pub(super) fn discard_table(&mut self, id: TableId) {
        self.purge_all(
            |it| matches!(it.object, RecycledObject::Partition(table, _) if table == id),
        );
        let before = self.clone();
        for retired in before.retired_partitions(id) {
            self.discard_retired(id, retired);
        }
        for partition in &before.tables[&id].partitions {
            self.forget_offsets(id, partition.id);
            self.release_tablets(id, partition);
        }
        self.tables.remove(&id);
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
                last_delete: None,
                removed: None,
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

    /// Returns the partition that had the place.
    fn replace_partition(&mut self, id: TableId, new: &NewPartition) -> Result<Arc<Partition>> {
        let partitions = &self.table(id)?.partitions;
        let position = partitions
            .binary_search_by(|partition| partition.bounds.cmp(&new.bounds))
            .map_err(|_| error!(UnknownPartition, "Partition '{}' was dropped", new.name))?;
        let old = partitions[position].clone();
        let partition = self.create_partition(id, new, &old.name)?;
        self.table_mut(id)?.partitions[position] = partition;
        Ok(old)
    }

    fn create_stream(&mut self, stream: &Arc<Stream>) -> Result<()> {
        self.claim_name(stream.database, &stream.name, Object::Stream(stream.id))?;
        for partition in &self.table(stream.table)?.clone().partitions {
            let offset = Offset {
                position: match stream.show_initial_rows {
                    true => Position::OwesInitialRows,
                    false => Position::caught_up(self.head(partition)),
                },
                ..Offset::default()
            };
            self.offsets.insert((stream.id, partition.id), offset);
        }
        self.insert_stream(stream.clone());
        Ok(())
    }

    fn discard_stream(&mut self, id: StreamId) {
        self.streams.remove(&id);
        for (partition, _) in self.clone().offsets_of(id) {
            self.offsets.remove(&(id, partition));
        }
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
