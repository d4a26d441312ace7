//! A batch of rows as checksummed bytes in Arrow's IPC stream format.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use freshet_types::{Result, bail, error};

/// Returns the bytes and their CRC-32.
pub fn encode(batch: &RecordBatch) -> (Bytes, u32) {
    let write = || {
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(batch)?;
        writer.into_inner()
    };
    let ipc = write().expect("every column type can be written to memory");
    let crc32 = crc32fast::hash(&ipc);
    (ipc.into(), crc32)
}

pub fn decode(ipc: Bytes, crc32: u32) -> Result<RecordBatch> {
    if crc32fast::hash(&ipc) != crc32 {
        bail!(
            Damaged,
            "a batch of rows was damaged on its way between nodes"
        );
    }
    let batch = StreamDecoder::new().decode(&mut Buffer::from(ipc))?;
    batch.ok_or_else(|| error!(Invalid, "an RPC message lacks a required field"))
}
