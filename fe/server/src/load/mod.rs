//! A frontend's part in loads: it checks the caller, holds the label, plans and commits. The rows
//! are decoded and staged by whichever node took the request.

mod commit;
mod http;
mod http_query;
mod mapping;
mod statement;

use std::sync::Arc;

use async_trait::async_trait;
use freshet_load::{
    Caller, Decision, Hold, LabelStatus, LoadRequest, Loader, Need, Plan, Refusal, StagedLoad,
    TableName,
};
use freshet_meta::{Label, LabelHold, Load, LoadStatus, StagedWrite, State, Table, label_used};
use freshet_mysql::{Login, ProcessKind};
use freshet_planner::Environment;
use freshet_syntax::Name;
use freshet_types::access::{Level, Privilege};
use freshet_types::{DatabaseId, Result, WriteId};

pub use http::routes;
pub use statement::load_data;

use self::mapping::Specification;
use crate::access::Rights;
use crate::context::{environment, guesses};
use crate::names::Names;
use crate::node::Node;
use crate::session::Variables;
use crate::write::CatalogPlacement;

pub struct Loads(pub Arc<Node>);

#[async_trait]
impl Loader for Loads {
    async fn authorize(&self, caller: &Caller, need: &Need) -> Result<()> {
        admit(&self.0.snapshot().await?.state, caller, need).map(drop)
    }

    async fn begin(&self, request: &LoadRequest) -> Result<(Plan, Hold), Refusal> {
        let (node, caller) = (&self.0, &request.caller);
        let snapshot = node.snapshot().await?;
        let rights = admit(&snapshot.state, caller, &Need::Load(request.table.clone()))?;
        let table = find_table(&snapshot.state, &request.table)?;
        let mut variables = Variables::new(node.settings.limits);
        if let Some(zone) = &request.mapping.time_zone {
            variables.time_zone = zone.parse()?;
        }
        let environment = Environment {
            database: Some(request.table.database.clone()),
            guesses: guesses(&snapshot.state, true),
            ..environment(
                node,
                &rights.account().name,
                caller.peer.ip(),
                Arc::new(variables),
                request.execution(),
            )
        };
        let specification = Specification::parse(&request.mapping, table, environment.nesting_max)?;
        let (mapping, shape) = specification.plan(table, &environment)?;
        if mapping.delete_sign.is_some() {
            let level = Level::Object(request.table.database.clone(), table.name.clone());
            rights.require(Privilege::Delete, &level)?;
        }
        let label = claim_label(node, table.database, &request.label, request.id).await?;
        let placement = CatalogPlacement::new(node, &snapshot, &snapshot.state, table);
        let plan = Plan {
            database: table.database,
            mapping,
            commission: placement.commission(None, shape, request.timeout)?,
        };
        let load = Load {
            table: table.id,
            label: Label {
                database: table.database,
                name: request.label.clone(),
                write: request.id,
                keep: node.settings.label_keep,
            },
            write: StagedWrite {
                id: request.id,
                deadline: plan.commission.deadline,
                shares: Vec::new(),
            },
            new_key_error: None,
        };
        let running = node.meta.add_running_load(load, label);
        let login = Login {
            connection_id: node.process_id().await?,
            user: caller.user.clone(),
            database: Some(request.table.database.clone()),
            peer: caller.peer,
            cipher: None,
        };
        let work = format!(
            "Stream Load into {} with label {}",
            table.name, request.label
        );
        let listed =
            node.processes
                .add_running(ProcessKind::Load, &login, &work, &environment.execution);
        Ok((plan, Box::new((running, placement, listed))))
    }

    async fn finish(&self, load: &StagedLoad) -> Result<(), Refusal> {
        commit::finish(&self.0, load).await
    }

    async fn decide(&self, caller: &Caller, decision: &Decision) -> Result<WriteId> {
        // These come before the snapshot, so that a load which ends meanwhile is in one of the two.
        let (running, gaps) = match decision.is_commit {
            true => Default::default(),
            false => self.0.meta.running_loads().await,
        };
        let state = self.0.snapshot().await?.state;
        let rights = admit(&state, caller, &Need::Login)?;
        let require = |table: &str| {
            let level = Level::Object(decision.database.clone(), table.to_owned());
            rights.require(Privilege::Insert, &level)
        };
        match &decision.table {
            Some(table) => require(table)?,
            None => rights.require_database(&decision.database)?,
        }
        let running = commit::find_running(&state, &running, decision)?;
        let (id, table) = match running {
            Some(load) => (load.write.id, commit::table_name(&state, load.table)),
            // Flink takes "not found" to mean that the load has ended, so that must be certain.
            None => commit::find(&state, decision)
                .map_err(|it| gaps.into_iter().next().unwrap_or(it))?,
        };
        // The refusal must not name a table that the caller did not.
        if require(table).is_err() {
            rights.require(
                Privilege::Insert,
                &Level::Database(decision.database.clone()),
            )?;
        }
        match running {
            Some(load) => commit::abort_running(&self.0, load).await?,
            None => commit::decide(&self.0, &state, id, decision.is_commit).await?,
        }
        Ok(id)
    }
}

fn admit(state: &State, caller: &Caller, need: &Need) -> Result<Rights> {
    let rights = Rights::log_in(state, &caller.user, &caller.password, caller.peer.ip())?;
    let (privilege, name) = match need {
        Need::Login => return Ok(rights),
        Need::See(name) => (Privilege::Show, name),
        Need::Load(name) => (Privilege::Insert, name),
    };
    let level = Level::Object(name.database.clone(), name.table.clone());
    rights.require(privilege, &level).map(|()| rights)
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
