//! How errors, schemas and batches are encoded within gRPC messages. Other crates' services use
//! these functions too.

use std::error::Error as _;
use std::iter::successors;

use arrow::array::RecordBatch;
use bytes::Bytes;
use freshet_api::backend::WriteFragment;
use freshet_api::ipc;
use freshet_proto as proto;
use freshet_types::{Error, Result, WriteId, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;

/// Recovers the error that `peer` returned. A status that carries no such error came from the
/// transport, and means that the peer is unavailable.
pub fn error_from(peer: &str, status: &Status) -> Error {
    rmp_serde::from_slice(status.details()).unwrap_or_else(|_| {
        // Only the root cause tells a refused connection from a refused certificate.
        let causes = successors(status.source(), |cause| (*cause).source());
        let cause = causes.last().map(ToString::to_string);
        let cause = cause.as_deref().unwrap_or(status.message());
        error!(Unavailable, "{peer} is unavailable: {cause}")
    })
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

/// Splits a list into the ids of its staged writes and its inline rows.
pub fn encode_fragments(fragments: &[WriteFragment]) -> proto::Writes {
    let staged = fragments.iter().filter_map(WriteFragment::staged);
    let inline = fragments.iter().enumerate();
    let inline = Vec::from_iter(inline.filter_map(|(at, it)| Some((at, it.inline()?))));
    proto::Writes {
        ids: staged.map(|id| id.0).collect(),
        inline: match inline.is_empty() {
            true => Bytes::new(),
            false => encode(&inline),
        },
    }
}

pub fn decode_fragments(message: proto::Writes) -> Result<Vec<WriteFragment>> {
    let staged = message.ids.into_iter().map(WriteId);
    let mut fragments = Vec::from_iter(staged.map(WriteFragment::Staged));
    if !message.inline.is_empty() {
        for (position, rows) in decode::<Vec<(usize, _)>>(&message.inline)? {
            let position = required((position <= fragments.len()).then_some(position))?;
            fragments.insert(position, WriteFragment::Inline(rows));
        }
    }
    Ok(fragments)
}

/// Encodes a value as MessagePack with named fields, which is also how such values are stored.
pub fn encode(value: &impl Serialize) -> Bytes {
    let bytes = rmp_serde::to_vec_named(value);
    bytes.expect("plain data serializes").into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| error!(Invalid, "an RPC message is malformed: {cause}"))
}

pub fn encode_batch(batch: &RecordBatch) -> proto::Batch {
    let (ipc, crc32) = ipc::encode(batch);
    proto::Batch { ipc, crc32 }
}

pub fn decode_batch(message: proto::Batch) -> Result<RecordBatch> {
    ipc::decode(message.ipc, message.crc32)
}
