//! A frontend's part in loads: it checks the caller, holds the label, plans and commits. The rows
//! are decoded and staged by whichever node took the request.

mod commit;
mod http;
mod mapping;
mod statement;

use std::sync::Arc;

use async_trait::async_trait;
use freshet_common::{DatabaseId, Result, TimeZone, WriteId};
use freshet_load::{
    Caller, Decision, Hold, LabelStatus, LoadRequest, Loader, Need, Plan, Refusal, StagedLoad,
    TableName,
};
use freshet_meta::{LabelHold, LoadStatus, State, Table, label_used};
use freshet_mysql::SERVER_VERSION;
use freshet_planner::Environment;
use freshet_syntax::Name;

pub use http::routes;
pub use statement::load_data;

use self::mapping::Specification;
use crate::names::Names;
use crate::node::{Node, authenticate};
use crate::session::Variables;
use crate::write::CatalogPlacement;

pub struct Loads(pub Arc<Node>);

#[async_trait]
impl Loader for Loads {
    async fn authorize(&self, caller: &Caller, _: &Need) -> Result<()> {
        authenticate(&caller.user, !caller.password.is_empty(), caller.peer)
    }

    async fn begin(&self, request: &LoadRequest) -> Result<(Plan, Hold), Refusal> {
        let node = &self.0;
        let snapshot = node.snapshot().await?;
        let table = find_table(&snapshot.state, &request.table)?;
        let environment = Environment {
            database: Some(request.table.database.clone()),
            user: request.user.clone(),
            connection_id: 0,
            version: SERVER_VERSION.to_owned(),
            time_zone: TimeZone::system(),
            now: node.meta.wall_clock(),
            nesting_max: node.settings.limits.nesting_max,
            variables: Arc::new(Variables::new(node.settings.limits)),
        };
        let specification = Specification::parse(&request.mapping, table, environment.nesting_max)?;
        let (mapping, shape) = specification.plan(table, &environment)?;
        let label = claim_label(node, table.database, &request.label, request.id).await?;
        let placement = CatalogPlacement::new(node, &snapshot, &snapshot.state, table);
        let plan = Plan {
            database: table.database,
            mapping,
            commission: placement.commission(None, shape, request.timeout)?,
        };
        Ok((plan, Box::new((label, placement))))
    }

    async fn finish(&self, load: &StagedLoad) -> Result<(), Refusal> {
        commit::finish(&self.0, load).await
    }

    async fn decide(&self, caller: &Caller, decision: &Decision) -> Result<WriteId> {
        let authorize = |table: &str| {
            let need = Need::Load(TableName {
                database: decision.database.clone(),
                table: table.to_owned(),
            });
            async move { self.authorize(caller, &need).await }
        };
        if let Some(table) = &decision.table {
            authorize(table).await?;
        }
        let state = self.0.snapshot().await?.state;
        let (id, table) = commit::find(&state, decision)?;
        authorize(table).await?;
        commit::decide(&self.0, &state, id, decision.is_commit)
            .await
            .map(|()| id)
    }
}

/// Holds a label, unless a running, prepared or committed write has it.
pub async fn claim_label(
    node: &Node,
    database: DatabaseId,
    label: &str,
    write: WriteId,
) -> Result<LabelHold, Refusal> {
    // The hold comes first, since a load lets go of its own only after its commit.
    let hold = node.meta.hold_label(database, label, write).await?;
    let mut state = node.snapshot().await?.state;
    if let Some((_, expires)) = state.label_use(database, label)
        && (state.last_tso()..node.meta.now()).contains(&expires)
    {
        node.settle(expires.next()).await?;
        state = node.meta.latest();
    }
    check_label(&state, database, label)?;
    hold.map_err(|user| Refusal {
        error: label_used(label, user),
        label: Some(LabelStatus::Running),
    })
}

fn check_label(state: &State, database: DatabaseId, label: &str) -> Result<(), Refusal> {
    state.check_label(database, label).map_err(|error| {
        let user = state.label_use(database, label);
        let label = Some(match user.and_then(|(user, _)| state.load_status(user)) {
            Some(LoadStatus::Prepared(_)) => LabelStatus::Precommitted,
            _ => LabelStatus::Finished,
        });
        Refusal { error, label }
    })
}

fn find_table<'a>(state: &'a State, name: &TableName) -> Result<&'a Arc<Table>> {
    let names = Names {
        state,
        default_database: None,
    };
    let name = Name {
        database: Some(name.database.clone()),
        name: name.table.clone(),
    };
    names.table(&name, None)
}
