//! The payloads of OK and EOF packets and of rows.

use arrow::array::RecordBatch;
use arrow::buffer::NullBuffer;
use bytes::BufMut;
use freshet_common::schema::ResultColumn;
use freshet_common::value::TextFormatter;
use freshet_common::{Error, Result, bail};
use mysql_common::constants::StatusFlags;
use mysql_common::io::BufMutExt;

use crate::{PACKET_BYTES_MAX, Status};

const OK: u8 = 0x00;
const EOF: u8 = 0xfe;
pub(crate) const NULL: u8 = 0xfb;

impl Status {
    pub(crate) fn ok(self, affected_rows: u64, info: &str) -> Vec<u8> {
        let mut payload = vec![OK];
        payload.put_lenenc_int(affected_rows);
        // No last insert id.
        payload.put_lenenc_int(0);
        payload.put_u16_le(self.flags());
        payload.put_u16_le(self.warnings);
        if !info.is_empty() {
            payload.put_lenenc_str(info.as_bytes());
        }
        payload
    }

    /// Ends a list of columns or rows. A client that has deprecated EOF gets an OK under its header.
    pub(crate) fn end_of_list(self, deprecates_eof: bool) -> Vec<u8> {
        if deprecates_eof {
            return [&[EOF], &self.ok(0, "")[1..]].concat();
        }
        [
            [EOF].as_slice(),
            &self.warnings.to_le_bytes(),
            &self.flags().to_le_bytes(),
        ]
        .concat()
    }

    fn flags(self) -> u16 {
        let mut flags = StatusFlags::empty();
        flags.set(StatusFlags::SERVER_STATUS_AUTOCOMMIT, self.autocommit);
        flags.set(StatusFlags::SERVER_STATUS_IN_TRANS, self.in_transaction);
        flags.bits()
    }
}

/// Writes the rows of one batch as text.
pub(crate) struct TextRows {
    pub count: usize,
    columns: Vec<(TextFormatter, Option<NullBuffer>)>,
    cell: String,
    payload: Vec<u8>,
}

impl TextRows {
    pub fn new(batch: &RecordBatch, columns: &[ResultColumn]) -> Result<Self> {
        if batch.num_columns() != columns.len() {
            return Err(Error::internal(
                "a batch does not have its result's columns",
            ));
        }
        let columns = batch.columns().iter().zip(columns).map(|(array, column)| {
            Ok((
                TextFormatter::new(array, column.declared)?,
                array.logical_nulls(),
            ))
        });
        Ok(Self {
            count: batch.num_rows(),
            columns: columns.collect::<Result<_>>()?,
            cell: String::new(),
            payload: Vec::new(),
        })
    }

    pub fn payload(&mut self, row: usize) -> Result<&[u8]> {
        self.payload.clear();
        for (formatter, nulls) in &self.columns {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                self.payload.push(NULL);
            } else {
                self.cell.clear();
                formatter.write(row, &mut self.cell);
                self.payload.put_lenenc_str(self.cell.as_bytes());
            }
            if self.payload.len() > PACKET_BYTES_MAX {
                bail!(
                    LimitExceeded,
                    "A row is bigger than 'max_allowed_packet' ({PACKET_BYTES_MAX} bytes)"
                );
            }
        }
        Ok(&self.payload)
    }
}
