//! Arrow IPC streams, one after another. Each message's size is checked before it is read.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{BufRead, Read};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{Message, root_as_message};
use freshet_common::{Error, Result, bail, error, memory};

use super::{Resources, columns};
use crate::Slot;

const CONTINUATION: [u8; 4] = [0xff; 4];
/// A message, or all the additions to dictionaries, may take as much as this many longest rows.
const BATCH_ROWS_OF_LIMIT: usize = 16;

pub fn read(
    mut input: impl BufRead,
    fields: &[Slot],
    resources: &Resources,
    mut emit: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let bytes_max = resources.row_bytes_max.saturating_mul(BATCH_ROWS_OF_LIMIT);
    let mut stream = None;
    while !input.fill_buf().map_err(damaged)?.is_empty() {
        if take(&mut input, 4)? != CONTINUATION {
            return Err(damaged(
                "a message lacks its marker; the IPC file format is not a stream",
            ));
        }
        let length = u32::from_le_bytes(take(&mut input, 4)?.try_into().expect("four were read"));
        if length == 0 {
            stream = None;
            continue;
        }
        check_size(length as usize, bytes_max)?;
        let header = take(&mut input, length as usize)?;
        let message = root_as_message(&header).map_err(damaged)?;
        let length = usize::try_from(message.bodyLength()).map_err(damaged)?;
        check_size(length, bytes_max)?;
        let body = Buffer::from_vec(take(&mut input, length)?);
        match &mut stream {
            None => stream = Some(Stream::open(&message, fields)?),
            Some(stream) => {
                stream.read(&message, &body)?.map_or(Ok(()), &mut emit)?;
                check_size(stream.added_bytes, bytes_max)?;
            }
        }
    }
    Ok(())
}

struct Stream {
    schema: SchemaRef,
    wanted: Vec<usize>,
    dictionaries: HashMap<i64, ArrayRef>,
    /// What dictionaries have grown by.
    added_bytes: usize,
}

impl Stream {
    fn open(message: &Message, fields: &[Slot]) -> Result<Self> {
        let schema = message.header_as_schema();
        let schema =
            fb_to_schema(schema.ok_or_else(|| damaged("it does not start with a schema"))?);
        Ok(Self {
            wanted: columns::wanted(&schema, fields)?,
            schema: Arc::new(schema),
            dictionaries: HashMap::new(),
            added_bytes: 0,
        })
    }

    fn read(&mut self, message: &Message, body: &Buffer) -> Result<Option<RecordBatch>> {
        let (dictionary, version) = (message.header_as_dictionary_batch(), message.version());
        let rows = (message.header_as_record_batch()).or_else(|| dictionary?.data());
        let rows = rows.ok_or_else(|| damaged("a message holds neither rows nor a dictionary"))?;
        if rows.compression().is_some() {
            bail!(
                Unsupported,
                "Arrow streams with compressed buffers are not supported"
            );
        }
        let Some(dictionary) = dictionary else {
            let (schema, wanted) = (self.schema.clone(), Some(&self.wanted[..]));
            let batch = read_record_batch(body, rows, schema, &self.dictionaries, wanted, &version);
            return batch.map(Some).map_err(damaged);
        };
        self.added_bytes += if dictionary.isDelta() { body.len() } else { 0 };
        let read = read_dictionary(
            body,
            dictionary,
            &self.schema,
            &mut self.dictionaries,
            &version,
        );
        read.map(|()| None).map_err(damaged)
    }
}

fn take(input: &mut impl Read, length: usize) -> Result<Vec<u8>> {
    memory::check(0, length)?;
    let mut bytes = vec![0; length];
    let read = input.read_exact(&mut bytes);
    read.map_err(|_| damaged("it ends within a message"))?;
    Ok(bytes)
}

fn check_size(bytes: usize, bytes_max: usize) -> Result<()> {
    if bytes > bytes_max {
        bail!(
            LimitExceeded,
            "An Arrow record batch of {bytes} bytes is past the limit of {bytes_max} \
             ({BATCH_ROWS_OF_LIMIT} times load_row_bytes_max); write smaller batches"
        );
    }
    Ok(())
}

fn damaged(cause: impl Display) -> Error {
    error!(BadValue, "The file is not an Arrow IPC stream: {cause}")
}
