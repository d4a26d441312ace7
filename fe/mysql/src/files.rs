//! LOCAL INFILE: a running statement asks the client for a file, and the connection relays it.

use std::io;

use bytes::Bytes;
use freshet_engine::{CharacterSet, FileRequest};
use tokio_util::sync::CancellationToken;

use crate::channel::PacketChannel;
use crate::wire_text::WireText;

const FILE_REQUEST: u8 = 0xfb;

/// A client reads no reply until it has sent the whole file, so what comes after the statement
/// has `ended` is read and dropped. The name goes back in the `set` that it came in.
pub async fn relay_file(
    request: FileRequest,
    channel: &mut PacketChannel,
    set: CharacterSet,
    ended: &CancellationToken,
) -> io::Result<()> {
    channel.send(&[&[FILE_REQUEST], &*set.encode_lossy(&request.name)].concat())?;
    channel.flush().await?;
    loop {
        let packet = Bytes::from(channel.receive_in_time().await?);
        let is_last = packet.is_empty();
        let _ = ended
            .run_until_cancelled(request.packets.send(packet))
            .await;
        if is_last {
            return Ok(());
        }
    }
}
