//! Scans as they travel to workers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::not_impl_err;
use datafusion::error::DataFusionError;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use freshet_common::backend::{Backend, Source};
use freshet_common::schema::TableSchema;
use freshet_common::{BackendId, Error, Result, TabletId, Tso};
use freshet_functions::external;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Peers;
use crate::{Output, PartitionRead, ScanExec, TabletRead};

pub enum Codec {
    /// It knows the RPC address of every backend.
    Coordinator(BTreeMap<BackendId, String>),
    Worker {
        local: Arc<dyn Backend>,
        peers: Peers,
    },
}

#[derive(Serialize, Deserialize)]
struct ScanMessage {
    name: String,
    table: Arc<TableSchema>,
    tablets: Vec<TabletMessage>,
    outputs: Arc<[Output]>,
    /// An Arrow stream with no batches.
    schema: bytes::Bytes,
    streams: usize,
    addresses: BTreeMap<BackendId, String>,
}

#[derive(Serialize, Deserialize)]
struct TabletMessage {
    tablet: TabletId,
    version: Tso,
    source: Source,
    initial_rows_at: Option<Tso>,
    replicas: Vec<BackendId>,
}

fn encode(
    scan: &ScanExec,
    streams: usize,
    addresses: &BTreeMap<BackendId, String>,
) -> Result<Vec<u8>> {
    let tablets = scan.tablets().map(|read| TabletMessage {
        tablet: read.tablet,
        version: read.version,
        source: read.source.clone(),
        initial_rows_at: read.initial_rows_at,
        replicas: read.holders().collect(),
    });
    let message = ScanMessage {
        name: scan.name.clone(),
        table: scan.table.clone(),
        tablets: tablets.collect(),
        outputs: scan.outputs.clone(),
        schema: StreamWriter::try_new(Vec::new(), &scan.schema())?
            .into_inner()?
            .into(),
        streams,
        addresses: addresses.clone(),
    };
    rmp_serde::to_vec_named(&message).map_err(Error::internal)
}

fn decode(bytes: &[u8], local: &Arc<dyn Backend>, peers: &Peers) -> Result<ScanExec> {
    let message: ScanMessage = rmp_serde::from_slice(bytes).map_err(Error::internal)?;
    let own = local.link().id();
    let connect = |id: BackendId| match message.addresses.get(&id) {
        _ if id == own => Ok(local.clone()),
        Some(address) => peers.backend(id, address.clone()),
        None => Err(Error::internal(format!("backend {id} has no address"))),
    };
    let mut tablets = Vec::new();
    for mut read in message.tablets {
        read.replicas.sort_by_key(|id| *id != own);
        tablets.push(Arc::new(TabletRead {
            tablet: read.tablet,
            version: read.version,
            source: read.source,
            initial_rows_at: read.initial_rows_at,
            replicas: read.replicas.into_iter().map(connect).try_collect()?,
        }));
    }
    // Only EXPLAIN tells partitions apart, and it runs on the frontend.
    let all = PartitionRead {
        name: String::new(),
        description: String::new(),
        tablets,
    };
    let schema = StreamReader::try_new(&message.schema[..], None)?.schema();
    let scan = ScanExec::new(
        message.name,
        message.table,
        vec![all],
        1,
        message.outputs,
        schema,
        1,
    );
    Ok(scan.with_streams(message.streams))
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<(), DataFusionError> {
        let (Self::Coordinator(addresses), Some(scan)) = (self, node.downcast_ref()) else {
            return not_impl_err!("{} cannot be sent to a backend", node.name());
        };
        let streams = node.output_partitioning().partition_count();
        bytes.extend(encode(scan, streams, addresses).map_err(external)?);
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
        let Self::Worker { local, peers } = self else {
            return not_impl_err!("a frontend runs no stage of another's query");
        };
        Ok(Arc::new(decode(bytes, local, peers).map_err(external)?))
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Codec")
    }
}
