//! Creating, altering and dropping a materialized view.

use std::sync::Arc;

use freshet_types::{DatabaseId, Result, TableId, bail};
use serde::{Deserialize, Serialize};

use super::progress::ViewProgress;
use super::view::{MaterializedView, RefreshPolicy, RefreshTrigger, ViewLayout, ViewSource};
use crate::state::MetaState;

/// A change to the view whose rows a table holds. Dropping that table drops the view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ViewChange {
    /// Makes a table that the same commit creates into a view.
    Create(Arc<MaterializedView>),
    SetPolicy(RefreshPolicy),
    SetPaused(bool),
    /// Replaces the state tables with ones that the same commit creates.
    SetLayout(ViewLayout),
}

impl MetaState {
    pub(crate) fn change_view(&mut self, id: TableId, change: &ViewChange) -> Result<()> {
        let (tso, name) = (self.last_tso(), self.table(id)?.name.clone());
        let old = self.materialized_views.get(&id).cloned();
        let mut view = match (change, &old) {
            (ViewChange::Create(view), None) => MaterializedView {
                created: tso,
                ..MaterializedView::clone(view)
            },
            (ViewChange::Create(_), Some(_)) | (_, None) => {
                bail!(Conflict, "'{name}' was replaced by another statement")
            }
            (_, Some(old)) => MaterializedView::clone(old),
        };
        let progress = self.view_progress.entry(id).or_default();
        progress.revision += 1;
        match change {
            ViewChange::Create(_) => schedule(progress, &view.policy, tso.unix_ms()),
            ViewChange::SetPolicy(policy) => {
                if policy.trigger != view.policy.trigger {
                    schedule(progress, policy, tso.unix_ms());
                }
                view.layout.take_if(|_| !policy.is_incremental);
                view.policy = policy.clone();
            }
            ViewChange::SetPaused(is_paused) => view.is_paused = *is_paused,
            ViewChange::SetLayout(layout) => view.layout = Some(layout.clone()),
        }
        if !matches!(change, ViewChange::SetLayout(_)) {
            view.since = tso;
        }
        let view = Arc::new(view);
        self.materialized_views.insert(id, view.clone());
        for table in old.iter().flat_map(|old| old.state_tables()) {
            if !view.state_tables().contains(table) {
                self.discard_table(*table);
            }
        }
        if old.is_none() && self.broken_source(&view).is_some() {
            bail!(
                Conflict,
                "A table or view that '{name}' reads was changed by another statement"
            );
        }
        self.update_view_indexes(&view);
        Ok(())
    }

    /// Drops what a view has beside its table, if this table is a view's.
    pub(crate) fn discard_view(&mut self, table: TableId) {
        let Some(view) = self.materialized_views.remove(&table) else {
            return;
        };
        self.view_progress.remove(&table);
        for state_table in view.state_tables() {
            self.discard_table(*state_table);
        }
        self.update_view_indexes(&view);
    }

    /// Moves a database's views into the recycle bin or out of it. Their sources have been moved.
    pub(crate) fn mark_views_recycled(&mut self, database: DatabaseId, is_recycled: bool) {
        for view in self.clone().materialized_views_in(database) {
            for table in view.tables() {
                Arc::make_mut(&mut self.tables[&table]).is_recycled = is_recycled;
            }
            self.update_view_indexes(view);
            let tso = self.last_tso();
            let is_elsewhere = |it: &ViewSource| {
                self.tables
                    .get(&it.table)
                    .is_none_or(|it| it.database != database)
            };
            let reads_elsewhere = view.sources.iter().any(is_elsewhere);
            let moved = Arc::make_mut(&mut self.materialized_views[&view.table]);
            moved.since = tso;
            // Those tables keep no before-images for a view that is in the bin. No plan has this
            // fingerprint, so the view is rebuilt.
            if let Some(layout) = moved.layout.as_mut().filter(|_| reads_elsewhere) {
                layout.fingerprint = 0;
            }
            self.view_progress[&view.table].revision += 1;
        }
    }
}

fn schedule(progress: &mut ViewProgress, policy: &RefreshPolicy, now_ms: i64) {
    progress.due_ms = match &policy.trigger {
        RefreshTrigger::Schedule(times, _) => times.first_after(now_ms),
        RefreshTrigger::Commit | RefreshTrigger::Manual => None,
    };
}
