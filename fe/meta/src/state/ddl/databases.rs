//! Naming and dropping databases, and giving out the names within one.

use freshet_types::{DatabaseId, Result, bail};

use crate::state::MetaState;
use crate::state::catalog::CatalogObject;

impl MetaState {
    pub(super) fn name_database(&mut self, id: DatabaseId, name: &str) -> Result<()> {
        if self.databases.insert(name.to_owned(), id).is_some() {
            bail!(
                DatabaseExists,
                "Can't create database '{name}'; database exists"
            );
        }
        self.database_names.insert(id, name.to_owned());
        Ok(())
    }

    pub(super) fn release_database_name(&mut self, name: &str) -> Result<DatabaseId> {
        let id = self.database(name)?;
        self.databases.remove(name);
        self.database_names.remove(&id);
        Ok(id)
    }

    /// Permanently drops a database and everything in it. Its name must have been removed already.
    pub(super) fn discard_database(&mut self, id: DatabaseId) {
        for (name, object) in self.clone().objects(id) {
            self.names.remove(&(id, name.to_owned()));
            match object {
                CatalogObject::Table(table) => self.discard_table(*table),
                CatalogObject::Stream(stream) => self.discard_stream(*stream),
                CatalogObject::View(_) => {}
            }
        }
        for (key, _) in self.clone().database_properties(id) {
            self.database_properties.remove(&(id, key.to_owned()));
        }
        self.purge_all(|recycled| recycled.database == id);
        self.drop_jobs_in(id);
        self.forget_labels(|database, _| database == id);
    }

    pub(crate) fn claim_name(
        &mut self,
        database: DatabaseId,
        name: &str,
        object: CatalogObject,
    ) -> Result<()> {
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
}
