//! The admin gRPC service, which `freshet admin` calls.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use freshet_meta::{State, Table};
use freshet_proto::admin::admin_server::{Admin, AdminServer};
use freshet_proto::admin::{
    self, Backend, BackupPart, BackupRequest, ClusterStatus, Draining, Frontend, Frontends,
    KillRequest, Killed, NodeAddress, Problems, ProcessList, ProcessesRequest, Replica, Replicas,
    RestoreRequest, Restored, StatusRequest, StreamOffset, StreamOffsets, StreamsRequest,
    TableName,
};
use freshet_syntax::Name;
use freshet_types::{Error, Result};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tonic_reflection::server::Builder;

use super::Node;
use crate::names::Names;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

struct Service(Arc<Node>);

type Reply<T> = Result<Response<T>, Status>;

impl Node {
    pub(super) fn add_admin_routes(self: &Arc<Self>, routes: Routes) -> Result<Routes> {
        let reflection =
            || Builder::configure().register_encoded_file_descriptor_set(admin::DESCRIPTORS);
        let admin = AdminServer::new(Service(self.clone()));
        // Many clients still speak only the older version.
        Ok(routes
            .add_service(admin.max_decoding_message_size(freshet_rpc::MESSAGE_BYTES_MAX))
            .add_service(reflection().build_v1().map_err(Error::internal)?)
            .add_service(reflection().build_v1alpha().map_err(Error::internal)?))
    }

    pub(crate) fn frontend_statuses(&self) -> Vec<Frontend> {
        let members = self.meta.members().into_iter();
        let frontends = members.map(|member| Frontend {
            id: member.id,
            address: member.address,
            alive: member.is_alive,
            is_leader: member.is_leader && member.is_alive,
            is_voter: member.is_voter,
            version: member.version.map(|version| version.0),
        });
        frontends.collect()
    }

    /// In order of address.
    pub(crate) fn backend_statuses(&self, state: &State) -> Vec<Backend> {
        let counts = state.replica_counts();
        let backends = state.backends().map(|(id, entry)| Backend {
            id: id.0,
            address: entry.address.rpc(),
            http_port: entry.address.http_port.into(),
            alive: self.backends.is_alive(id),
            decommissioned: entry.draining.is_some(),
            tablet_num: counts[&id] as u64,
            version: self.meta.backends.version(id).map(|version| version.0),
        });
        let mut backends: Vec<_> = backends.collect();
        backends.sort_by(|a, b| a.address.cmp(&b.address));
        backends
    }
}

#[async_trait]
impl Admin for Service {
    type BackupStream = BoxStream<'static, Result<BackupPart, Status>>;
    type DecommissionStream = BoxStream<'static, Result<Draining, Status>>;

    async fn status(&self, _: Request<StatusRequest>) -> Reply<ClusterStatus> {
        let node = &self.0;
        let unavailable = node.meta.linearize().await.err().map(|cause| cause.message);
        let state = node.meta.latest();
        Ok(Response::new(ClusterStatus {
            frontends: node.frontend_statuses(),
            backends: node.backend_statuses(&state),
            under_replicated_tablets: node.under_replicated_tablets(&state).await as u64,
            unavailable,
            cluster_version: state.cluster_version().0,
        }))
    }

    async fn tablets(&self, request: Request<TableName>) -> Reply<Replicas> {
        let state = self.0.snapshot().await?.state;
        let table = table_named(&state, request.into_inner())?;
        let statuses = self.0.replica_statuses(&state, table).await;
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

    async fn streams(&self, _: Request<StreamsRequest>) -> Reply<StreamOffsets> {
        let state = self.0.snapshot().await?.state;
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

    async fn transfer_leader(&self, request: Request<NodeAddress>) -> Reply<Frontends> {
        self.0
            .meta
            .transfer_leadership(&request.get_ref().address)
            .await?;
        let frontends = self.0.frontend_statuses();
        Ok(Response::new(Frontends { frontends }))
    }

    async fn remove_frontend(&self, request: Request<NodeAddress>) -> Reply<Frontends> {
        let address = &request.get_ref().address;
        self.0.meta.remove_member(address).await?;
        let mut frontends = self.0.frontend_statuses();
        // A frontend is not sent the entry that removes it.
        frontends.retain(|frontend| frontend.address != *address);
        Ok(Response::new(Frontends { frontends }))
    }

    async fn decommission(&self, request: Request<NodeAddress>) -> Reply<Self::DecommissionStream> {
        let (node, address) = (self.0.clone(), request.into_inner().address);
        node.decommission(&address).await?;
        let progress = stream::try_unfold(None, move |last| {
            let (node, address) = (node.clone(), address.clone());
            async move {
                let next = next_progress(&node, &address, last).await?;
                Ok(next.map(|next| (next, Some(next))))
            }
        });
        Ok(Response::new(progress.boxed()))
    }

    async fn backup(&self, _: Request<BackupRequest>) -> Reply<Self::BackupStream> {
        Ok(Response::new(self.0.back_up().await?.err_into().boxed()))
    }

    async fn restore(&self, request: Request<Streaming<RestoreRequest>>) -> Reply<Restored> {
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
        Ok(Response::new(self.0.restore(pieces, selection).await?))
    }

    async fn processes(&self, _: Request<ProcessesRequest>) -> Reply<ProcessList> {
        let processes = self.0.processes_here();
        Ok(Response::new(ProcessList { processes }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Reply<Killed> {
        let found = self.0.kill_here(request.get_ref())?;
        Ok(Response::new(Killed { found }))
    }

    async fn compact(&self, request: Request<TableName>) -> Reply<Replicas> {
        let state = self.0.snapshot().await?.state;
        let table = table_named(&state, request.get_ref().clone())?;
        self.0.compact_table(table.id).await?;
        self.tablets(request).await
    }

    async fn check(&self, request: Request<TableName>) -> Reply<Problems> {
        let snapshot = self.0.snapshot().await?;
        let table = table_named(&snapshot.state, request.into_inner())?;
        let problems = self.0.check_table(&snapshot, table).await?;
        Ok(Response::new(Problems { problems }))
    }
}

fn table_named(state: &State, name: TableName) -> Result<&Arc<Table>> {
    let names = Names {
        state,
        default_database: None,
    };
    let name = Name {
        database: Some(name.database),
        name: name.table,
    };
    names.table(&name, None)
}

/// Waits until the draining of a backend has moved on from `last`. `None` if that was the end.
async fn next_progress(
    node: &Node,
    address: &str,
    last: Option<Draining>,
) -> Result<Option<Draining>> {
    while !last.is_some_and(|last| last.removed) {
        let left = node.snapshot().await?.state.replicas_at(address);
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
