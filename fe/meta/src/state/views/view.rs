//! A materialized view's entry in the catalog, and the lookups that find it.

use std::fmt;
use std::sync::Arc;

use freshet_types::schema::Column;
use freshet_types::{ColumnId, DatabaseId, RefreshMethod, Result, StreamId, TableId, Tso};
use serde::{Deserialize, Serialize};

use crate::state::MetaState;
use crate::state::catalog::{Table, ViewDefinition};
use crate::state::jobs::{RecurringSchedule, SavedSettings};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MaterializedView {
    /// The table that holds the view's rows.
    pub table: TableId,
    pub definition: ViewDefinition,
    pub settings: SavedSettings,
    /// The key, partitioning and distribution clauses, as they were written.
    pub storage_text: String,
    pub sources: Vec<ViewSource>,
    /// The plain views through which the query reads its sources.
    pub plain_views: Vec<(DatabaseId, String)>,
    pub references: Vec<ViewReference>,
    /// What [`MetaState::outside_names`] gave at CREATE.
    pub outside_names: Vec<Option<NamedObject>>,
    /// Whether the query gives the same rows for the same sources, as one with `NOW()` does not.
    pub is_deterministic: bool,
    pub policy: RefreshPolicy,
    /// Whether the first build waits for the trigger.
    pub is_deferred: bool,
    pub is_paused: bool,
    /// Set if this is the nameless view behind a stream on a plain view.
    pub stream: Option<StreamId>,
    /// What the last build made. Only an incremental view has it.
    pub layout: Option<ViewLayout>,
    pub created: Tso,
    /// The commit that created the view, or that last changed its policy or paused or resumed it.
    pub since: Tso,
}

/// A table or a materialized view that a view reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewSource {
    pub table: TableId,
    /// The columns that the query uses, as they were at CREATE. It is shown no others, so a new
    /// column cannot change what `*` or a name means.
    pub columns: Vec<Column>,
}

/// A name in the query, or in one of its plain views. Whoever wrote it must be allowed to read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewReference {
    /// The position of the plain view that has the name, if it is not the query itself.
    pub within: Option<usize>,
    pub target: ViewTarget,
}

/// What a reference means.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedObject {
    pub database: String,
    pub name: String,
    /// A plain view's query, default database and column names.
    pub definition: Option<(String, Option<String>, Vec<String>)>,
}

/// A position in [`MaterializedView::sources`] or [`MaterializedView::plain_views`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ViewTarget {
    Source(usize),
    PlainView(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefreshPolicy {
    /// The method that the user asked for.
    pub method: RefreshMethod,
    pub trigger: RefreshTrigger,
    /// Whether a refresh works from the sources' changes. Otherwise it runs the query.
    pub is_incremental: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RefreshTrigger {
    Commit,
    Manual,
    /// The times, and the text that follows SCHEDULE.
    Schedule(RecurringSchedule, String),
}

/// What an incremental view keeps beside its rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewLayout {
    /// Identifies the maintenance plan that filled the state tables. A release that plans the view
    /// differently must not use them, and rebuilds it.
    pub fingerprint: u64,
    pub state_tables: Vec<TableId>,
    /// The columns by which a refresh looks up rows: in sources, in state tables and in its own.
    pub lookups: Vec<(TableId, Vec<ColumnId>)>,
}

impl RefreshPolicy {
    pub fn method_in_use(&self) -> &'static str {
        match self.is_incremental {
            true => RefreshMethod::Incremental.name(),
            false => RefreshMethod::Complete.name(),
        }
    }
}

/// Formats the trigger as it follows `ON`.
impl fmt::Display for RefreshTrigger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Commit => write!(formatter, "COMMIT"),
            Self::Manual => write!(formatter, "MANUAL"),
            Self::Schedule(_, text) => write!(formatter, "SCHEDULE {text}"),
        }
    }
}

impl MaterializedView {
    /// Whether reading the view must give what its query would give now.
    pub fn is_always_current(&self) -> bool {
        self.policy.trigger == RefreshTrigger::Commit
    }

    /// Doris's name for the job that refreshes a view. It also decides which frontend does that.
    pub fn job_name(&self) -> String {
        format!("inner_mtmv_{}", self.table)
    }

    pub fn reads(&self, table: TableId) -> bool {
        self.sources.iter().any(|source| source.table == table)
    }

    pub fn state_tables(&self) -> &[TableId] {
        self.layout.as_ref().map_or(&[], |it| &it.state_tables)
    }

    /// The view's own table, and its state tables.
    pub fn tables(&self) -> impl Iterator<Item = TableId> {
        [self.table].into_iter().chain(self.state_tables().to_vec())
    }

    pub(crate) fn visit_ids(&mut self, visit: &mut impl FnMut(&mut u64)) {
        visit(&mut self.table.0);
        (self.sources.iter_mut()).for_each(|source| visit(&mut source.table.0));
        (self.plain_views.iter_mut()).for_each(|(database, _)| visit(&mut database.0));
        (self.stream.iter_mut()).for_each(|stream| visit(&mut stream.0));
        if let Some(layout) = &mut self.layout {
            let searched = layout.lookups.iter_mut().map(|(table, _)| table);
            (searched.chain(&mut layout.state_tables)).for_each(|table| visit(&mut table.0));
        }
    }
}

impl MetaState {
    /// Every materialized view that is not in the recycle bin with its database.
    pub fn materialized_views(&self) -> impl Iterator<Item = &Arc<MaterializedView>> {
        let views = self.materialized_views.values();
        views.filter(|view| self.table(view.table).is_ok())
    }

    /// A database's materialized views, also while it is in the recycle bin.
    pub fn materialized_views_in(
        &self,
        database: DatabaseId,
    ) -> impl Iterator<Item = &Arc<MaterializedView>> {
        let views = self.materialized_views.values();
        views.filter(move |view| self.tables[&view.table].database == database)
    }

    /// The view whose rows a table holds, if there is one.
    pub fn materialized_view(&self, table: TableId) -> Option<&Arc<MaterializedView>> {
        self.materialized_views.get(&table)
    }

    /// These views, and the `ON COMMIT` views that they read, directly or through others of that
    /// kind. Each comes after those that it reads.
    pub fn with_upstream_views<'a>(
        &'a self,
        views: impl IntoIterator<Item = &'a Arc<MaterializedView>>,
    ) -> Vec<&'a Arc<MaterializedView>> {
        let mut found = Vec::new();
        views
            .into_iter()
            .for_each(|view| self.add_with_upstream(view, &mut found));
        found
    }

    fn add_with_upstream<'a>(
        &'a self,
        view: &'a Arc<MaterializedView>,
        found: &mut Vec<&'a Arc<MaterializedView>>,
    ) {
        if found.iter().any(|known| known.table == view.table) {
            return;
        }
        let sources = view.sources.iter();
        let upstream = sources.filter_map(|it| self.materialized_view(it.table));
        for source in upstream.filter(|it| it.is_always_current()) {
            self.add_with_upstream(source, found);
        }
        found.push(view);
    }

    /// How a message refers to a view, such as `materialized view 'shop.totals'`.
    pub fn describe_view(&self, view: &MaterializedView) -> Result<String> {
        let Table { database, name, .. } = &**self.table(view.table)?;
        let database = self.database_name(*database)?;
        Ok(match view.stream {
            Some(stream) => format!("stream '{database}.{}'", self.stream(stream)?.name),
            None => format!("materialized view '{database}.{name}'"),
        })
    }
}
