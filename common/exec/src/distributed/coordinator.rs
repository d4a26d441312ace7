//! The frontend's side of a distributed query. It decides whether a query is worth distributing,
//! and which backend runs which task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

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
use crate::scan::{ESTIMATE_TIMEOUT, ScanExec};

/// A query that reads this many tablets is distributed however few rows they hold, since the
/// frontend would need a call for each.
const TABLETS_MIN: f64 = 256.0;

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
    /// Whether a query is worth distributing. It would read `rows` in `tablets`, or only
    /// `pruned_rows` on one node, where its joins can prune their scans.
    pub fn is_worthwhile(&self, rows: f64, pruned_rows: f64, tablets: f64) -> bool {
        let is_large = pruned_rows >= self.rows_min as f64 || tablets >= TABLETS_MIN;
        is_large && pruned_rows * self.alive.len() as f64 >= rows
    }

    /// Chooses the backends to run a query on, given `local`, its plan for one node. They are those
    /// that have replicas of its tablets and answer promptly. Returns `None` if there are not two.
    pub async fn workers_for(
        &self,
        local: &Arc<dyn ExecutionPlan>,
    ) -> Result<Option<Vec<BackendId>>> {
        let (mut holders, mut reads) = (BTreeMap::<_, Arc<dyn Backend>>::new(), 0);
        local.apply(|node| {
            if let Some(scan) = node.downcast_ref::<ScanExec>() {
                for read in scan.tablets()? {
                    holders.extend(read.replicas.iter().map(|it| (it.link().id(), it.clone())));
                    reads += 1;
                }
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        holders.retain(|id, backend| self.alive.contains(id) && !backend.link().is_suspect());
        if reads < 2 || holders.len() < 2 {
            return Ok(None);
        }
        let probes = holders.into_iter().map(|(id, backend)| async move {
            let answer = timeout(ESTIMATE_TIMEOUT, backend.estimate(Vec::new())).await;
            matches!(answer, Ok(Ok(_))).then_some(id)
        });
        let mut workers = join_all(probes.collect_vec())
            .await
            .into_iter()
            .flatten()
            .collect_vec();
        // A stage with one task runs on the first worker, so shuffle to balance those.
        workers.shuffle(&mut rand::rng());
        Ok((workers.len() >= 2).then_some(workers))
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
    /// returns [`super::TaskReceipt`]s instead. With `measures`, its tasks report their metrics.
    pub fn session(
        &self,
        workers: Vec<BackendId>,
        local: &SessionState,
        sink: Option<DistributedSink>,
        measures: bool,
    ) -> Result<SessionState> {
        let urls = workers.iter().map(|id| url_of(&self.addresses[id]));
        let urls: Vec<_> = urls.try_collect().map_err(external)?;
        let mut config = local.config().clone();
        let options = config.options_mut();
        // Stages are cut where DataFusion repartitions, which it does not for a single stream.
        options.execution.target_partitions = options.execution.target_partitions.max(2);
        options.optimizer.repartition_joins = true;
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
            let tasks = scan.units().map(|units| units.len().clamp(1, count));
            Some(tasks.map(DesiredTaskCountEventResponse::desired))
        };
        let split = move |event: ScaleUpLeafNodeEvent| {
            let variants = split(event.plan.downcast_ref()?, &workers[..event.task_count]);
            let leaf = variants.and_then(|it| DistributedLeafExec::try_new(event.plan.clone(), it));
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
            .with_distributed_metrics_collection(measures)?
            .with_distributed_passthrough_headers(headers)?
            .build())
    }
}

/// Splits a scan into one scan for each worker. A tablet goes to the least busy worker that has a
/// replica of it, or to the least busy of all if none has.
fn split(scan: &ScanExec, workers: &[BackendId]) -> Result<Vec<Arc<dyn ExecutionPlan>>> {
    let mut assigned = vec![Vec::new(); workers.len()];
    for unit in scan.units()? {
        let is_remote = |task: usize| !unit[0].replica_ids().contains(&workers[task]);
        let task = (0..workers.len()).min_by_key(|task| (is_remote(*task), assigned[*task].len()));
        assigned[task.expect("a stage has a task")].extend(unit);
    }
    let narrow = |reads| Arc::new(scan.narrowed(reads)) as _;
    Ok(assigned.into_iter().map(narrow).collect())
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
