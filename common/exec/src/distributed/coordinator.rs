//! The frontend's side of a distributed query. It decides whether a query is worth distributing,
//! and which backend runs which task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedExec, DistributedExt,
    DistributedLeafExec, RouteTasksEvent, RouteTasksEventResponse, ScaleUpLeafNodeEvent,
    ScaleUpLeafNodeEventResponse, SessionStateBuilderExt, WorkerResolver, display_plan_ascii,
};
use freshet_api::backend::Backend;
use freshet_env::execution::Execution;
use freshet_functions::{QueryWarnings, StatementClock, external};
use freshet_types::BackendId;
use futures::future::join_all;
use itertools::Itertools;
use rand::seq::SliceRandom;
use tokio::time::timeout;
use tonic::codegen::http::HeaderMap;
use url::Url;

use super::codec::PlanCodec;
use super::peers::url_of;
use super::worker::{BATCH_SIZE_HEADER, EXECUTION_HEADER};
use super::{DistributedSink, RemoteWarnings, WorkerConnections};
use crate::ScanExec;

/// A backend that takes longer than this to estimate its rows gets no part of the query.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

/// Plans distributed queries, from one statement's view of the cluster.
#[derive(Clone)]
pub struct QueryCoordinator {
    pub peers: WorkerConnections,
    /// The RPC address of every backend.
    pub addresses: BTreeMap<BackendId, String>,
    pub alive: BTreeSet<BackendId>,
    /// A query that reads fewer rows than this runs on the frontend.
    pub rows_min: u64,
}

impl QueryCoordinator {
    /// Chooses the backends to run a query on, given `local`, its plan for one node. Returns `None`
    /// if the query reads too few rows, or if fewer than two backends answer.
    pub async fn workers_for(
        &self,
        local: &Arc<dyn ExecutionPlan>,
    ) -> Result<Option<Vec<BackendId>>> {
        let mut scans = Vec::new();
        local.apply(|node| {
            scans.extend(node.downcast_ref::<ScanExec>().cloned());
            Ok(TreeNodeRecursion::Continue)
        })?;
        let mut workers = self.probe_workers(&scans).await;
        // A stage with one task runs on the first worker, so shuffle to balance those.
        workers.shuffle(&mut rand::rng());
        Ok((workers.len() >= 2).then_some(workers))
    }

    /// Asks the backends that have replicas of the scanned tablets to estimate their rows. Returns
    /// those that answer, or none if the query reads too few rows.
    async fn probe_workers(&self, scans: &[ScanExec]) -> Vec<BackendId> {
        let mut keys = scans.iter().map(ScanExec::keys_max);
        let keys = keys.fold_options(0, u64::saturating_add);
        let reads = scans
            .iter()
            .flat_map(|scan| scan.tablets().map(move |read| (scan, read)));
        let reads = reads.collect_vec();
        if reads.len() < 2 || keys.is_some_and(|keys| keys < self.rows_min) {
            return Vec::new();
        }
        // For each backend, the positions in `reads` of those that it can serve.
        let mut held: BTreeMap<_, (&Arc<dyn Backend>, Vec<usize>)> = BTreeMap::new();
        for (position, (_, read)) in reads.iter().enumerate() {
            for replica in &read.replicas {
                let link = replica.link();
                if self.alive.contains(&link.id()) && !link.is_suspect() {
                    let (_, positions) = held.entry(link.id()).or_insert((replica, Vec::new()));
                    positions.push(position);
                }
            }
        }
        if held.len() < 2 {
            return Vec::new();
        }
        let mut requests = Vec::new();
        for (id, (backend, positions)) in held {
            let asked = positions.iter().map(|position| reads[*position]);
            let asked = asked.map(|(scan, read)| read.scan(&scan.table, &scan.filters));
            let estimate = timeout(PROBE_TIMEOUT, backend.estimate(asked.collect()));
            requests.push(async move {
                let rows = estimate.await.ok()?.ok()?;
                Some((
                    id,
                    positions
                        .into_iter()
                        .zip(rows.into_iter().map(|it| it.read)),
                ))
            });
        }
        let answers = join_all(requests).await.into_iter().flatten();
        let (workers, sizes): (Vec<_>, Vec<_>) = answers.unzip();
        let sizes = sizes.into_iter().flatten().into_grouping_map().max();
        match sizes.values().sum::<u64>() >= self.rows_min {
            true => workers,
            false => Vec::new(),
        }
    }

    /// Returns a handle that collects the warnings of `workers` into the session's, if the session
    /// keeps warnings.
    pub fn warnings(&self, workers: &[BackendId], local: &SessionState) -> Option<RemoteWarnings> {
        Some(RemoteWarnings {
            into: QueryWarnings::of(local.config_options())?.clone(),
            peers: self.peers.clone(),
            addresses: workers
                .iter()
                .map(|id| self.addresses[id].clone())
                .collect(),
        })
    }

    /// Builds a session that plans queries in stages. With a sink, a query writes its rows and
    /// returns [`super::TaskReceipt`]s instead.
    pub fn session(
        &self,
        workers: Vec<BackendId>,
        local: &SessionState,
        sink: Option<DistributedSink>,
    ) -> Result<SessionState> {
        let urls = workers.iter().map(|id| url_of(&self.addresses[id]));
        let urls: Vec<_> = urls.try_collect().map_err(external)?;
        let mut config = local.config().clone();
        let options = config.options_mut();
        // Stages are cut where DataFusion repartitions, which it does not for a single stream.
        options.execution.target_partitions = options.execution.target_partitions.max(2);
        // Dynamic filters are shared through memory, so they cannot work across nodes.
        options.set(
            "datafusion.optimizer.enable_dynamic_filter_pushdown",
            "false",
        )?;
        let clock = options.extensions.get::<StatementClock>().copied();

        let execution = config.get_extension::<Execution>();
        let mut headers = HeaderMap::new();
        headers.insert(
            EXECUTION_HEADER,
            execution.expect("every query has an execution").id().into(),
        );
        headers.insert(BATCH_SIZE_HEADER, config.batch_size().into());

        let count = workers.len();
        let want_tasks = move |event: DesiredTaskCountEvent| {
            let scan = event.plan.downcast_ref::<ScanExec>()?;
            let tasks = scan.units().len().clamp(1, count);
            Some(Ok(DesiredTaskCountEventResponse::desired(tasks)))
        };
        let split = move |event: ScaleUpLeafNodeEvent| {
            let variants = split(event.plan.downcast_ref()?, &workers[..event.task_count]);
            let leaf = DistributedLeafExec::try_new(event.plan.clone(), variants);
            Some(leaf.map(|leaf| ScaleUpLeafNodeEventResponse::new(Arc::new(leaf))))
        };
        let route = {
            let urls = urls.clone();
            move |event: RouteTasksEvent| {
                let first = urls[..event.task_count].to_vec();
                Some(Ok(RouteTasksEventResponse::new(first)))
            }
        };
        let mut builder = SessionStateBuilder::new_from_existing(local.clone()).with_config(config);
        if let Some(sink) = sink {
            builder = builder.with_query_planner(Arc::new(sink));
        }
        if let Some(warnings) = QueryWarnings::of(local.config_options()) {
            builder = builder.with_distributed_option_extension(warnings.clone());
        }
        Ok(builder
            .with_distributed_planner()
            .with_distributed_option_extension(clock.expect("every statement has a clock"))
            .with_distributed_worker_resolver(WorkerUrls(urls))
            .with_distributed_channel_resolver(self.peers.clone())
            .with_distributed_user_codec(PlanCodec::Coordinator(self.addresses.clone()))
            .with_distributed_desired_task_count_handler(want_tasks)
            .with_distributed_scale_up_leaf_node_handler(split)
            .with_distributed_route_tasks_handler(route)
            // Otherwise each branch of a UNION would renumber its tasks, which would move them away
            // from their tablets.
            .with_distributed_children_isolator_unions(false)?
            .with_distributed_metrics_collection(false)?
            .with_distributed_passthrough_headers(headers)?
            .build())
    }
}

/// Splits a scan into one scan for each worker. A tablet goes to the least busy worker that has a
/// replica of it, or to the least busy of all if none has.
fn split(scan: &ScanExec, workers: &[BackendId]) -> Vec<Arc<dyn ExecutionPlan>> {
    let mut assigned = vec![Vec::new(); workers.len()];
    for unit in scan.units() {
        let is_remote = |task: usize| !unit[0].replica_ids().contains(&workers[task]);
        let task = (0..workers.len()).min_by_key(|task| (is_remote(*task), assigned[*task].len()));
        assigned[task.expect("a stage has a task")].extend(unit);
    }
    let narrow = |reads: &Vec<_>| Arc::new(scan.narrowed(reads)) as _;
    assigned.iter().map(narrow).collect()
}

pub fn is_distributed(plan: &dyn ExecutionPlan) -> bool {
    plan.is::<DistributedExec>()
}

/// Formats a plan for EXPLAIN, with one line for each step. A distributed plan has a box around
/// each stage.
pub fn describe(plan: &dyn ExecutionPlan) -> String {
    match is_distributed(plan) {
        true => display_plan_ascii(plan, false),
        false => displayable(plan).indent(false).to_string(),
    }
}

struct WorkerUrls(Vec<Url>);

impl WorkerResolver for WorkerUrls {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}
