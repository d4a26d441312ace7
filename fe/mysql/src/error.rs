//! ERR packets, and the codes of the errors that only the protocol can cause.

use std::io;

use freshet_engine::{CharacterSet, ErrorCode};
use freshet_types::Error;

use crate::wire_text::WireText;

/// Longer messages are cut, as they may quote a value of any length.
const MESSAGE_BYTES_MAX: usize = 4096;

pub(crate) const BAD_HANDSHAKE: ErrorCode = code(1043, "08S01");
pub(crate) const UNKNOWN_COMMAND: ErrorCode = code(1047, "08S01");
pub(crate) const PACKET_TOO_LARGE: ErrorCode = code(1153, "08S01");
pub(crate) const TOO_MANY_CONNECTIONS: ErrorCode = code(1040, "08004");
pub(crate) const READ_TIMEOUT: ErrorCode = code(1159, "08S01");
pub(crate) const BAD_ARGUMENTS: ErrorCode = code(1210, "HY000");
pub(crate) const UNKNOWN_STATEMENT: ErrorCode = code(1243, "HY000");
pub(crate) const TOO_MANY_PARAMETERS: ErrorCode = code(1390, "HY000");
pub(crate) const NO_CURSOR: ErrorCode = code(1421, "HY000");
pub(crate) const TOO_MANY_STATEMENTS: ErrorCode = code(1461, "42000");
pub(crate) const TLS_REQUIRED: ErrorCode = code(3159, "HY000");

const fn code(number: u16, sql_state: &'static str) -> ErrorCode {
    ErrorCode { number, sql_state }
}

/// An ERR packet in place of the greeting, where clients expect no SQLSTATE.
pub(crate) fn greeting_error_packet(code: ErrorCode, message: &str, set: CharacterSet) -> Vec<u8> {
    [
        b"\xff".as_slice(),
        &code.number.to_le_bytes(),
        &set.encode_lossy(message),
    ]
    .concat()
}

/// The payload of an ERR packet.
pub(crate) fn error_packet(code: ErrorCode, message: &str, set: CharacterSet) -> Vec<u8> {
    let message = &message[..message.floor_char_boundary(MESSAGE_BYTES_MAX)];
    let number = code.number.to_le_bytes();
    [
        b"\xff".as_slice(),
        &number,
        b"#",
        code.sql_state.as_bytes(),
        &set.encode_lossy(message),
    ]
    .concat()
}

/// Why a reply did not reach its normal end.
#[derive(Debug)]
pub(crate) enum ReplyError {
    /// The command failed, and the client gets an ERR packet. A logged-in connection stays open.
    Command(ErrorCode, String),
    Connection(io::Error),
}

impl ReplyError {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self::Command(code, message.into())
    }
}

impl From<Error> for ReplyError {
    fn from(error: Error) -> Self {
        Self::Command(ErrorCode::of(error.kind), error.message)
    }
}

impl From<io::Error> for ReplyError {
    fn from(error: io::Error) -> Self {
        Self::Connection(error)
    }
}
