//! Makes a view's maintenance plan, and describes it for EXPLAIN REFRESH.

use std::sync::Arc;

use freshet_meta::MaterializedView;
use freshet_planner::{BoundView, MaintenancePlan, ViewTable};
use freshet_types::{ErrorKind, Result, error};
use itertools::Itertools;

use crate::context::StatementContext;
use crate::read;

/// Fails as unsupported if the query cannot be maintained from its changes.
pub fn new_plan(bound: BoundView) -> Result<MaintenancePlan> {
    bound
        .into_maintenance_plan()
        .map_err(|cause| match cause.kind {
            ErrorKind::Unsupported => error!(
                Unsupported,
                "{cause} in an incremental materialized view; use REFRESH AUTO or REFRESH COMPLETE"
            ),
            _ => cause,
        })
}

pub fn plan_of(
    context: &StatementContext<'_>,
    view: &MaterializedView,
) -> Result<Arc<MaintenancePlan>> {
    let (cache, key) = (&context.engine.view_plans, (view.table, view.since));
    if let Some(plan) = cache.lock().get(&key) {
        return Ok(plan.clone());
    }
    let plan = Arc::new(new_plan(read::bind_view(context, view)?.0)?);
    cache.lock().put(key, plan.clone());
    Ok(plan)
}

pub async fn explain_refresh(
    context: &StatementContext<'_>,
    view: &MaterializedView,
    is_complete: bool,
) -> Result<String> {
    let state = &context.state;
    read::check_sources(state, view)?;
    if is_complete || !view.policy.is_incremental {
        let query = read::plan_view_query(context, view)?.explain(None).await?;
        return Ok(format!(
            "Replace all rows with those of the query:\n{query}"
        ));
    }
    let (plan, result) = (plan_of(context, view)?, state.table(view.table)?);
    let sources: Vec<_> = view
        .sources
        .iter()
        .map(|it| state.table(it.table))
        .try_collect()?;
    let name_of = |table| match table {
        ViewTable::Source(position) => sources[position].name.clone(),
        ViewTable::State(position) => format!("state table {}", position + 1),
        ViewTable::Result => result.name.clone(),
    };
    let (mut text, shapes) = (plan.describe(&name_of), plan.state_tables().collect_vec());
    for (table, positions) in plan.lookups() {
        let mut columns = positions.iter().map(|at| match *table {
            ViewTable::Source(source) => &view.sources[source].columns[*at].name,
            ViewTable::State(number) => &shapes[number].columns[*at].0,
            ViewTable::Result => &result.visible_columns()[*at].name,
        });
        text += &format!("Look up {} by ({})\n", name_of(*table), columns.join(", "));
    }
    Ok(text)
}
