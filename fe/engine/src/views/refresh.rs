//! Brings views up to one snapshot, in a transaction that the caller may commit.

use std::collections::{BTreeMap, BTreeSet};

use freshet_meta::{CatalogChange, MaterializedView, MetaSnapshot, RefreshOutcome, ViewChange};
use freshet_planner::{
    MaintenancePlan, SourceChanges, ViewChanges, ViewTable, ViewTables, ViewWrite,
};
use freshet_types::schema::BinlogRecording;
use freshet_types::{Error, ErrorKind, Result, TableId};

use super::plans::plan_of;
use super::storage::{key_of, new_layout};
use super::tables::{RefreshTables, provider_of};
use crate::client::ClientState;
use crate::context::StatementContext;
use crate::engine::Engine;
use crate::transaction::{Transaction, ViewOverlay};
use crate::{read, write};

/// A backlog is not applied if it has more records than this, and also more than one for each
/// [`ROWS_PER_CHANGE`] rows of the sources. Reading those rows is then faster.
const LARGE_BACKLOG: u64 = 50_000;
const ROWS_PER_CHANGE: u64 = 8;

pub struct ViewsRefresh<'a> {
    engine: &'a Engine,
    client: &'a ClientState,
    snapshot: MetaSnapshot,
    may_distribute: bool,
    pub transaction: Transaction,
    /// What has been done to the rows of each view that has changed.
    changed: BTreeMap<TableId, ChangedRows>,
}

enum ChangedRows {
    Changes(ViewChanges),
    Replaced,
}

/// How an attempt to apply a view's changes ended.
enum ChangesOutcome {
    Applied(RefreshOutcome),
    /// Nothing was done. An incremental view says why.
    NeedsRebuild(Option<String>),
}

/// Whether an error says nothing about the view, so that the same work may succeed if it is tried
/// again.
pub fn is_passing(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind,
        Unavailable | StageLost | OutcomeUnknown | Conflict | Interrupted | TimedOut
    )
}

/// Catches views up for one statement's reads, as far as that can be done from their changes.
pub async fn overlay(
    engine: &Engine,
    client: &ClientState,
    snapshot: MetaSnapshot,
    views: &BTreeSet<TableId>,
) -> Result<ViewOverlay> {
    let (state, mut is_caught_up) = (snapshot.state.clone(), BTreeMap::new());
    let mut refresh = ViewsRefresh::new(engine, client, snapshot, false);
    let views = views.iter().filter_map(|id| state.materialized_view(*id));
    for view in state.with_upstream_views(views) {
        let mut upstream = view
            .sources
            .iter()
            .filter_map(|it| is_caught_up.get(&it.table));
        let is_current = upstream.all(|is_current| *is_current)
            && (!refresh.is_behind(view)
                || matches!(
                    refresh.apply_changes(view).await?,
                    ChangesOutcome::Applied(_)
                ));
        is_caught_up.insert(view.table, is_current);
    }
    let state = Some(refresh.context()?.state);
    Ok(ViewOverlay {
        work: refresh.transaction,
        state,
        is_caught_up,
    })
}

impl<'a> ViewsRefresh<'a> {
    pub fn new(
        engine: &'a Engine,
        client: &'a ClientState,
        snapshot: MetaSnapshot,
        may_distribute: bool,
    ) -> Self {
        Self {
            engine,
            client,
            snapshot,
            may_distribute,
            transaction: Transaction::default(),
            changed: BTreeMap::new(),
        }
    }

    pub fn into_transaction(self) -> Transaction {
        self.transaction
    }

    /// Whether the view's query might not give its stored rows.
    pub fn is_behind(&self, view: &MaterializedView) -> bool {
        !view.is_deterministic
            || self.snapshot.state.has_unread_changes(view)
            || view
                .sources
                .iter()
                .any(|it| self.changed.contains_key(&it.table))
    }

    /// The views below this one must have been refreshed first.
    pub async fn refresh(
        &mut self,
        view: &MaterializedView,
        is_complete: bool,
    ) -> Result<RefreshOutcome> {
        read::check_sources(&self.snapshot.state, view)?;
        let reason = match is_complete {
            true => None,
            false => match self.apply_changes(view).await? {
                ChangesOutcome::Applied(outcome) => return Ok(outcome),
                ChangesOutcome::NeedsRebuild(reason) => reason,
            },
        };
        let mut context = self.context()?;
        let rows_written = rebuild(&mut context, view).await?;
        let work = context.work;
        self.transaction.absorb(work);
        self.changed.insert(view.table, ChangedRows::Replaced);
        Ok(RefreshOutcome::Complete {
            reason,
            rows_written,
        })
    }

    /// Each attempt has a context of its own, so that its writes can be dropped if it fails.
    fn context(&self) -> Result<StatementContext<'_>> {
        let snapshot = self.snapshot.clone();
        let mut context =
            StatementContext::at(self.engine, self.client, &self.transaction, snapshot)?;
        context.may_distribute = self.may_distribute;
        Ok(context)
    }

    async fn apply_changes(&mut self, view: &MaterializedView) -> Result<ChangesOutcome> {
        if !view.policy.is_incremental {
            return Ok(ChangesOutcome::NeedsRebuild(None));
        }
        let rebuild = |reason: &str| Ok(ChangesOutcome::NeedsRebuild(Some(reason.to_owned())));
        let mut context = self.context()?;
        let plan = plan_of(&context, view)?;
        if let Some(reason) = self.obstacle(view, &plan)? {
            return rebuild(&reason);
        }
        let cluster = &self.engine.cluster;
        let changes = cluster.view_backlog(&self.snapshot, view).await?.records;
        if changes > LARGE_BACKLOG
            && changes * ROWS_PER_CHANGE > cluster.view_source_rows(&self.snapshot, view).await?
        {
            return rebuild("A large share of the rows had changed");
        }

        let sources = self.source_changes(&context, view)?;
        let environment = read::view_environment(&context, view)?;
        context.may_distribute = false;
        let mut tables = RefreshTables::new(&mut context, view, view.state_tables());
        let delta = plan.refresh(&self.engine.planner, &environment, &mut tables, sources);
        let delta = match delta.await {
            Ok(delta) => delta,
            Err(error) if is_passing(&error) => return Err(error),
            // A delta pairs old rows with new ones, so it can fail where the query would not.
            Err(error) => return rebuild(&format!("Applying the changes failed: {error}")),
        };
        let (rows_written, work) = (tables.rows_written, context.work);
        self.transaction.absorb(work);
        self.changed
            .extend(delta.map(|it| (view.table, ChangedRows::Changes(it))));
        Ok(ChangesOutcome::Applied(RefreshOutcome::Incremental {
            changes,
            rows_written,
        }))
    }

    /// Says why the view cannot be brought up to date from its changes, if it cannot.
    fn obstacle(&self, view: &MaterializedView, plan: &MaintenancePlan) -> Result<Option<String>> {
        let state = &self.snapshot.state;
        let progress = state.view_progress(view);
        match view
            .layout
            .as_ref()
            .filter(|_| progress.refreshed.is_some())
        {
            None => return Ok(Some("The view had not been built".to_owned())),
            Some(layout) if layout.fingerprint != plan.fingerprint() => {
                return Ok(Some(
                    "The view's state was from another maintenance plan".to_owned(),
                ));
            }
            Some(_) => {}
        }
        for source in &view.sources {
            let (table, after) = (
                state.table(source.table)?,
                progress.read_through(source.table),
            );
            let has_records =
                table.schema().recording != BinlogRecording::Off && table.earliest_version <= after;
            if !has_records && state.has_changed_since(table.id, after.unwrap_or_default()) {
                return Ok(Some(format!(
                    "The binlog of '{}' no longer had the changes",
                    table.name
                )));
            } else if let Some(ChangedRows::Replaced) = self.changed.get(&table.id) {
                return Ok(Some(format!("View '{}' was rebuilt", table.name)));
            }
        }
        Ok(None)
    }

    fn source_changes(
        &self,
        context: &StatementContext<'_>,
        view: &MaterializedView,
    ) -> Result<Vec<SourceChanges>> {
        let (state, mut all) = (&self.snapshot.state, Vec::new());
        for source in &view.sources {
            let mut changes = SourceChanges::default();
            let after = state
                .view_progress(view)
                .read_through(source.table)
                .unwrap_or_default();
            if state.has_changed_since(source.table, after) {
                let relation = read::source_changes(context, source.table, &source.columns, after)?;
                changes.committed = Some(provider_of(relation));
            }
            if let Some(ChangedRows::Changes(delta)) = self.changed.get(&source.table) {
                let positions = source.columns.iter().map(|it| it.id.0 as usize);
                changes.uncommitted = Some((delta.clone(), positions.collect()));
            }
            all.push(changes);
        }
        Ok(all)
    }
}

/// Replaces the view's rows and state, as an overwrite does. Returns the number of rows.
async fn rebuild(context: &mut StatementContext<'_>, view: &MaterializedView) -> Result<u64> {
    let table = context.state.table(view.table)?.clone();
    if table
        .partitions
        .iter()
        .any(|it| context.state.last_write(it).is_some())
    {
        write::truncate(context, &table, None).await?;
    }
    if !view.policy.is_incremental {
        let query =
            read::plan_view_query(context, view)?.with_row_hash(key_of(&table).as_deref())?;
        let mut tables = RefreshTables::new(context, view, &[]);
        return tables
            .write(ViewTable::Result, ViewWrite::Insert, query)
            .await;
    }
    let (engine, plan) = (context.engine, plan_of(context, view)?);
    let layout = new_layout(context, view, &plan).await?;
    let (state_tables, environment) = (
        layout.state_tables.clone(),
        read::view_environment(context, view)?,
    );
    context.change(CatalogChange::MaterializedView(
        view.table,
        ViewChange::SetLayout(layout),
    ))?;
    let mut tables = RefreshTables::new(context, view, &state_tables);
    plan.build(&engine.planner, &environment, &mut tables)
        .await?;
    Ok(tables.rows_written)
}
