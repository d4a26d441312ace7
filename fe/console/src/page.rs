//! Gathers what the console's page shows. Streams and jobs that need attention are listed first.

use std::cmp::Reverse;

use askama::Template;
use chrono::{DateTime, Utc};
use freshet_cluster::ClusterManager;
use freshet_engine::VisibleCatalog;
use freshet_meta::{MetaState, ReplicaReports, Table};
use freshet_proto::admin::{Backend, Frontend};
use freshet_types::Result;
use freshet_types::access::{GrantLevel, Privilege};

use crate::diagram::PipelineDiagram;
use crate::figures::UNKNOWN;
use crate::rows::{JobRow, StreamRow, ViewRow};
use crate::{chart, diagram, figures};

#[derive(Template)]
#[template(path = "console.html")]
pub struct ConsolePage<'a> {
    account: String,
    time: String,
    /// Only administrators see the nodes, as with `SHOW FRONTENDS`.
    nodes: Option<NodeSummary>,
    tiles: Vec<Tile>,
    streams: Vec<StreamRow<'a>>,
    views: Vec<ViewRow<'a>>,
    jobs: Vec<JobRow<'a>>,
    tables: Vec<TableRow<'a>>,
    diagram: PipelineDiagram,
}

struct NodeSummary {
    frontends: Vec<Frontend>,
    backends: Vec<Backend>,
    under_replicated_tablets: usize,
}

/// How many of one kind of thing there are, and how many of them are in trouble.
struct Tile {
    title: &'static str,
    total: usize,
    troubled: usize,
    trouble: &'static str,
    calm: &'static str,
}

struct TableRow<'a> {
    database: &'a str,
    table: &'a Table,
    tablets: usize,
    /// `None` if a tablet has no replica that answers.
    size: Option<TableSize>,
}

/// The size of a table, counting one replica of each tablet.
#[derive(Default)]
struct TableSize {
    rows: u64,
    data_bytes: u64,
    binlog_bytes: u64,
}

impl<'a> ConsolePage<'a> {
    pub fn new(
        cluster: &ClusterManager,
        catalog: VisibleCatalog<'a>,
        reports: &ReplicaReports,
        now: DateTime<Utc>,
    ) -> Result<Self> {
        let (state, account) = (catalog.state, &catalog.privileges.account().name);
        let is_admin = catalog
            .privileges
            .require(Privilege::Admin, &GrantLevel::Global);
        let nodes = is_admin.ok().map(|()| NodeSummary {
            frontends: cluster.frontend_statuses(),
            backends: cluster.backend_statuses(state),
            under_replicated_tablets: state.under_replicated(reports),
        });
        let mut streams: Vec<_> = (catalog.streams()?.into_iter())
            .map(|(database, stream)| StreamRow::new(state, &cluster.backlogs, database, stream))
            .collect();
        streams.sort_by_key(|row| {
            let seconds = row.latest.map(|sample| sample.lag.as_secs());
            Reverse((row.stale_reason.is_some(), seconds))
        });
        let jobs = catalog.jobs().map(|job| JobRow::new(state, job, now));
        let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
        jobs.sort_by_key(|row| !row.condition.needs_attention());
        let views = catalog.materialized_views()?.into_iter();
        let mut views =
            Vec::from_iter(views.map(|it| ViewRow::new(catalog, &cluster.view_lags, it)));
        views.sort_by_key(|row| !row.condition.needs_attention());
        let tables = catalog.tables()?.into_iter();
        let tables = tables.map(|(database, table)| TableRow {
            database,
            table,
            tablets: table.partitions.iter().map(|it| it.tablets.len()).sum(),
            size: TableSize::of(state, reports, table),
        });
        Ok(Self {
            account: format!("{}@{}", account.user, account.host),
            time: now.format("%F %T UTC").to_string(),
            tiles: tiles(state, nodes.as_ref(), &streams, &jobs),
            diagram: PipelineDiagram::new(
                catalog,
                cluster.settings.limits.nesting_max,
                &streams,
                &views,
                &jobs,
            )?,
            tables: tables.collect(),
            nodes,
            streams,
            views,
            jobs,
        })
    }
}

fn tiles(
    state: &MetaState,
    nodes: Option<&NodeSummary>,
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

impl TableSize {
    fn of(state: &MetaState, reports: &ReplicaReports, table: &Table) -> Option<Self> {
        let mut size = Self::default();
        for (id, tablet) in state.tablets_of_table(table) {
            let replicas = tablet.replicas.iter().copied();
            let answering = replicas.filter(|replica| reports.health(id, *replica).is_some());
            // A backend has no report on a tablet that was never written.
            let answers = answering.map(|replica| reports.report(id, replica));
            if let Some(report) = answers.max_by_key(|report| report.map(|it| it.version))? {
                size.rows += report.rows;
                size.data_bytes += report.bytes - report.binlog_bytes;
                size.binlog_bytes += report.binlog_bytes;
            }
        }
        Some(size)
    }
}
