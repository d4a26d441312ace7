//! Lends a maintenance plan the tables of one refresh.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use freshet_client::write::RowChange;
use freshet_exec::distributed::QueryCoordinator;
use freshet_meta::{MaterializedView, Table};
use freshet_planner::{QueryPlan, Relation, ViewTable, ViewTables, ViewWrite};
use freshet_types::schema::DELETE_SIGN;
use freshet_types::{Result, TableId};

use super::storage::{id_of, key_of};
use crate::context::StatementContext;
use crate::{read, write};

pub struct RefreshTables<'a, 'c> {
    context: &'a mut StatementContext<'c>,
    view: &'a MaterializedView,
    state_tables: &'a [TableId],
    /// How many rows have been written to or removed from the view's own table.
    pub rows_written: u64,
}

impl<'a, 'c> RefreshTables<'a, 'c> {
    pub fn new(
        context: &'a mut StatementContext<'c>,
        view: &'a MaterializedView,
        state_tables: &'a [TableId],
    ) -> Self {
        Self {
            context,
            view,
            state_tables,
            rows_written: 0,
        }
    }
}

pub fn provider_of(relation: Relation) -> Arc<dyn TableProvider> {
    match relation {
        Relation::Table { provider, .. } => provider,
        Relation::View { .. } => unreachable!("a stored table has a provider"),
    }
}

#[async_trait]
impl ViewTables for RefreshTables<'_, '_> {
    fn rows(&self, table: ViewTable) -> Result<Arc<dyn TableProvider>> {
        let (context, id) = (&*self.context, id_of(self.view, self.state_tables, table));
        let stored = context.state.table(id)?;
        Ok(provider_of(match table {
            ViewTable::Source(at) => {
                read::source_rows(context, stored, &self.view.sources[at].columns)?
            }
            _ => read::own_rows(context, stored)?,
        }))
    }

    fn result_key(&self) -> Option<Vec<usize>> {
        key_of(self.context.state.table(self.view.table).ok()?)
    }

    fn coordinator(&self) -> Option<QueryCoordinator> {
        self.context.coordinator()
    }

    async fn write(
        &mut self,
        table: ViewTable,
        kind: ViewWrite,
        mut rows: QueryPlan,
    ) -> Result<u64> {
        let (context, id) = (
            &mut *self.context,
            id_of(self.view, self.state_tables, table),
        );
        let stored = context.state.table(id)?.clone();
        let count = if kind == ViewWrite::Remove {
            let change = RowChange::Delete { is_joined: false };
            write::stage_changes(context, &stored, None, &change, rows.execute().await?).await?
        } else {
            let mut names = Vec::from_iter(stored.all_columns().iter().map(|it| it.name.clone()));
            names.extend((kind == ViewWrite::Upsert).then(|| DELETE_SIGN.to_owned()));
            if let Some(coordinator) = context.coordinator() {
                rows.distribute_with(coordinator);
            }
            insert(context, &stored, &names, &rows).await?
        };
        if table == ViewTable::Result {
            self.rows_written += count;
        }
        Ok(count)
    }
}

/// Writes rows, and lets the context see the partitions that were created for them.
async fn insert(
    context: &mut StatementContext<'_>,
    table: &Arc<Table>,
    columns: &[String],
    rows: &QueryPlan,
) -> Result<u64> {
    let known = context.work.changes.len();
    let count = write::insert_planned(context, table, Some(columns), rows).await?;
    for change in context.work.changes.split_off(known) {
        context.change(change)?;
    }
    Ok(count)
}
