//! A frontend's part in loads: it checks the caller, holds the label, plans and commits. The rows
//! are decoded and staged by whichever node took the request.

use std::sync::Arc;

use async_trait::async_trait;
use freshet_load::{Caller, Decision, Hold, LoadRequest, Loader, Need, Plan, Refusal, StagedLoad};
use freshet_meta::{Label, Load, StagedWrite, State};
use freshet_planner::Environment;
use freshet_types::access::{Level, Privilege};
use freshet_types::{Result, WriteId};

use super::commit;
use super::mapping::LoadColumns;
use crate::access::AccountPrivileges;
use crate::catalog::find_table;
use crate::client::{ClientLogin, SessionVariables};
use crate::context::{base_environment, lossy_conversion_policy};
use crate::engine::Engine;
use crate::process::ProcessKind;
use crate::write::{CatalogPlacement, claim_label};

pub struct StreamLoader(pub Arc<Engine>);

#[async_trait]
impl Loader for StreamLoader {
    async fn authorize(&self, caller: &Caller, need: &Need) -> Result<()> {
        authorize_caller(&self.0.cluster.snapshot().await?.state, caller, need).map(drop)
    }

    async fn begin(&self, request: &LoadRequest) -> Result<(Plan, Hold), Refusal> {
        let (cluster, caller) = (&self.0.cluster, &request.caller);
        let snapshot = cluster.snapshot().await?;
        let privileges =
            authorize_caller(&snapshot.state, caller, &Need::Load(request.table.clone()))?;
        let table = find_table(
            &snapshot.state,
            &request.table.database,
            &request.table.table,
        )?;
        let mut variables = SessionVariables::new(cluster.settings.limits);
        if let Some(zone) = &request.mapping.time_zone {
            variables.time_zone = zone.parse()?;
        }
        let environment = Environment {
            database: Some(request.table.database.clone()),
            guesses: lossy_conversion_policy(&snapshot.state, true),
            ..base_environment(
                cluster,
                &privileges.account().name,
                caller.peer.ip(),
                Arc::new(variables),
                request.execution(),
            )
        };
        let specification = LoadColumns::parse(&request.mapping, table, environment.nesting_max)?;
        let (mapping, shape) = specification.plan(table, &environment)?;
        if mapping.delete_sign.is_some() {
            let level = Level::Object(request.table.database.clone(), table.name.clone());
            privileges.require(Privilege::Delete, &level)?;
        }
        let label = claim_label(cluster, table.database, &request.label, request.id).await?;
        let placement = CatalogPlacement::new(cluster, &snapshot, &snapshot.state, table);
        let plan = Plan {
            database: table.database,
            mapping,
            commission: placement.delegate(None, shape, request.timeout)?,
        };
        let load = Load {
            table: table.id,
            label: Label {
                database: table.database,
                name: request.label.clone(),
                write: request.id,
                keep: cluster.settings.label_keep,
            },
            write: StagedWrite {
                id: request.id,
                deadline: plan.commission.deadline,
                shares: Vec::new(),
            },
            new_key_error: None,
        };
        let running = cluster.meta.add_running_load(load, label);
        let login = ClientLogin {
            connection_id: self.0.processes.next_id().await?,
            user: caller.user.clone(),
            database: Some(request.table.database.clone()),
            peer: caller.peer,
            cipher: None,
        };
        let work = format!(
            "Stream Load into {} with label {}",
            table.name, request.label
        );
        let listed = self.0.processes.local.add_running(
            ProcessKind::Load,
            &login,
            &work,
            &environment.execution,
        );
        Ok((plan, Box::new((running, placement, listed))))
    }

    async fn finish(&self, load: &StagedLoad) -> Result<(), Refusal> {
        commit::finish(&self.0.cluster, load).await
    }

    async fn decide(&self, caller: &Caller, decision: &Decision) -> Result<WriteId> {
        // These come before the snapshot, so that a load which ends meanwhile is in one of the two.
        let (running, gaps) = match decision.is_commit {
            true => Default::default(),
            false => self.0.cluster.meta.running_loads().await,
        };
        let state = self.0.cluster.snapshot().await?.state;
        let privileges = authorize_caller(&state, caller, &Need::Login)?;
        let require = |table: &str| {
            let level = Level::Object(decision.database.clone(), table.to_owned());
            privileges.require(Privilege::Insert, &level)
        };
        match &decision.table {
            Some(table) => require(table)?,
            None => privileges.require_database(&decision.database)?,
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
            privileges.require(
                Privilege::Insert,
                &Level::Database(decision.database.clone()),
            )?;
        }
        match running {
            Some(load) => commit::abort_running(&self.0.cluster, load).await?,
            None => commit::decide(&self.0.cluster, &state, id, decision.is_commit).await?,
        }
        Ok(id)
    }
}

fn authorize_caller(state: &State, caller: &Caller, need: &Need) -> Result<AccountPrivileges> {
    let privileges =
        AccountPrivileges::log_in(state, &caller.user, &caller.password, caller.peer.ip())?;
    let (privilege, name) = match need {
        Need::Login => return Ok(privileges),
        Need::See(name) => (Privilege::Show, name),
        Need::Load(name) => (Privilege::Insert, name),
    };
    let level = Level::Object(name.database.clone(), name.table.clone());
    privileges.require(privilege, &level).map(|()| privileges)
}
