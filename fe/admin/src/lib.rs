//! The admin gRPC service, which `freshet admin` calls. Frontends also call it on each other, for
//! SHOW PROCESSLIST and KILL.
//!
//! This crate only turns the messages of `admin.proto` into calls. It may use `freshet-cluster`,
//! which does nearly all of the work, `freshet-engine`, and the crates below them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_cluster::ClusterManager;
use freshet_engine::{Engine, find_table};
use freshet_meta::{MetaState, Table};
use freshet_proto::admin;
use freshet_proto::admin::admin_server::{Admin, AdminServer};
use freshet_proto::admin::{
    BackupPart, BackupRequest, ClusterStatus, Draining, Frontends, KillRequest, Killed,
    NodeAddress, Problems, ProcessList, ProcessesRequest, Replica, Replicas, RestoreRequest,
    Restored, StatusRequest, StreamOffset, StreamOffsets, StreamsRequest, TableName,
};
use freshet_types::{Error, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tonic_reflection::server::Builder;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

struct AdminService {
    cluster: Arc<ClusterManager>,
    engine: Arc<Engine>,
}

type AdminReply<T> = Result<Response<T>, Status>;

/// Adds the service, and gRPC reflection for it, to the routes of the RPC port.
pub fn add_routes(routes: Routes, engine: Arc<Engine>) -> Result<Routes> {
    let reflection =
        || Builder::configure().register_encoded_file_descriptor_set(admin::DESCRIPTORS);
    let admin = AdminServer::new(AdminService {
        cluster: engine.cluster.clone(),
        engine,
    });
    // Both versions of reflection are served, because many clients still speak only v1alpha.
    Ok(routes
        .add_service(admin.max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX))
        .add_service(reflection().build_v1().map_err(Error::internal)?)
        .add_service(reflection().build_v1alpha().map_err(Error::internal)?))
}

#[async_trait]
impl Admin for AdminService {
    type BackupStream = BoxStream<'static, Result<BackupPart, Status>>;
    type DecommissionStream = BoxStream<'static, Result<Draining, Status>>;

    async fn status(&self, _: Request<StatusRequest>) -> AdminReply<ClusterStatus> {
        let cluster = &self.cluster;
        let unavailable = cluster
            .meta
            .read_barrier()
            .await
            .err()
            .map(|cause| cause.message);
        let state = cluster.meta.latest();
        Ok(Response::new(ClusterStatus {
            frontends: cluster.frontend_statuses(),
            backends: cluster.backend_statuses(&state),
            under_replicated_tablets: cluster.under_replicated_tablets(&state).await as u64,
            unavailable,
            cluster_version: state.cluster_version().0,
        }))
    }

    async fn tablets(&self, request: Request<TableName>) -> AdminReply<Replicas> {
        let state = self.cluster.snapshot().await?.state;
        let table = table_named(&state, request.into_inner())?;
        let statuses = self.cluster.replica_statuses(&state, table).await;
        let replicas = statuses.into_iter().map(|status| {
            let backend = state.backend(status.backend);
            Replica {
                partition: status.partition,
                tablet: status.tablet.0,
                replica: status.replica.0,
                backend: backend.map(|it| it.address.rpc()).unwrap_or_default(),
                state: status.condition.to_owned(),
                version: status.version.map(|tso| tso.0),
                rows: status.rows,
                bytes: status.bytes,
                binlog_bytes: status.binlog_bytes,
            }
        });
        let replicas = replicas.collect();
        Ok(Response::new(Replicas { replicas }))
    }

    async fn streams(&self, _: Request<StreamsRequest>) -> AdminReply<StreamOffsets> {
        let state = self.cluster.snapshot().await?.state;
        let mut offsets = Vec::new();
        for stream in state.streams() {
            for progress in state.stream_progress(stream) {
                let (offset, head) = (progress.offset, progress.head);
                offsets.push(StreamOffset {
                    database: state.database_name(stream.database)?.to_owned(),
                    stream: stream.name.clone(),
                    partition: progress.name,
                    offset: offset.map(|tso| tso.0),
                    head: head.map(|tso| tso.0),
                    has_backlog: head > offset,
                });
            }
        }
        Ok(Response::new(StreamOffsets { offsets }))
    }

    async fn transfer_leader(&self, request: Request<NodeAddress>) -> AdminReply<Frontends> {
        self.cluster
            .meta
            .transfer_leadership(&request.get_ref().address)
            .await?;
        let frontends = self.cluster.frontend_statuses();
        Ok(Response::new(Frontends { frontends }))
    }

    async fn remove_frontend(&self, request: Request<NodeAddress>) -> AdminReply<Frontends> {
        let address = &request.get_ref().address;
        self.cluster.meta.remove_member(address).await?;
        let mut frontends = self.cluster.frontend_statuses();
        // A frontend is not sent the Raft entry that removes it, so it may still list itself.
        frontends.retain(|frontend| frontend.address != *address);
        Ok(Response::new(Frontends { frontends }))
    }

    async fn decommission(
        &self,
        request: Request<NodeAddress>,
    ) -> AdminReply<Self::DecommissionStream> {
        let (cluster, address) = (self.cluster.clone(), request.into_inner().address);
        cluster.decommission(&address).await?;
        let progress = stream::try_unfold(None, move |last| {
            let (cluster, address) = (cluster.clone(), address.clone());
            async move {
                let next = next_progress(&cluster, &address, last).await?;
                Ok(next.map(|next| (next, Some(next))))
            }
        });
        Ok(Response::new(progress.boxed()))
    }

    async fn backup(&self, _: Request<BackupRequest>) -> AdminReply<Self::BackupStream> {
        Ok(Response::new(
            self.cluster.back_up().await?.err_into().boxed(),
        ))
    }

    async fn restore(&self, request: Request<Streaming<RestoreRequest>>) -> AdminReply<Restored> {
        let lost = |status| freshet_rpc::error_from("the backup's sender", &status);
        let mut requests = request.into_inner().map_err(lost);
        let (selection, first) = match requests.try_next().await? {
            Some(RestoreRequest {
                selection: Some(selection),
                ..
            }) => (Some(selection), None),
            first => (None, first),
        };
        let requests = stream::iter(first.map(Ok)).chain(requests);
        let pieces = requests.map_ok(|request| request.piece).boxed();
        Ok(Response::new(
            self.cluster
                .restore(pieces, selection, freshet_syntax::rename_database)
                .await?,
        ))
    }

    async fn processes(&self, _: Request<ProcessesRequest>) -> AdminReply<ProcessList> {
        let processes = self.engine.processes.list_local();
        Ok(Response::new(ProcessList { processes }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> AdminReply<Killed> {
        let found = self.engine.processes.kill_local(request.get_ref())?;
        Ok(Response::new(Killed { found }))
    }

    async fn compact(&self, request: Request<TableName>) -> AdminReply<Replicas> {
        let state = self.cluster.snapshot().await?.state;
        let table = table_named(&state, request.get_ref().clone())?;
        self.cluster.compact_table(table.id).await?;
        self.tablets(request).await
    }

    async fn check(&self, request: Request<TableName>) -> AdminReply<Problems> {
        let snapshot = self.cluster.snapshot().await?;
        let table = table_named(&snapshot.state, request.into_inner())?;
        let problems = self.cluster.check_table(&snapshot, table).await?;
        Ok(Response::new(Problems { problems }))
    }
}

fn table_named(state: &MetaState, name: TableName) -> Result<&Arc<Table>> {
    find_table(state, &name.database, &name.table)
}

/// Waits until a draining backend's progress differs from `last`, and returns it. Returns `None` if
/// `last` already reported the backend's removal.
async fn next_progress(
    cluster: &ClusterManager,
    address: &str,
    last: Option<Draining>,
) -> Result<Option<Draining>> {
    while !last.is_some_and(|last| last.removed) {
        let left = cluster.snapshot().await?.state.replicas_at(address);
        let now = Draining {
            replicas_left: left.unwrap_or(0) as u64,
            removed: left.is_none(),
        };
        if Some(now) != last {
            return Ok(Some(now));
        }
        tokio::time::sleep(PROGRESS_INTERVAL).await;
    }
    Ok(None)
}
