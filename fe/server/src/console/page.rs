//! What the console's page shows. Whatever needs attention comes first in its list.

use std::cmp::Reverse;
use std::time::Duration;

use askama::Template;
use freshet_meta::{Job, JobStatus, State, Stream, Survey, Table};
use freshet_proto::admin::{Backend, Frontend};
use freshet_types::Result;
use freshet_types::access::{Level, Privilege};

use super::chart::{self, Chart};
use super::diagram::{self, Diagram};
use super::figures::{self, UNKNOWN};
use crate::context::Context;
use crate::node::Sample;
use crate::show::visible;

/// A stream whose oldest record has waited this long is marked as behind.
const LAG_NOTICED: Duration = Duration::from_secs(60);

#[derive(Template)]
#[template(path = "console.html")]
pub struct Page<'a> {
    account: &'a str,
    time: String,
    /// Only for administrators, like `SHOW FRONTENDS`.
    nodes: Option<Nodes>,
    tiles: Vec<Tile>,
    streams: Vec<StreamRow<'a>>,
    jobs: Vec<JobRow<'a>>,
    tables: Vec<TableRow<'a>>,
    diagram: Diagram,
}

struct Nodes {
    frontends: Vec<Frontend>,
    backends: Vec<Backend>,
    under_replicated_tablets: usize,
}

/// A word on how something stands.
pub struct Condition {
    word: &'static str,
    /// A class of the style sheet.
    pub tone: &'static str,
}

impl Condition {
    fn new(word: &'static str, tone: &'static str) -> Self {
        Self { word, tone }
    }

    fn needs_attention(&self) -> bool {
        matches!(self.tone, "warn" | "bad")
    }
}

/// How many of one kind of thing there are, and how many of them are in trouble.
struct Tile {
    title: &'static str,
    total: usize,
    troubled: usize,
    trouble: &'static str,
    calm: &'static str,
}

pub struct StreamRow<'a> {
    pub database: &'a str,
    pub stream: &'a Stream,
    pub condition: Condition,
    table: &'a str,
    stale_reason: Option<&'a str>,
    latest: Option<Sample>,
    chart: Option<Chart>,
}

pub struct JobRow<'a> {
    pub database: Option<&'a str>,
    pub job: &'a Job,
    pub condition: Condition,
    runs: String,
    failed_runs: String,
    last_run: Option<String>,
    /// Among the runs that are kept, with how long ago it was.
    last_error: Option<(String, &'a str)>,
}

struct TableRow<'a> {
    database: &'a str,
    table: &'a Table,
    tablets: usize,
    /// `None` if a tablet has no replica that answers.
    size: Option<Size>,
}

/// Of one copy.
#[derive(Default)]
struct Size {
    rows: u64,
    data_bytes: u64,
    binlog_bytes: u64,
}

impl<'a> Page<'a> {
    pub fn new(context: &'a Context<'_>, survey: &Survey) -> Result<Self> {
        let Context { node, state, .. } = context;
        let is_admin = context.rights.require(Privilege::Admin, &Level::Global);
        let nodes = is_admin.ok().map(|()| Nodes {
            frontends: node.frontend_statuses(),
            backends: node.backend_statuses(state),
            under_replicated_tablets: state.under_replicated(survey),
        });
        let mut streams: Vec<_> = (visible::streams(context)?.into_iter())
            .map(|(database, stream)| StreamRow::new(context, database, stream))
            .collect();
        streams.sort_by_key(|row| {
            let seconds = row.latest.map(|sample| sample.lag.as_secs());
            Reverse((row.stale_reason.is_some(), seconds))
        });
        let jobs = visible::jobs(context).map(|job| JobRow::new(context, job));
        let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
        jobs.sort_by_key(|row| !row.condition.needs_attention());
        let tables = visible::tables(context)?.into_iter();
        let tables = tables.map(|(database, table)| TableRow {
            database,
            table,
            tablets: table.partitions.iter().map(|it| it.tablets.len()).sum(),
            size: Size::of(state, survey, table),
        });
        Ok(Self {
            account: &context.environment.account,
            time: context.environment.now.format("%F %T UTC").to_string(),
            tiles: tiles(state, nodes.as_ref(), &streams, &jobs),
            diagram: Diagram::new(context, &streams, &jobs)?,
            tables: tables.collect(),
            nodes,
            streams,
            jobs,
        })
    }
}

fn tiles(
    state: &State,
    nodes: Option<&Nodes>,
    streams: &[StreamRow],
    jobs: &[JobRow],
) -> Vec<Tile> {
    let tile = |title, total, troubled, (trouble, calm)| Tile {
        title,
        total,
        troubled,
        trouble,
        calm,
    };
    let late = streams.iter().filter(|row| row.condition.needs_attention());
    let stuck = jobs.iter().filter(|row| row.condition.needs_attention());
    let mut tiles = vec![
        tile(
            "Streams",
            streams.len(),
            late.count(),
            ("behind or stale", "none behind"),
        ),
        tile(
            "Jobs",
            jobs.len(),
            stuck.count(),
            ("failing or paused", "none failing"),
        ),
    ];
    if let Some(nodes) = nodes {
        let (frontends, backends) = (&nodes.frontends, &nodes.backends);
        let frontends_down = frontends.iter().filter(|it| !it.alive).count();
        let backends_down = backends.iter().filter(|it| !it.alive).count();
        let (tablets, short) = (state.tablets().count(), nodes.under_replicated_tablets);
        tiles.extend([
            tile(
                "Frontends",
                frontends.len(),
                frontends_down,
                ("down", "all up"),
            ),
            tile(
                "Backends",
                backends.len(),
                backends_down,
                ("down", "all up"),
            ),
            tile(
                "Tablets",
                tablets,
                short,
                ("under-replicated", "fully replicated"),
            ),
        ]);
    }
    tiles
}

impl<'a> StreamRow<'a> {
    fn new(context: &'a Context<'_>, database: &'a str, stream: &'a Stream) -> Self {
        let (state, backlogs) = (&context.state, &context.node.backlogs);
        let (stale_reason, latest) = (state.stale_reason(stream), backlogs.latest(stream.id));
        let condition = match latest {
            _ if stale_reason.is_some() => Condition::new("stale", "bad"),
            None => Condition::new("not counted", "quiet"),
            Some(sample) if sample.lag >= LAG_NOTICED => Condition::new("behind", "warn"),
            Some(sample) if sample.records > 0 => Condition::new("pending", "good"),
            Some(_) => Condition::new("caught up", "good"),
        };
        Self {
            database,
            stream,
            condition,
            table: state.table(stream.table).map_or(UNKNOWN, |it| &it.name),
            stale_reason,
            latest,
            chart: Chart::of(&backlogs.samples(stream.id)),
        }
    }
}

impl<'a> JobRow<'a> {
    fn new(context: &'a Context<'_>, job: &'a Job) -> Result<Self> {
        let (state, now) = (&context.state, context.environment.now);
        let ago = |unix_ms| figures::span_between(unix_ms, now.timestamp_millis());
        let (progress, last) = (state.progress(&job.name), state.runs(&job.name).next_back());
        let has_failed = last.is_some_and(|run| run.outcome.is_err());
        let condition = match (job.status, has_failed) {
            (JobStatus::Running, false) => Condition::new("running", "good"),
            (JobStatus::Running, true) => Condition::new("failing", "bad"),
            (JobStatus::Paused, false) => Condition::new("paused", "warn"),
            (JobStatus::Paused, true) => Condition::new("paused", "bad"),
            (JobStatus::Finished, _) => Condition::new("finished", "quiet"),
        };
        let last_error = state.runs(&job.name).rev().find_map(|run| {
            let error = run.outcome.as_ref().err()?;
            Some((ago(run.ended.unix_ms()), error.as_str()))
        });
        Ok(Self {
            database: job.database.map(|id| state.database_name(id)).transpose()?,
            job,
            condition,
            runs: figures::count(progress.runs),
            failed_runs: figures::count(progress.failed_runs),
            last_run: last.map(|run| ago(run.ended.unix_ms())),
            last_error,
        })
    }
}

impl Size {
    fn of(state: &State, survey: &Survey, table: &Table) -> Option<Self> {
        let mut size = Self::default();
        for (id, tablet) in state.tablets_of_table(table) {
            let replicas = tablet.replicas.iter().copied();
            let answering = replicas.filter(|replica| survey.health(id, *replica).is_some());
            // A backend has no report on a tablet that was never written.
            let reports = answering.map(|replica| survey.report(id, replica));
            if let Some(report) = reports.max_by_key(|report| report.map(|it| it.version))? {
                size.rows += report.rows;
                size.data_bytes += report.bytes - report.binlog_bytes;
                size.binlog_bytes += report.binlog_bytes;
            }
        }
        Some(size)
    }
}
