//! The statements that one connection has prepared, and the commands that bind values to them.

use std::collections::HashMap;
use std::sync::Arc;

use freshet_engine::CharacterSet;
use freshet_types::value::ParameterValue;

use crate::error::{
    BAD_ARGUMENTS, PACKET_TOO_LARGE, ReplyError, TOO_MANY_STATEMENTS, UNKNOWN_STATEMENT,
};
use crate::parameter;
use crate::parameter::WireType;
use crate::reader::PacketReader;

/// MySQL's default for `max_prepared_stmt_count`.
const STATEMENTS_MAX: usize = 16_382;
/// The size of the cursor flags and the iteration count, which are skipped. A cursor is never
/// opened: clients see that in the reply, and read the rows at once.
const EXECUTE_OPTIONS_BYTES: usize = 5;

pub(crate) struct PreparedStatements {
    by_id: HashMap<u32, PreparedStatement>,
    last_id: u32,
    /// The limit on the statements' total text, and separately on their total long data.
    bytes_max: usize,
    text_bytes: usize,
    long_bytes: usize,
}

pub(crate) struct PreparedSql {
    pub sql: String,
    pub database: Option<String>,
}

struct PreparedStatement {
    source: Arc<PreparedSql>,
    parameters: u16,
    /// The parameters' types are kept, since a client may send them only with the first execution.
    types: Vec<WireType>,
    long_data: HashMap<u16, Vec<u8>>,
    /// Long data gets no reply, so an error in it is reported at the next execution.
    fault: Option<ReplyError>,
}

impl PreparedStatements {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            by_id: HashMap::new(),
            last_id: 0,
            bytes_max,
            text_bytes: 0,
            long_bytes: 0,
        }
    }

    pub fn add(&mut self, source: PreparedSql, parameters: u16) -> Result<u32, ReplyError> {
        if self.by_id.len() == STATEMENTS_MAX || self.text_bytes + source.sql.len() > self.bytes_max
        {
            return Err(ReplyError::new(
                TOO_MANY_STATEMENTS,
                format!(
                    "A connection can hold {STATEMENTS_MAX} prepared statements, with no more text than \
                 'max_allowed_packet' ({} bytes); close some",
                    self.bytes_max
                ),
            ));
        }
        // Zero is not a valid id, and MariaDB's drivers use the largest for "the one just
        // prepared".
        let mut ids = (self.last_id + 1..u32::MAX).chain(1..);
        let id = ids.find(|id| !self.by_id.contains_key(id));
        self.last_id = id.expect("most ids are free");
        self.text_bytes += source.sql.len();
        let statement = PreparedStatement {
            source: Arc::new(source),
            parameters,
            types: Vec::new(),
            long_data: HashMap::new(),
            fault: None,
        };
        self.by_id.insert(self.last_id, statement);
        Ok(self.last_id)
    }

    /// Closes every statement. Ids keep rising, so that an old id never names a later statement.
    pub fn clear(&mut self) {
        *self = Self {
            last_id: self.last_id,
            ..Self::new(self.bytes_max)
        };
    }

    pub fn close(&mut self, arguments: &[u8]) {
        let id = PacketReader(arguments).u32();
        if let Some(statement) = id.and_then(|id| self.by_id.remove(&id)) {
            self.text_bytes -= statement.source.sql.len();
            self.long_bytes -= bytes_in(&statement.long_data);
        }
    }

    pub fn reset(&mut self, arguments: &[u8]) -> Result<(), ReplyError> {
        let statement = find(&mut self.by_id, &mut PacketReader(arguments))?;
        self.long_bytes -= bytes_in(&std::mem::take(&mut statement.long_data));
        statement.fault = None;
        Ok(())
    }

    pub fn add_long_data(&mut self, arguments: &[u8]) {
        let mut reader = PacketReader(arguments);
        let Ok(statement) = find(&mut self.by_id, &mut reader) else {
            return;
        };
        match reader.u16().filter(|index| *index < statement.parameters) {
            None => statement.fault = Some(bad("Long data was sent for no parameter")),
            Some(_) if self.long_bytes + reader.0.len() > self.bytes_max => {
                statement.fault = Some(ReplyError::new(
                    PACKET_TOO_LARGE,
                    format!(
                        "Long data is bigger than 'max_allowed_packet' ({} bytes)",
                        self.bytes_max
                    ),
                ));
            }
            Some(index) => {
                self.long_bytes += reader.0.len();
                let value = statement.long_data.entry(index).or_default();
                value.extend_from_slice(reader.0);
            }
        }
    }

    /// Returns the statement that an execute command names, and the result of reading its values.
    pub fn bind(
        &mut self,
        arguments: &[u8],
        set: CharacterSet,
    ) -> Result<(Arc<PreparedSql>, ParameterValues), ReplyError> {
        let mut reader = PacketReader(arguments);
        let statement = find(&mut self.by_id, &mut reader)?;
        let long_data = std::mem::take(&mut statement.long_data);
        self.long_bytes -= bytes_in(&long_data);
        let values = statement.values(reader, long_data, set);
        let values = statement.fault.take().map_or(values, Err);
        Ok((statement.source.clone(), values))
    }
}

type ParameterValues = Result<Vec<ParameterValue>, ReplyError>;

impl PreparedStatement {
    fn values(
        &mut self,
        mut reader: PacketReader,
        mut long_data: HashMap<u16, Vec<u8>>,
        set: CharacterSet,
    ) -> ParameterValues {
        let count = usize::from(self.parameters);
        let cut_short = || bad("The command to execute is cut short");
        reader.bytes(EXECUTE_OPTIONS_BYTES).ok_or_else(cut_short)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let nulls = reader.bytes(count.div_ceil(8)).ok_or_else(cut_short)?;
        if reader.byte().ok_or_else(cut_short)? != 0 {
            let types = reader.bytes(2 * count).ok_or_else(cut_short)?;
            self.types = types.as_chunks().0.to_vec();
        } else if self.types.is_empty() {
            return Err(bad("The types of the parameters were never sent"));
        }
        let value = |(index, wire_type): (usize, &WireType)| {
            let value = match long_data.remove(&(index as u16)) {
                Some(bytes) => parameter::text(*wire_type, &bytes, set),
                None if nulls[index / 8] & (1 << (index % 8)) != 0 => Ok(ParameterValue::Null),
                None => parameter::read(*wire_type, &mut reader, set),
            };
            value.map_err(|fault| bad(format!("Parameter {} {fault}", index + 1)))
        };
        self.types.iter().enumerate().map(value).collect()
    }
}

fn find<'a>(
    by_id: &'a mut HashMap<u32, PreparedStatement>,
    reader: &mut PacketReader,
) -> Result<&'a mut PreparedStatement, ReplyError> {
    let id = reader.u32().unwrap_or(0);
    by_id.get_mut(&id).ok_or_else(|| {
        ReplyError::new(
            UNKNOWN_STATEMENT,
            format!("Unknown prepared statement handler ({id})"),
        )
    })
}

fn bytes_in(long_data: &HashMap<u16, Vec<u8>>) -> usize {
    long_data.values().map(Vec::len).sum()
}

fn bad(message: impl Into<String>) -> ReplyError {
    ReplyError::new(BAD_ARGUMENTS, message)
}
