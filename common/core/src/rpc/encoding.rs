//! Errors, schemas and batches as they cross the wire.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use freshet_proto as proto;
use tonic::{Code, Status};

use crate::schema::TableSchema;
use crate::{Error, Result, WriteId, bail, error};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        status_of(Code::Aborted, error)
    }
}

pub fn status_of(code: Code, error: Error) -> Status {
    let details = rmp_serde::to_vec_named(&error).expect("errors serialize");
    Status::with_details(code, error.message, details.into())
}

/// The error that `peer` returned. A status that holds none came from the transport.
pub fn error_from(peer: &str, status: &Status) -> Error {
    rmp_serde::from_slice(status.details())
        .unwrap_or_else(|_| error!(Unavailable, "{peer} is unavailable: {}", status.message()))
}

pub fn required<T>(field: Option<T>) -> Result<T> {
    field.ok_or_else(|| error!(Invalid, "an RPC message lacks a required field"))
}

pub fn encode_writes(writes: &[WriteId]) -> Vec<u64> {
    writes.iter().map(|write| write.0).collect()
}

pub fn decode_writes(ids: Vec<u64>) -> Vec<WriteId> {
    ids.into_iter().map(WriteId).collect()
}

pub fn encode_schema(schema: &TableSchema) -> Bytes {
    rmp_serde::to_vec_named(schema)
        .expect("schemas serialize")
        .into()
}

pub fn decode_schema(bytes: &[u8]) -> Result<Arc<TableSchema>> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| error!(Invalid, "an RPC message holds a bad schema: {cause}"))
}

pub fn encode_batch(batch: &RecordBatch) -> proto::Batch {
    let encode = || {
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(batch)?;
        writer.into_inner()
    };
    let ipc = encode().expect("every column type can be written to memory");
    proto::Batch {
        crc32: crc32fast::hash(&ipc),
        ipc: ipc.into(),
    }
}

pub fn decode_batch(message: proto::Batch) -> Result<RecordBatch> {
    if crc32fast::hash(&message.ipc) != message.crc32 {
        bail!(
            Damaged,
            "a batch of rows was damaged on its way between nodes"
        );
    }
    required(StreamDecoder::new().decode(&mut Buffer::from(message.ipc))?)
}
