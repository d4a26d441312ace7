//! CREATE, PAUSE, RESUME and DROP JOB.

use std::sync::Arc;

use freshet_cluster::check_new_name;
use freshet_meta::{
    CatalogChange, Job, JobChange, JobStatus, RecurringSchedule, StreamClaim, StreamConsumption,
    Trigger,
};
use freshet_syntax::{CreateJob, EveryClause, JobAction, JobStatement, JobTrigger, QualifiedName};
use freshet_types::access::Privilege;
use freshet_types::{ClusterVersion, Error, Result, Tso, bail};

use crate::context::StatementContext;
use crate::read::{AttemptResult, Unfinished};
use crate::write;

/// A job's body is limited because every frontend keeps it in memory.
const BODY_BYTES_MAX: usize = 1 << 20;

pub async fn job_statement(
    context: &mut StatementContext<'_>,
    statement: &JobStatement,
) -> AttemptResult<()> {
    let (action, name) = match statement {
        JobStatement::Create(create) => return create_job(context, create).await,
        JobStatement::Change {
            name, if_exists, ..
        } if *if_exists && context.state.job(name).is_err() => {
            return Ok(());
        }
        JobStatement::Change { action, name, .. } => (action, name),
    };
    let change = match action {
        JobAction::Pause => JobChange::Pause,
        JobAction::Resume => JobChange::Resume,
        JobAction::Drop => JobChange::Drop,
    };
    Ok(change_job(context, name, change)?)
}

fn change_job(context: &mut StatementContext<'_>, name: &str, change: JobChange) -> Result<()> {
    let (name, since) = (name.to_owned(), context.state.job(name)?.since);
    context.change(CatalogChange::ChangeJob {
        name,
        since,
        change,
    })
}

async fn create_job(context: &mut StatementContext<'_>, create: &CreateJob) -> AttemptResult<()> {
    let name = &create.name;
    check_new_name("job", name)?;
    if create.body.len() > BODY_BYTES_MAX {
        bail!(
            LimitExceeded,
            "The body of job '{name}' is longer than the limit of {BODY_BYTES_MAX} bytes"
        );
    }
    let here = QualifiedName {
        database: None,
        name: name.clone(),
    };
    let database = context.environment.database.as_ref();
    let database = database
        .map(|_| context.names().database_of(&here))
        .transpose()?;
    let is_upgraded = context.state.cluster_version() >= ClusterVersion::V2;
    match context.state.job(name) {
        Err(_) => {}
        Ok(_) if create.if_not_exists => return Ok(()),
        Ok(_) if !create.or_replace => bail!(JobExists, "Job '{name}' already exists"),
        Ok(old) if is_upgraded && old.database != database => {
            let owner = old
                .database
                .map(|id| context.state.database_name(id))
                .transpose()?;
            let owner = owner.map_or("no database".to_owned(), |it| format!("database '{it}'"));
            bail!(
                JobExists,
                "Job '{name}' already exists, and belongs to {owner}; use another name, or drop it first"
            );
        }
        Ok(_) => change_job(context, name, JobChange::Drop)?,
    }
    let settings = context.variables.save()?;
    for (name, _) in &settings.system {
        if matches!(name.as_str(), "batch_size" | "cte_max_recursion_depth") {
            let feature = format!("A job with its own {name}");
            (context.state).require_version(ClusterVersion::V2, &feature)?;
        }
    }
    let mut job = Job {
        name: name.clone(),
        database,
        definer: context.privileges.account().identity(),
        trigger: trigger(context, &create.trigger)?,
        trigger_text: create.trigger_text.clone(),
        comment: create.comment.clone(),
        body: create.body.clone(),
        settings,
        status: JobStatus::Running,
        since: Tso::ZERO,
        cluster_version: context.state.cluster_version(),
        claims: None,
    };
    let claims = dry_run_body(context, &job).await?;
    job.claims = is_upgraded.then_some(claims);
    Ok(context.change(CatalogChange::CreateJob(Arc::new(job)))?)
}

fn trigger(context: &mut StatementContext<'_>, trigger: &JobTrigger) -> Result<Trigger> {
    let now_ms = context.environment.now.timestamp_millis();
    Ok(match trigger {
        JobTrigger::Streams(streams) => {
            let names = context.names();
            let qualified = streams.iter().map(|name| {
                context
                    .privileges
                    .require(Privilege::Select, &names.level(name)?)?;
                names.stream(name, None)?;
                let database = names.database_name(name.database.as_deref())?;
                Ok((database.to_owned(), name.name.clone()))
            });
            Trigger::Streams(qualified.collect::<Result<_>>()?)
        }
        JobTrigger::At(time) => {
            let unix_ms = context.parse_unix_ms(time)?;
            if unix_ms < now_ms {
                (context.warnings).push(format!("'{time}' has passed, so the job runs at once"));
            }
            Trigger::At { unix_ms }
        }
        JobTrigger::Every(times) => Trigger::Every(recurring_schedule(context, times)?),
    })
}

pub(super) fn recurring_schedule(
    context: &StatementContext<'_>,
    times: &EveryClause,
) -> Result<RecurringSchedule> {
    let time_or = |time: &Option<String>, default| {
        time.as_ref()
            .map_or(Ok(default), |time| context.parse_unix_ms(time))
    };
    let interval_ms = times.seconds * 1000;
    Ok(RecurringSchedule {
        first_ms: time_or(
            &times.starts,
            context.environment.now.timestamp_millis() + interval_ms,
        )?,
        interval_ms,
        end_ms: time_or(&times.ends, i64::MAX)?,
    })
}

/// Checks the body, and returns the streams that it would consume. It runs in a context of its own,
/// so that nothing is consumed when the job is created.
async fn dry_run_body(
    context: &StatementContext<'_>,
    job: &Job,
) -> AttemptResult<Vec<StreamClaim>> {
    let mut trial = StatementContext::new(context.engine, context.client, context.earlier).await?;
    let body = freshet_syntax::parse_job_body(&job.body, context.environment.nesting_max)?;
    for (number, statement) in (1..).zip(&body) {
        let locate = |cause: Error| {
            let name = &job.name;
            Error::new(
                cause.kind,
                format!("In statement {number} of job '{name}': {cause}"),
            )
        };
        trial.authorize(statement).map_err(locate)?;
        write::dry_run(&mut trial, statement).map_err(|unfinished| match unfinished {
            Unfinished::Failed(cause) => Unfinished::Failed(locate(cause)),
            wait => wait,
        })?;
    }
    trial.work.streams.require_triggers_consumed(job)?;
    let claim =
        |it: StreamConsumption| Ok(StreamClaim::new(trial.state.stream(it.stream)?, it.named));
    trial.work.streams.consumptions().map(claim).collect()
}
