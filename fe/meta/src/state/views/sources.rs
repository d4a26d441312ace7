//! What a materialized view needs of the tables and plain views that it reads: that they stay as
//! they are, keep their binlog, and have the indexes that a refresh searches.

use std::sync::Arc;

use freshet_types::schema::{Column, IndexDefinition};
use freshet_types::{Result, TableId, Tso, bail};
use itertools::Itertools;

use super::view::MaterializedView;
use crate::state::MetaState;
use crate::state::catalog::{CatalogObject, ViewDefinition};

impl MetaState {
    /// Says what is wrong, if a table, column or plain view that the view uses is no longer as it
    /// was. That can only happen while the view is in the recycle bin.
    pub fn broken_source(&self, view: &MaterializedView) -> Option<String> {
        for source in &view.sources {
            let Ok(table) = self.table(source.table) else {
                return Some("a table".to_owned());
            };
            let is_kept = |used: &&Column| {
                table.schema().column(used.id).is_some_and(|it| {
                    (&it.name, it.column_type, it.nullable)
                        == (&used.name, used.column_type, used.nullable)
                })
            };
            if let Some(column) = source.columns.iter().find(|it| !is_kept(it)) {
                return Some(format!("column '{}' of '{}'", column.name, table.name));
            }
        }
        let mut plain_views = view.plain_views.iter();
        let missing = plain_views.find(|(database, name)| {
            self.database_name(*database).is_err()
                || !matches!(self.object(*database, name), Some(CatalogObject::View(_)))
        });
        missing.map(|(_, name)| format!("view '{name}'"))
    }

    /// Fails if the change that led from `before` to this state took away something that a view
    /// uses, or gave it another name or meaning.
    pub(crate) fn check_view_sources_kept(&self, before: &Self) -> Result<()> {
        for view in self.materialized_views() {
            if before.table(view.table).is_err() || before.broken_source(view).is_some() {
                continue;
            }
            let renamed = view.sources.iter().find_map(|source| {
                let name = &before.tables[&source.table].name;
                let is_kept = self.table(source.table).is_ok_and(|it| it.name == *name);
                (!is_kept).then(|| format!("'{name}'"))
            });
            let redefined = view.plain_views.iter().find_map(|(database, name)| {
                let [old, new] = [before, self].map(|state| match state.object(*database, name) {
                    Some(CatalogObject::View(plain)) => Some(ViewDefinition {
                        comment: String::new(),
                        ..ViewDefinition::clone(plain)
                    }),
                    _ => None,
                });
                (old != new).then(|| format!("view '{name}'"))
            });
            if let Some(used) = renamed.or(redefined).or_else(|| self.broken_source(view)) {
                bail!(
                    Invalid,
                    "Cannot drop or change {used}, because {} uses it; drop that first",
                    self.describe_view(view)?
                );
            }
        }
        Ok(())
    }

    /// For each incremental view of a table, the TSO after which it needs the table's records. It
    /// is `None` for a view that has not been built, which will start from its builder's snapshot.
    pub fn view_offsets(&self, table: TableId) -> impl Iterator<Item = Option<Tso>> {
        let views = self.materialized_views();
        let views = views.filter(move |it| it.policy.is_incremental && it.reads(table));
        views.map(move |view| self.view_progress(view).read_through(table))
    }

    pub(crate) fn update_view_indexes(&mut self, view: &MaterializedView) {
        let sources = view.sources.iter().map(|source| source.table);
        for table in sources.chain(view.tables()) {
            self.index_for_views(table);
        }
    }

    /// Gives a table an index for each lookup of a view that its key and its own indexes cannot
    /// serve, and drops those that no view needs any more.
    pub(crate) fn index_for_views(&mut self, id: TableId) {
        let Ok(table) = self.table(id) else {
            return;
        };
        let layouts = self.materialized_views().flat_map(|view| &view.layout);
        let lookups = layouts.flat_map(|layout| &layout.lookups);
        let lookups = lookups.filter_map(|(table, columns)| (*table == id).then_some(columns));
        let mut definition = (*table.definition).clone();
        let schema = Arc::make_mut(&mut definition.schema);
        schema.indexes.retain(|index| !index.is_for_views);
        // A longer index may serve a shorter lookup too.
        for columns in lookups.sorted_by_key(|columns| columns.len()).rev() {
            let exists = |id| schema.column(id).is_some();
            if columns.iter().copied().all(exists) && !schema.can_search(columns) {
                schema.indexes.push(IndexDefinition::for_views(columns));
            }
        }
        if definition != *table.definition {
            self.replace_definition(id, &Arc::new(definition));
        }
    }
}
