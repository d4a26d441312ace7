//! Cuts a body into chunks of whole lines, which can be decoded apart.

use std::fmt::Display;

use bytes::{Bytes, BytesMut};
use freshet_common::{Result, error};
use futures::{Stream, StreamExt, stream};

use crate::csv::{BYTE_ORDER_MARK, ROW_BYTES_MAX};

/// A line that passes this is too long even without a byte-order mark and a carriage return.
const LINE_BYTES_MAX: usize = ROW_BYTES_MAX + BYTE_ORDER_MARK.len() + 1;

/// The body in chunks of about `chunk_bytes`. Each ends at a line end, except the last and one that
/// ends inside an overlong line, which the decoder refuses.
pub fn chunks<E: Display>(
    body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    chunk_bytes: usize,
) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(
        (body.fuse(), BytesMut::new()),
        move |(mut body, mut pending)| async move {
            // What is left from the last chunk is the start of a line.
            let mut whole_lines = 0;
            while let Some(piece) = body.next().await {
                let piece = piece
                    .map_err(|cause| error!(Io, "the request's body was cut short: {cause}"))?;
                if let Some(newline) = memchr::memrchr(b'\n', &piece) {
                    whole_lines = pending.len() + newline + 1;
                }
                pending.extend_from_slice(&piece);
                if whole_lines > 0 && pending.len() >= chunk_bytes {
                    let mut rest = BytesMut::with_capacity(2 * chunk_bytes);
                    rest.extend_from_slice(&pending[whole_lines..]);
                    pending.truncate(whole_lines);
                    return Ok(Some((pending.freeze(), (body, rest))));
                }
                if pending.len() - whole_lines > LINE_BYTES_MAX {
                    break;
                }
            }
            Ok((!pending.is_empty()).then(|| (pending.freeze(), (body, BytesMut::new()))))
        },
    )
}
