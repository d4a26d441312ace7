//! LOCAL INFILE: a running statement asks the client for a file, and the connection relays it.

use std::io;

use bytes::Bytes;
use freshet_engine::{CharacterSet, FileRequest};
use tokio_util::sync::CancellationToken;

use crate::channel::PacketChannel;
use crate::wire_text::WireText;

const FILE_REQUEST: u8 = 0xfb;

/// Asks the client for a file, and passes its packets to the statement. A client reads no reply
/// until it has sent the whole file, so packets that arrive after the statement has `ended` are
/// read and dropped. The file's name is sent in the character `set` in which the client wrote it.
pub async fn relay_file(
    request: FileRequest,
    channel: &mut PacketChannel,
    set: CharacterSet,
    ended: &CancellationToken,
) -> io::Result<()> {
    channel.send(&[&[FILE_REQUEST], &*set.encode_lossy(&request.name)].concat())?;
    channel.flush().await?;
    loop {
        let packet = Bytes::from(channel.receive_file_packet().await?);
        let is_last = packet.is_empty();
        let _ = ended
            .run_until_cancelled(request.packets.send(packet))
            .await;
        if is_last {
            return Ok(());
        }
    }
}
