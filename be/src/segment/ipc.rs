//! Writes and reads one batch as an Arrow IPC file.

use std::io::Write;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{FileDecoder, read_footer_length};
use arrow::ipc::root_as_footer;
use arrow::ipc::writer::FileWriter;
use freshet_types::{Result, error};

pub fn write(batch: &RecordBatch, output: impl Write) -> Result<(), ArrowError> {
    let mut writer = FileWriter::try_new(output, batch.schema_ref())?;
    writer.write(batch)?;
    writer.finish()
}

/// Reads the batch without copying or validating it. The caller must have verified a checksum that
/// was taken when [`write()`] wrote `bytes`.
pub fn read_verified(bytes: &Buffer) -> Result<RecordBatch> {
    decode(bytes).ok_or_else(|| error!(Damaged, "stored rows are not a valid Arrow file"))
}

fn decode(bytes: &Buffer) -> Option<RecordBatch> {
    let (body, trailer) = bytes.split_last_chunk()?;
    let footer_start = body.len().checked_sub(read_footer_length(*trailer).ok()?)?;
    let footer = root_as_footer(&body[footer_start..]).ok()?;
    let decoder = FileDecoder::new(Arc::new(fb_to_schema(footer.schema()?)), footer.version());
    // SAFETY: the checksum shows that these are the bytes that Arrow wrote from valid arrays.
    #[allow(unsafe_code)]
    let mut decoder = unsafe { decoder.with_skip_validation(true) };
    for block in footer.dictionaries().into_iter().flatten() {
        let message = bytes.slice(block.offset() as usize);
        decoder.read_dictionary(block, &message).ok()?;
    }
    let block = footer.recordBatches()?.iter().next()?;
    let message = bytes.slice(block.offset() as usize);
    decoder.read_record_batch(block, &message).ok()?
}
