//! Serializes our own plan nodes, so that a frontend can send them to workers.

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
use freshet_api::backend::{ColumnFilter, ScanSource};
use freshet_client::write::DelegationContext;
use freshet_functions::external;
use freshet_rpc::{BackendConnections, decode, encode};
use freshet_types::schema::TableSchema;
use freshet_types::{BackendId, Error, Result, TabletId, Tso};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::write::{DistributedSink, WriteExec};
use crate::operators::few_groups::FewGroupsExec;
use crate::operators::join::SpillExec;
use crate::operators::window::MeterExec;
use crate::{BarrierExec, PairingGroup, PartitionRemoval, ScanExec, ScanOutput, TabletRead};

pub enum PlanCodec {
    /// The frontend's codec, which encodes. It has the RPC address of every backend.
    Coordinator(BTreeMap<BackendId, String>),
    Worker(DelegationContext),
}

#[derive(Serialize, Deserialize)]
enum PlanNodeMessage {
    Scan(ScanMessage),
    Write(DistributedSink),
    Meter,
    Spill,
    Barrier,
    FewGroups,
}

#[derive(Serialize, Deserialize)]
struct ScanMessage {
    name: String,
    table: Arc<TableSchema>,
    tablets: Vec<TabletMessage>,
    outputs: Arc<[ScanOutput]>,
    filters: Vec<ColumnFilter>,
    /// The output schema, encoded as an Arrow stream with no batches.
    schema: bytes::Bytes,
    streams: usize,
    addresses: BTreeMap<BackendId, String>,
}

#[derive(Serialize, Deserialize)]
struct TabletMessage {
    tablet: TabletId,
    version: Tso,
    source: ScanSource,
    initial_rows_at: Option<Tso>,
    removal: Option<PartitionRemoval>,
    group: Option<PairingGroup>,
    replicas: Vec<BackendId>,
}

fn scan_message(
    scan: &ScanExec,
    streams: usize,
    addresses: &BTreeMap<BackendId, String>,
) -> Result<ScanMessage> {
    let tablets = scan.tablets().map_err(Error::internal)?;
    let tablets = tablets.map(|read| TabletMessage {
        tablet: read.tablet,
        version: read.version,
        source: read.source.clone(),
        initial_rows_at: read.initial_rows_at,
        removal: read.removal,
        group: read.group,
        replicas: read.replica_ids().collect(),
    });
    Ok(ScanMessage {
        name: scan.name.clone(),
        table: scan.table.clone(),
        tablets: tablets.collect(),
        outputs: scan.outputs.clone(),
        filters: scan.filters.to_vec(),
        schema: StreamWriter::try_new(Vec::new(), &scan.schema())?
            .into_inner()?
            .into(),
        streams,
        addresses: addresses.clone(),
    })
}

fn scan_of(message: ScanMessage, backends: &BackendConnections) -> Result<ScanExec> {
    let connect = |id: BackendId| match message.addresses.get(&id) {
        Some(address) => backends.connect(id, address),
        None => Err(Error::internal(format!("backend {id} has no address"))),
    };
    let mut tablets = Vec::new();
    for mut read in message.tablets {
        read.replicas
            .sort_by_key(|id| backends.local(*id).is_none());
        tablets.push(Arc::new(TabletRead {
            tablet: read.tablet,
            version: read.version,
            source: read.source,
            initial_rows_at: read.initial_rows_at,
            removal: read.removal,
            group: read.group,
            replicas: read.replicas.into_iter().map(connect).try_collect()?,
        }));
    }
    let schema = StreamReader::try_new(&message.schema[..], None)?.schema();
    Ok(ScanExec::of_tablets(
        message.name,
        message.table,
        tablets,
        message.outputs,
        message.filters.into(),
        schema,
        message.streams,
    ))
}

impl PhysicalExtensionCodec for PlanCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<(), DataFusionError> {
        let message =
            if let (Self::Coordinator(addresses), Some(scan)) = (self, node.downcast_ref()) {
                let streams = node.output_partitioning().partition_count();
                PlanNodeMessage::Scan(scan_message(scan, streams, addresses).map_err(external)?)
            } else if let Some(write) = node.downcast_ref::<WriteExec>() {
                PlanNodeMessage::Write(write.sink.clone())
            } else if node.is::<MeterExec>() {
                PlanNodeMessage::Meter
            } else if node.is::<SpillExec>() {
                PlanNodeMessage::Spill
            } else if node.is::<FewGroupsExec>() {
                PlanNodeMessage::FewGroups
            } else if node.is::<BarrierExec>() {
                PlanNodeMessage::Barrier
            } else {
                return not_impl_err!("{} cannot be sent to a backend", node.name());
            };
        bytes.extend(encode(&message));
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
        let Self::Worker(delegation) = self else {
            return not_impl_err!("a frontend runs no stage of another's query");
        };
        Ok(match decode(bytes).map_err(external)? {
            PlanNodeMessage::Scan(scan) => {
                Arc::new(scan_of(scan, &delegation.connections).map_err(external)?)
            }
            PlanNodeMessage::Meter => MeterExec::over(inputs[0].clone()),
            PlanNodeMessage::FewGroups => FewGroupsExec::over(inputs[0].clone()),
            PlanNodeMessage::Barrier => BarrierExec::over(inputs[0].clone()),
            PlanNodeMessage::Spill => SpillExec::over(inputs[0].clone()),
            PlanNodeMessage::Write(sink) => Arc::new(WriteExec::new(
                inputs[0].clone(),
                sink,
                Some(delegation.clone()),
            )),
        })
    }
}

impl fmt::Debug for PlanCodec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Codec")
    }
}
