//! Keeps an ALTER TABLE from taking away a name that a job uses.
//!
//! Only the planner knows what a name in a body stands for. So each job is planned against the
//! altered catalog, and one that now misses a name is what refuses the ALTER.

use std::sync::Arc;

use freshet_common::{ClusterVersion, Error, ErrorKind, Result, bail};
use freshet_meta::{Job, JobStatus, State};

use crate::context::Context;
use crate::session::{Client, Variables};
use crate::write;

/// `before` is the catalog without the statement's changes.
pub async fn check_names_kept(context: &Context<'_>, before: &Arc<State>) -> Result<()> {
    if before.cluster_version() < ClusterVersion::V2 {
        return Ok(());
    }
    for job in before
        .jobs()
        .filter(|job| job.status != JobStatus::Finished)
    {
        let missed = missed_names(context, job, &context.state).await?;
        if missed.is_empty() {
            continue;
        }
        let missed_before = missed_names(context, job, before).await?;
        if let Some(cause) = missed.iter().find(|cause| !missed_before.contains(cause)) {
            bail!(
                Invalid,
                "The table cannot be altered so, because job '{}' would then fail: {cause}. Replace \
                 or drop the job first",
                job.name
            );
        }
    }
    Ok(())
}

/// The errors of those of the job's statements that name something which `state` lacks.
async fn missed_names(
    context: &Context<'_>,
    job: &Arc<Job>,
    state: &Arc<State>,
) -> Result<Vec<Error>> {
    use ErrorKind::{UnknownColumn, UnknownPartition, UnknownTable};
    if state.account_of(&job.definer).is_none() {
        return Ok(Vec::new());
    }
    let node = context.node;
    let mut client = Client::new(node, &context.client.login, job.definer.clone());
    let database = job.database.map(|id| state.database_name(id)).transpose()?;
    client.job = Some(job.clone());
    client.database = database.map(str::to_owned);
    client.variables = Arc::new(Variables::restore(node.settings.limits, &job.settings)?);
    let mut trial = Context::new(context.node, &client, context.earlier).await?;
    trial.state = state.clone();
    let body = freshet_syntax::parse_job_body(&job.body, context.environment.nesting_max)?;
    let errors = body
        .iter()
        .filter_map(|statement| write::rehearse(&mut trial, statement).err());
    Ok(errors
        .filter(|it| matches!(it.kind, UnknownColumn | UnknownPartition | UnknownTable))
        .collect())
}
